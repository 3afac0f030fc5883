"""The `xspawn` command. Only Python knows which interpreter and folder an installer has chosen."""

import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    program = os.path.join(os.path.dirname(os.path.abspath(__file__)), "xspawn-command")
    os.execv(program, [program, sys.executable, sys.prefix, *sys.argv[1:]])


if __name__ == "__main__":
    main()
