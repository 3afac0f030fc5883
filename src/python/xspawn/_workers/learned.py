"""The modules that workers have had to import, remembered for later kernels of this environment.

The file is only a hint: anything wrong with it counts as its being empty.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable

from xspawn import _core

_VERSION = 1
_MOST = 20_000


def _path() -> str:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    environment = _core.digest(os.fsencode(f"{sys.prefix} {sys.version}"))
    folder = os.environ.get("XSPAWN_CACHE_DIR") or os.path.join(root, "xspawn")
    return os.path.join(folder, f"imports-{_VERSION}-{environment}.txt")


def _read() -> list[str]:
    try:
        with open(_path(), encoding="utf-8") as file:
            names = file.read(100 * _MOST).split("\n")[:-1]
    except (OSError, ValueError):
        return []
    return [name for name in names if all(map(str.isidentifier, name.split(".")))]


@functools.cache
def _by_package() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in _read():
        found.setdefault(name.partition(".")[0], []).append(name)
    return found


def recall(package: str) -> list[str]:
    """Return the modules of a package that workers of earlier kernels have imported."""
    return _by_package().get(package, [])


def remember(modules: Iterable[str]) -> None:
    """Add modules to the file. If two kernels do so at once, one kernel's file wins whole."""
    known = _read()
    names = [*dict.fromkeys([*known, *modules])][:_MOST]
    draft = f"{_path()}.{os.urandom(4).hex()}"
    if len(names) > len(known):
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(draft), exist_ok=True)
            try:
                with open(draft, "w", encoding="utf-8") as file:
                    file.writelines(f"{name}\n" for name in names)
                os.replace(draft, _path())
            except BaseException:
                os.unlink(draft)
                raise
