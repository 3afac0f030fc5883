"""Objects inside modules whose changes only a pickle shows: generators, and local modules' data."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from xspawn import _core

_LARGEST_PICKLE = 64 << 20  # Arrays do not count.


class _Digests:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self._size = 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _LARGEST_PICKLE:
            raise OverflowError
        self.parts.append(_core.digest(data))

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.parts.append(_core.digest(buffer))


def _fingerprint(obj: Any) -> object:
    digests = _Digests()
    try:
        if hasattr(type(obj), "_version") and hasattr(obj, "data_ptr"):  # torch counts changes.
            return obj._version, obj.data_ptr(), _core.sample_digest(obj.detach().numpy())
        pickler = pickle.Pickler(digests, 5, buffer_callback=digests.add_buffer)
        pickler.dump(obj)
    except Exception:
        return getattr(obj, "_version", None) or (len(obj) if hasattr(obj, "__len__") else None)
    return digests.parts


class Opaque:
    def __init__(self, tracker: _core.StateTracker) -> None:
        self._tracker = tracker
        self._known: dict[str, list[tuple[Any, object]]] = {}  # By package.

    def add(self, objects: Iterable[Any]) -> None:
        for obj in objects:
            if path := self._tracker.path_of(obj):
                package = path[0].partition(".")[0]
                self._known.setdefault(package, []).append((obj, _fingerprint(obj)))

    def changed(self, packages: Iterable[str]) -> Iterator[Any]:
        """Since the last call."""
        for package in self._known.keys() & {*packages}:
            known = self._known.pop(package)
            self.add(obj for obj, _ in known)
            before = {id(obj): fingerprint for obj, fingerprint in known}
            yield from (obj for obj, now in self._known.get(package, ()) if now != before[id(obj)])

    def drop(self, obj: Any) -> None:
        """It follows from now on, and so needs no comparing."""
        for package, known in self._known.items():
            self._known[package] = [each for each in known if each[0] is not obj]

    def release(self) -> None:
        """Let go of those that their modules no longer hold."""
        for package, known in self._known.items():
            self._known[package] = [each for each in known if self._tracker.knows(each[0])]
