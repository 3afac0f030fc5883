"""Whole tensors, put together from the shards in several ranks' results. See shards.py."""

import contextlib
import contextvars
import importlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from xspawn import _core, _stored
from xspawn._transfer.model.unsendable import Unsendable
from xspawn._transfer.values import gpu_choice

if TYPE_CHECKING:
    from torch import Tensor

MARK = b"shards"  # A result that has shards ends with this mark, which no pickle ends with.
# For each operation that a partial tensor can be waiting for, torch's function that does it.
REDUCTIONS = {"sum": "sum", "avg": "mean", "max": "amax", "min": "amin", "product": "prod"}
_CURE = (
    "Return it from every rank, at the same place in the result. Or make it whole first, with "
    "tensor.full_tensor() or get_model_state_dict(model, options=StateDictOptions("
    "full_state_dict=True)) on all ranks, and return that from one."
)


class Shard(NamedTuple):
    """One rank's part of a DTensor. Jobs store it as a tuple."""

    place: str  # The path to the tensor in the result, such as "result['weight']".
    shape: tuple[int, ...]  # The shape of the whole tensor.
    holders: tuple[int, ...]  # The ranks whose parts make up the whole.
    # For each partial axis of the mesh: the number of terms, and how they are combined.
    reductions: tuple[tuple[int, str | float], ...]
    rank: int  # A rank outside the tensor's mesh has -1.
    term: tuple[int, ...]  # This is the part's index along each axis in `reductions`.
    # For each dimension, `local` has these indexes of the whole tensor.
    indexes: list[range | list[int]]
    local: "Tensor"
    device: str


class _Incomplete(Exception):
    """A tensor cannot be put together. The message says which shards are missing or wrong."""


def _selection(indexes: list[range | list[int]]) -> tuple[object, ...]:
    """Return the index that selects a shard's entries in the whole tensor."""
    torch = importlib.import_module("torch")
    if all(isinstance(each, range) for each in indexes):
        return tuple(slice(each[0], each[-1] + 1) for each in indexes)
    lines = [torch.tensor(list(each), device="cpu") for each in indexes]
    return tuple(torch.meshgrid(*lines, indexing="ij"))


def _assemble(shards: list[Shard]) -> "Tensor":
    """Copy the shards into a whole tensor, and combine the terms of a partial one."""
    torch, first = importlib.import_module("torch"), shards[0]
    counts = [count for count, _ in first.reductions]
    whole = torch.empty([*counts, *first.shape], dtype=first.local.dtype, device=first.local.device)
    for shard in shards:
        expected = tuple(map(len, shard.indexes))
        if shard.local.numel() == 0 and 0 in expected:
            continue
        if tuple(shard.local.shape) != expected:
            raise _Incomplete(
                f"{shard.place} is a DTensor of the shape {shard.shape}, whose shard in rank "
                f"{shard.rank} has the shape {tuple(shard.local.shape)} and not {expected}."
            )
        whole[shard.term][_selection(shard.indexes)] = shard.local
    for _, how in first.reductions:
        if isinstance(how, str):
            whole = getattr(torch, REDUCTIONS[how])(whole, 0).to(whole.dtype)
        else:  # The norm of order 0 is a count.
            whole = torch.linalg.vector_norm(whole, how or 1, 0)
    return gpu_choice.for_result(whole, first.device)


def _memory_of(local: "Tensor") -> tuple[object, ...]:
    """Return a key that is equal for tensors which are the same view of the same storage."""
    view = local.storage_offset(), tuple(local.shape), local.stride(), local.dtype
    return local.untyped_storage()._cdata, *view


class _Gathering:
    """The results that are being loaded together."""

    def __init__(self, results: Iterable[bytes | None]) -> None:
        # This has the reason for each tensor that has arrived as a stand-in.
        self.missing: list[str] = []
        self._results = [data for data in results if data and data.endswith(MARK)]
        self._shards: dict[int, list[Shard]] = {}  # The key is a result's address.
        self._by_place: dict[tuple[int, str], Shard] = {}
        self._wholes: dict[object, Tensor] = {}

    def has(self, data: bytes) -> bool:
        return any(data is each for each in self._results)

    def _read(self) -> None:
        """Load the list of shards that follows each result's pickle."""
        for data in self._results:
            end = len(data) - len(MARK) - 8
            size = int.from_bytes(data[end : end + 8], "little")
            with gpu_choice.results_on_cpu():
                shards = [Shard(*each) for each in _stored.loads(data[end - size : end])]
            self._shards[id(data)] = shards
            self._by_place.update(((shard.rank, shard.place), shard) for shard in shards)

    def _peers_of(self, own: Shard) -> list[Shard]:
        """Return the shards of all ranks that make up the tensor which `own` is a part of."""

        def matches(other: Shard | None) -> bool:
            facts = own.shape, own.holders, own.reductions
            return other is not None and (other.shape, other.holders, other.reductions) == facts

        found = {rank: self._by_place.get((rank, own.place)) for rank in own.holders}
        if lacking := [f"rank {rank}" for rank, shard in found.items() if not matches(shard)]:
            raise _Incomplete(
                f"{own.place} is one shard of a DTensor, and no shard of it came from "
                f"{_core.names_of(lacking)}."
            )
        return [shard for shard in found.values() if shard]

    def whole(self, data: bytes, number: int) -> "Tensor":
        """Return the whole of a result's DTensor with this number.

        All ranks' results share the tensor's memory, as do weights that were tied.
        """
        if not self._shards:
            self._read()
        shards = self._peers_of(self._shards[id(data)][number])
        key = shards[0].shape, shards[0].reductions, *(_memory_of(each.local) for each in shards)
        if key not in self._wholes:
            self._wholes[key] = _assemble(shards)
        return self._wholes[key].detach()


_gathering = contextvars.ContextVar[_Gathering | None]("gathering", default=None)
_loading = contextvars.ContextVar[tuple[_Gathering, bytes]]("loading")


class together:
    """A context manager in which the results that are loaded complete one another's shards.

    A tensor that lacks a shard arrives as a stand-in. If `is_strict`, the block then raises. This
    is a class so that the user's traceback has no frame of contextlib's.
    """

    def __init__(self, results: Iterable[bytes | None], is_strict: bool = True) -> None:
        self._gathering, self._is_strict = _Gathering(results), is_strict

    def __enter__(self) -> None:
        self._token = _gathering.set(self._gathering)

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        _gathering.reset(self._token)
        if self._is_strict and self._gathering.missing and raised is None:
            raise ValueError(f"{self._gathering.missing[0]} {_CURE}")


@contextlib.contextmanager
def loading(data: bytes) -> Iterator[None]:
    """Wrap the unpickling of one result."""
    gathering = _gathering.get()
    if gathering is None or not gathering.has(data):
        gathering = _Gathering([data])
    token = _loading.set((gathering, data))
    try:
        yield
    finally:
        _loading.reset(token)


@_stored.stored
def whole_tensor(
    number: int, is_parameter: bool, needs_grad: bool, attributes: dict[str, object]
) -> object:
    """Return the whole of the result's DTensor with this number."""
    torch = importlib.import_module("torch")
    gathering, data = _loading.get()
    try:
        tensor = gathering.whole(data, number)
    except _Incomplete as missing:
        gathering.missing.append(str(missing))
        return Unsendable(f"{missing} Its .to_local() is the rank's own part.")
    if is_parameter:
        tensor = torch.nn.Parameter(tensor, needs_grad)
    tensor.__dict__.update(attributes)
    return tensor.requires_grad_(needs_grad)
