"""The finished items of a library's own map, which xspawn.last() has after a failure or a stop."""

import sys
from collections.abc import Callable

# A lazy map's results are meant to be dropped as they are used, so only this many bytes stay.
_ROOM = 32 << 20
_ROOM_AFTER_FAILURE = 256 << 20
_BYTES_BETWEEN_SWEEPS = 8 << 20
_MOST_ERRORS = 1000
# A pickle that rebuilds a descriptor names a module and a function, which takes more bytes.
_LONGEST_SINGLE = 48


def _counts_of_references(values: dict[int, object]) -> list[int]:
    return list(map(sys.getrefcount, values.values()))


# This is the reference count of a value that only the dict holds.
_UNREFERENCED = _counts_of_references({0: object()})[0]


class MapResults:
    """The results and errors of one map. One thread adds to them, and any may read them.

    Once a lazy map has used up its room, it holds a further result only for as long as the user's
    code does too.

    A method call for each result would slow a map of tiny items by 3%. So the result of a task with
    one item may be put straight into `singles`, if its pickle has at most `longest_single` bytes
    and `singles` has fewer than `most_singles` entries. That never holds for a map's last result.
    """

    def __init__(self, title: str, total: int | None, is_lazy: bool) -> None:
        self.title, self._total = title, total
        self.failed = 0
        self.singles: dict[int, object] = {}  # The keys are indexes.
        self.most_singles, self.longest_single = 0, _LONGEST_SINGLE
        self._finished_otherwise = 0  # This counts the finished items that are not in `singles`.
        self.state = "running"
        # If false, the map ran outside xspawn's workers and its items are unknown.
        self.is_watched = True
        self.error_types: set[type] = set()
        self._room = _ROOM if is_lazy else sys.maxsize
        # Each chunk's key is the index of its first item.
        self._chunks: dict[int, list[object]] = {}
        # See `rely_on`. `_copied` has the indexes of the chunks that only the assembly holds.
        self._assembly: list[object] | None = None
        self._copied: list[range] = []
        self._is_assembling: Callable[[], bool] | None = None
        # These are the results for which there is no room, by index.
        self._shared: dict[int, object] = {}
        self._bytes_until_sweep, self._count_at_sweep = _BYTES_BETWEEN_SWEEPS, 0
        self._errors: dict[int, Callable[[], Exception]] = {}
        self._is_lazy = is_lazy
        self._limit_singles()

    @property
    def finished(self) -> int:
        return self._finished_otherwise + len(self.singles)

    @property
    def total(self) -> int | None:
        return self._total

    @total.setter
    def total(self, total: int) -> None:
        self._total = total
        self._limit_singles()

    def _limit_singles(self) -> None:
        most = self._room // _LONGEST_SINGLE
        if self._total is not None:
            most = min(most, self._total - self._finished_otherwise - 1)
        self.most_singles = most

    def rely_on(self, assembly: list[object], is_in_use: Callable[[], bool]) -> None:
        """Hold no chunk that the library has copied into this list, as it does while `is_in_use`.

        To free all chunks at the end of a map would delay its result.
        """
        self._assembly, self._is_assembling = assembly, is_in_use

    def _drop_copied_chunks(self) -> None:
        for first, values in self._chunks.items():
            self._copied.append(range(first, first + len(values)))
        self._chunks = {}

    def add(self, first: int, values: list[object], data: bytes) -> None:
        """Add the results from the index `first` on. `data` is the pickle that they came in.

        The list is kept, so the caller must not change it.
        """
        if (is_assembling := self._is_assembling) and is_assembling():
            self._drop_copied_chunks()  # The library has had time to copy the earlier chunks.
        self._finished_otherwise += len(values)
        # A pickle that names multiprocessing, as a tensor's does, may stand for a descriptor and
        # any amount of shared memory.
        has_room = len(data) <= self._room - _LONGEST_SINGLE * len(self.singles)
        if has_room and not (self._is_lazy and b"multiprocessing" in data):
            self._room -= len(data)
            self._chunks[first] = values
        else:
            self._shared.update(enumerate(values, first))
            self._bytes_until_sweep -= len(data)
            if self._bytes_until_sweep < 0 or len(self._shared) > 2 * self._count_at_sweep + 16:
                self._sweep()
        self._limit_singles()

    def _sweep(self) -> None:
        """Drop the results beyond the room that the user's code no longer holds."""
        shared = self._shared
        counts = zip(list(shared), _counts_of_references(shared), strict=True)
        self._shared = {index: shared[index] for index, count in counts if count > _UNREFERENCED}
        self._count_at_sweep = len(self._shared)
        # A sweep must not cost much more than the unpickling of what has come since the last.
        self._bytes_until_sweep = max(_BYTES_BETWEEN_SWEEPS, 1024 * self._count_at_sweep)

    def add_failure(
        self, index: int | None, error_type: type, load: Callable[[], Exception]
    ) -> None:
        """Count a failed item, whose index may be unknown.

        `load` makes a copy of the exception, since the raised one would keep the caller's frames
        alive.
        """
        self.failed += 1
        self.error_types.add(error_type)
        if index is not None and len(self._errors) < _MOST_ERRORS:
            self._errors[index] = load

    def end_as(self, state: str) -> None:
        """Set the final state, and hold all present results, which the user's code may now lose."""
        if self.state == "running":
            shared, self._shared = self._shared, {}
            self._chunks.update((index, [value]) for index, value in list(shared.items()))
            self._room = max(self._room, _ROOM_AFTER_FAILURE)
        self.state = state

    def clear(self) -> None:
        """Drop all results, and keep their count."""
        self._finished_otherwise, self.singles = self.finished, {}
        self._chunks, self._shared, self._copied = {}, {}, []
        self._assembly = self._is_assembling = None

    def count_kept(self) -> int:
        in_chunks = sum(map(len, list(self._chunks.values())))
        return in_chunks + sum(map(len, self._copied)) + len(self.singles) + len(self._shared)

    def _require_watched(self) -> None:
        if not self.is_watched:
            raise LookupError(
                f"the latest map was {self.title} that failed outside xspawn's workers, so no "
                "finished items were kept. xspawn.map keeps them, also with workers=1."
            )

    def results(self) -> dict[int, object]:
        self._require_watched()
        found = {**self.singles, **self._shared}
        for first, values in list(self._chunks.items()):
            found.update(enumerate(values, first))
        if assembly := self._assembly:
            for indexes in list(self._copied):
                found.update((index, assembly[index]) for index in indexes)
        return dict(sorted(found.items()))

    def errors(self) -> dict[int, Exception]:
        self._require_watched()
        return {index: load() for index, load in sorted(self._errors.copy().items())}

    def summary(self) -> str:
        """Return a phrase such as "4 of 6 items had finished"."""
        count = str(self.finished) if self.total is None else f"{self.finished} of {self.total}"
        return f"{count} items had finished"
