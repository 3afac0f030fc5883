"""Replacing this process with another program. This module works without the C++ core."""

import os
import sys
from typing import NoReturn

CAN_EXEC = sys.platform != "win32"


def become(arguments: list[str], variables: dict[str, str]) -> NoReturn:
    """Exec a program. Windows has no exec, so there run it as a child and exit with its code."""
    if CAN_EXEC:
        os.execve(arguments[0], arguments, variables)
    import signal
    import subprocess

    signal.signal(signal.SIGINT, lambda *_: None)  # The console interrupts the child too.
    sys.exit(subprocess.call([f"{arguments[0]}.exe", *arguments[1:]], env=variables))
