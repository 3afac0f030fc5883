"""The IPython shell of a clean worker, made when first needed. Read against IPython 9."""

import functools
import sys

from IPython.core import page
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from xspawn._workers import displays


class _Shell(InteractiveShell):  # type: ignore[misc]
    """A shell that only runs magics, and needs no terminal or event loop."""

    def init_virtualenv(self) -> None:
        pass

    def init_prompts(self) -> None:
        pass

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def showtraceback(self, *args: object, **kwargs: object) -> None:
        """Raise a magic's exception again, so that it fails the code that called the magic."""
        if error := sys.exception():
            raise error


def _page(text: str | dict[str, str], *ignored: object, **_: object) -> None:
    """Print what IPython would show in its pager."""
    print(text["text/plain"] if isinstance(text, dict) else text)


@functools.cache
def get() -> InteractiveShell:
    """Return this worker's shell, whose namespace is the worker's `__main__`."""
    config = Config()
    config.HistoryManager.enabled = False
    shell = _Shell.instance(config=config, user_module=sys.modules["__main__"])
    shell.display_pub.publish = displays.publish_display_data
    shell.display_pub.clear_output = displays.clear_output
    shell.set_hook("show_in_pager", page.as_hook(_page), 99)
    return shell
