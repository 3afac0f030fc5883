"""The warning that xspawn's native part cannot start. This module must not import that part."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def announce(shell: "InteractiveShell", error: Exception) -> None:
    """Print the warning after the next cell, since nobody would see it while the kernel starts."""
    text = (
        f"xspawn cannot start here ({error}), so this notebook goes on with Python's own "
        "multiprocessing. Run `xspawn doctor`, or install xspawn again."
    )

    def say(result: object) -> None:
        shell.events.unregister("post_run_cell", say)
        print(text, file=sys.stderr)

    shell.events.register("post_run_cell", say)
