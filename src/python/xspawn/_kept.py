"""The loader of extracted modules. Modules that users have kept call it, so it must go on taking
what it has ever taken. Their pickles name functions in _transfer and _adapters, which stay too.
"""

import os
import sys
from typing import Any

from xspawn._transfer import kinds, restore, settings
from xspawn._transfer.registry import Record


def load(namespace: dict[str, Any], *, python: tuple[int, int], entry: str, name: str) -> None:
    """Fill a module's globals. `entry` is the token of the extracted definition, if it has one."""
    if python != sys.version_info[:2]:
        written, running = ".".join(map(str, python)), ".".join(map(str, sys.version_info[:2]))
        raise ImportError(
            f"{namespace['__name__']} holds code compiled by Python {written}, and this is "
            f"{running}. Import it with Python {written}, or extract it again."
        )
    folder = os.path.dirname(namespace["__file__"])
    with open(os.path.join(folder, "manifest.pickle"), "rb") as file:
        restoration = restore.Restoration(restore.read_manifest(file.read()), folder)
    restoration.adopt(
        Record(restoration.manifest.main, kinds.NAMESPACE, lambda: namespace, "globals")
    )
    for record in settings.records():
        restoration.adopt(record)
    restoration.run(cell=0)
    if entry:
        namespace.setdefault(name if name.isidentifier() else "function", restoration.make(entry))
