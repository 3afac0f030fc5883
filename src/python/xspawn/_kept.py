"""The loader of extracted modules.

Packages that users have written with `extract(fn, to=...)` call these functions, so both must go on
accepting every argument that they have ever accepted.
"""

import os
import sys
from typing import Any

from xspawn import _adapters
from xspawn._transfer import kept
from xspawn._transfer.modules import initializers


def load(namespace: dict[str, Any], *, python: tuple[int, int], entry: str, name: str) -> None:
    """Fill a module's globals. `entry` is the uid of the extracted definition, if it has one."""
    kept.require_python(namespace["__name__"], python)
    restoration = kept.restore_into(namespace, os.path.dirname(namespace["__file__"]))
    if entry:
        namespace.setdefault(name if name.isidentifier() else "function", restoration.make(entry))
    initializers.check()


def run(package: str, *, name: str) -> None:
    """Call the extracted function with the command line's arguments, for `python -m`."""
    values = vars(sys.modules[package])
    # The definitions name `__main__` as their module, so plain pickle looks for them there.
    public = {key: value for key, value in values.items() if not key.startswith("__")}
    vars(sys.modules["__main__"]).update(public)
    _adapters.install(_adapters.GROUPS)
    values[name if name.isidentifier() else "function"](*sys.argv[1:])
