"""The `xspawn` command, which hands over to the native program.

It starts in Python because only Python knows which interpreter and folder an installer has chosen.
"""

import os
import sys
from typing import NoReturn

from xspawn._os import programs


def main() -> NoReturn:
    program = os.path.join(os.path.dirname(os.path.abspath(__file__)), "xspawn-command")
    programs.become([program, sys.executable, sys.prefix, *sys.argv[1:]], dict(os.environ))


if __name__ == "__main__":
    main()
