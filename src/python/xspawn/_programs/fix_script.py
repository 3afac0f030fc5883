"""A program that copies a script and its local modules into a job's folder, for `xspawn run`.

The arguments are the folder, "script" or "module", and the script's path or the module's name. See
_ranks/fixed.py for what is stored.
"""

import os
import sys
from pathlib import Path

from xspawn import _core
from xspawn._ranks import fixed


def main() -> None:
    folder, kind, target = sys.argv[1:]
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        names = [target]
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        Path(folder, _core.SOURCE_FILE).write_bytes(source := Path(target).read_bytes())
        names = list(fixed.imported_by(source))
    try:
        fixed.write(Path(folder), names)
    except (OSError, ValueError) as error:
        print(error)
        sys.exit(1)
