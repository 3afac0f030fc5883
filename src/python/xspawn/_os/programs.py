"""Giving way to another program. This works without the native part."""

import os
import sys
from typing import NoReturn

CAN_EXEC = sys.platform != "win32"


def become(arguments: list[str], variables: dict[str, str]) -> NoReturn:
    if CAN_EXEC:
        os.execve(arguments[0], arguments, variables)
    import signal
    import subprocess

    signal.signal(signal.SIGINT, lambda *_: None)  # The console tells both.
    sys.exit(subprocess.call([f"{arguments[0]}.exe", *arguments[1:]], env=variables))
