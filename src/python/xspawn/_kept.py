"""The loader of extracted modules. Modules that users have kept call it, so it must go on taking
what it has ever taken.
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
    """For `python -m`: call what was extracted, with the command line's arguments."""
    values = vars(sys.modules[package])
    # Plain pickle looks for the definitions where they say they are.
    vars(sys.modules["__main__"]).update(item for item in values.items() if item[0][:2] != "__")
    _adapters.install(_adapters.GROUPS)
    values[name if name.isidentifier() else "function"](*sys.argv[1:])
