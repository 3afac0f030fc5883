"""The stop button during a Trainer's `fit`: all ranks leave before the same batch.

They can then still gather their weights, and hand the run back as if it had finished. lightning.py
makes the patches. Read against Lightning 2.6.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from xspawn._base import notices, roles
from xspawn._ranks import stops

if TYPE_CHECKING:
    from xspawn._adapters.library_types import Trainer

# This attribute of a launcher names the file in which its ranks count their batches.
_PAGES = "_xspawn_pages"
_own_page: stops.Page | None = None


class _Stopped(KeyboardInterrupt):
    """The ranks have reached the batch that the notebook has named."""


def fit_until_stopped(trainer: "Trainer", fit: Callable[[], object]) -> object:
    """Run `fit` in the notebook. After a press, raise once rank 0's state has come back."""
    launcher = trainer.strategy.launcher
    path = os.path.join(roles.current.workspace["folder"], f"stops-{os.urandom(4).hex()}")
    pages = stops.make_pages(path, trainer.num_devices)
    button = stops.StopButton(on_press=lambda: _ask_to_stop(pages))
    setattr(launcher, _PAGES, path)
    try:
        with button.taken_over():
            returned = fit()
    except (KeyboardInterrupt, SystemExit):
        notices.say("xspawn: the ranks were ended at once, so the module is as before `fit`.\n")
        raise
    finally:
        delattr(launcher, _PAGES)
        with contextlib.suppress(OSError):  # On Windows the file stays until the workspace goes.
            os.unlink(path)
    if button.is_pressed:
        notices.say(f"xspawn: the module has its weights from step {trainer.global_step}.\n")
        raise KeyboardInterrupt
    return returned


def _ask_to_stop(pages: list[stops.Page]) -> None:
    stops.agree([[page.steps for page in pages]])
    notices.say(
        "xspawn: the ranks will stop before their next training batch. Stop again to end them at "
        "once, which loses what they have trained.\n"
    )


def run_in_rank(
    launcher: object, trainer: "Trainer", rank: int, run: Callable[[], object]
) -> object:
    """Call `run`. If that is stopped, wind it up as Lightning does in a script."""
    global _own_page
    if hasattr(launcher, _PAGES):
        _own_page = stops.open_pages(getattr(launcher, _PAGES))[rank]
    try:
        return run()
    except _Stopped as stop:
        package = type(launcher).__module__.partition(".strategies")[0]
        sys.modules[f"{package}.trainer.call"]._interrupt(trainer, stop)
        trainer._teardown()
        return None


def before_batch() -> None:
    if _own_page is not None and _own_page.steps.pass_one():
        raise _Stopped
