"""A map's items on their way to the workers: read in chunks, and packed one by one.

An item that is not plain has one of three payloads: "+" and its pickle, "@" if the worker has the
item already, or "!" and the reason why it cannot be pickled.
"""

import io
import itertools
import json
import pathlib
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Protocol

from xspawn import _core
from xspawn._ranks import item_results, parameters
from xspawn._transfer import call_pickles
from xspawn._transfer.model import unsendable
from xspawn._transfer.values import buffers
from xspawn._workers import local_variables

_PICKLED, _HELD, _UNSENDABLE = b"+", b"@", b"!"
_ITEMS_WITH_PARAMS = 1000
# Reading a chunk stops after this time, so that a slow generator's items go to the workers as they
# come.
_SECONDS_OF_READING = 0.01
# Making a list of one of these types runs none of the user's code, and copies no item.
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_COLLECTIONS: tuple[type, ...] = (list, tuple, set, frozenset, dict, deque, *_VIEWS)

Identify = Callable[[int, object], bytes]
Items = Sequence[object] | Mapping[int, object]


def as_sequence(items: Iterable[object]) -> Sequence[object] | None:
    """Return the items as they are now, or None if they must be read as the map goes on."""
    if type(items) is range:
        return items
    cls = type(items)
    is_array = cls.__module__.partition(".")[0] in ("numpy", "pandas") and hasattr(cls, "shape")
    return list(items) if cls in _COLLECTIONS or is_array else None


def length_of(items: object) -> int | None:
    """Return the length of an iterable, or None if it has none.

    A wrapper such as tqdm's has `__len__` even if what it wraps has no length.
    """
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:
        return None


def is_simple(item: object) -> bool:
    """Tell whether an item is a path or a numpy number, which hold nothing of the notebook's."""
    module = type(item).__module__
    if module == "numpy":
        return isinstance(item, sys.modules["numpy"].number)
    return module.partition(".")[0] == "pathlib" and isinstance(item, pathlib.PurePath)


def pickled(item: object, keep_buffer: Callable[[pickle.PickleBuffer], bool] | None) -> bytes:
    stream = io.BytesIO()
    call_pickles.ByValue(stream, 5, buffer_callback=keep_buffer).dump(item)
    return stream.getvalue()


def load(payload: bytes, held: Callable[[], object] | None = None) -> object:
    """Return a private copy of an item that is not plain.

    `held` returns the item from the worker's own list, for a payload that only refers to it.
    """
    if payload.startswith(_UNSENDABLE):
        raise pickle.PicklingError(payload[1:].decode())
    if payload == _HELD:
        assert held is not None
        return pickle.loads(pickled(held(), None))
    data, paths = pickle.loads(payload[1:])
    return pickle.loads(data, buffers=[_core.Mapping(path) for path in paths])


class Feed(Protocol):
    """The source of a scheduler's items."""

    total: int | None
    reused: int
    growth: int  # A chunk has at most this many times as many items as the one before.

    def read(self, most: int) -> _core.RecordBatch | None:
        """Return up to `most` items, or None at the end. The batch may be empty for now."""

    def describe(self, index: int, payload: bytes) -> str: ...

    def release(self, indexes: Iterable[int]) -> None:
        """Free what is stored for these items, which will not be run again."""


class _Dumper:
    """A callable that makes the payloads of items that are not plain.

    Large buffers go to the value store, where one that many items share is stored only once. This
    class is separate from the feed, since the garbage collector cannot see a reference cycle that
    passes through the native packer.
    """

    def __init__(self) -> None:
        self.stored: dict[int, list[_core.StoredValue]] = {}  # The keys are the items' indexes.
        self.is_referring = False  # This is true if the workers take the items from their own list.
        self.has_referred = False

    def __call__(self, index: int, item: object) -> bytes:
        if self.is_referring:
            self.has_referred = True
            return _HELD
        if is_simple(item):
            return _PICKLED + pickle.dumps((pickle.dumps(item, 5), []))
        stored: list[_core.StoredValue] = []

        def keep_buffer(buffer: pickle.PickleBuffer) -> bool:
            is_small = buffer.raw().nbytes < buffers.SMALLEST_STORED
            if not is_small:
                stored.append(buffers.put(buffer.raw()))
            return is_small

        try:
            data = pickled(item, keep_buffer)
        except Exception as error:
            text = f"this {unsendable.type_name(item)} cannot be sent to a worker: {error}"
            return _UNSENDABLE + text.encode(errors="replace")
        if stored:
            self.stored[index] = stored
        return _PICKLED + pickle.dumps((data, [value.path for value in stored]))


class _PackingFeed:
    reused = 0

    def __init__(self, identify: Identify | None) -> None:
        self._dumper = _Dumper()
        self.packer = _core.ItemPacker(self._dumper, identify)

    def release(self, indexes: Iterable[int]) -> None:
        if self._dumper.stored:
            for index in indexes:
                self._dumper.stored.pop(index, None)


class SequenceFeed(_PackingFeed):
    """The items of a collection. Only those whose indexes are in `pending` are read."""

    growth = 8

    def __init__(self, items: Items, identify: Identify | None) -> None:
        super().__init__(identify)
        self.items = items
        self.total: int | None = len(items)
        self.pending: Sequence[int] = range(len(items))
        self._position = 0
        self._frozen: deque[_core.RecordBatch] = deque()

    def freeze(self) -> Iterable[object]:
        """Keep later cells from changing the items, and return those that workers must start with.

        Plain items are packed now. The others are not, so that they go on sharing their parts.
        """
        self._dumper.is_referring = True
        while batch := self._pack(4096):
            self._frozen.append(batch)
        return self.items if self._dumper.has_referred else ()

    def _pack(self, most: int) -> _core.RecordBatch | None:
        if not (wanted := self.pending[self._position : self._position + most]):
            return None
        if type(wanted) is range and isinstance(self.items, Sequence):
            items = iter(self.items[wanted.start : wanted.stop])
        else:
            items = map(self.items.__getitem__, wanted)
        batch = self.packer.pack(items, iter(wanted))
        self._position += len(batch)
        return batch

    def read(self, most: int) -> _core.RecordBatch | None:
        return self._frozen.popleft() if self._frozen else self._pack(most)

    def describe(self, index: int, payload: bytes) -> str:
        return local_variables.describe(self.items[index])


class Listing:
    """The writer of what a map's folder says of its items: their number and their parameters."""

    def __init__(self, writer: _core.ItemWriter, function: Callable[..., object]) -> None:
        self._writer = writer
        self._parameters = parameters.ItemParameters(function)
        self._unwritten: list[parameters.Stored] = []
        self._count = 0

    def noting(self, items: Iterable[object]) -> Iterator[object]:
        """Yield the first items, and note their parameters."""
        for item in itertools.islice(items, _ITEMS_WITH_PARAMS):
            self._unwritten.append(self._parameters.of(item))
            yield item

    def write_params(self) -> None:
        if self._unwritten:
            payload = item_results.PARAMS + json.dumps(self._unwritten).encode()
            self._writer.add_to_list(_core.make_record(self._count, payload))
            self._count += len(self._unwritten)
            self._unwritten = []

    def write_total(self, total: int) -> None:
        self._writer.add_to_list(_core.make_record(total, item_results.TOTAL))

    def write_all(self, items: Sequence[object]) -> None:
        if len(items) <= _ITEMS_WITH_PARAMS:  # A longer list is data, and not a parameter sweep.
            self._unwritten = list(map(self._parameters.of, items))
        self.write_params()
        self.write_total(len(items))


class StreamFeed(_PackingFeed):
    """The items of a generator or any other iterable, which are read only as workers are free."""

    growth = 2

    def __init__(self, items: Iterable[object], identify: Identify | None) -> None:
        super().__init__(identify)
        self.total = length_of(items)
        # This is what the iterable raised, after its earlier items.
        self.error: Exception | None = None
        # This function takes the index of the first new item, and returns the indexes that must be
        # computed.
        self.find_missing: Callable[[int], Sequence[int]] | None = None
        self._items: Iterator[object] | None = iter(items)
        self._listing: Listing | None = None
        self._count = 0
        self._reused_in_a_row = 0

    def list_in(self, listing: Listing) -> None:
        assert self._items is not None
        self._listing = listing
        self._items = itertools.chain(listing.noting(self._items), self._items)

    def read(self, most: int) -> _core.RecordBatch | None:
        if self._items is None or self._listing is None:
            return None
        first, most = self._count, max(most, self._reused_in_a_row)
        batch, error = self.packer.pack_next(self._items, first, most, _SECONDS_OF_READING)
        self._count += len(batch)
        self._listing.write_params()
        if error is not None:
            self._items = None
        if isinstance(error, StopIteration):
            self.total = self._count
            self._listing.write_total(self._count)
        elif isinstance(error, Exception):
            self.error = error
        elif error is not None:
            raise error
        return self._without_reused(batch, first)

    def _without_reused(self, batch: _core.RecordBatch, first: int) -> _core.RecordBatch:
        if self.find_missing is None:
            return batch
        missing = self.find_missing(first)
        self.reused += len(batch) - len(missing)
        self._reused_in_a_row = 0 if missing else self._reused_in_a_row + len(batch)
        self.release({*range(first, self._count)} - {*missing})
        return batch.select([index - first for index in missing])

    def describe(self, index: int, payload: bytes) -> str:
        try:
            is_pickled = payload.startswith(_PICKLED)
            item = load(payload) if is_pickled else _core.unpack_plain(payload)
        except Exception:  # Unpickling may raise anything.
            return "an item that cannot be loaded"
        return local_variables.describe(item)
