"""Saying that the native part cannot start. Nothing here needs it."""

import sys
from typing import Any


def announce(shell: Any, error: Exception) -> None:
    """At the end of a cell: while a kernel starts, nobody would see it."""
    text = (
        f"xspawn cannot start here ({error}), so this notebook goes on with Python's own "
        "multiprocessing. Run `xspawn doctor`, or install xspawn again."
    )

    def say(result: object) -> None:
        shell.events.unregister("post_run_cell", say)
        print(text, file=sys.stderr)

    shell.events.register("post_run_cell", say)
