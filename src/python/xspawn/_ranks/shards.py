"""The DTensors in a rank's result. gathering.py makes whole tensors of them again.

No collective is needed, so it works after the process group has been destroyed, and cannot hang.
In the result's pickle a DTensor is only a number. The pickle is then followed by that of a list of
this rank's shards, its length in 8 bytes, and `MARK`. Jobs store this. Read against torch 2.13.
"""

import collections
import itertools
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any

from xspawn._ranks import gathering
from xspawn._ranks.gathering import MARK, Shard
from xspawn._transfer import call_pickles
from xspawn._transfer.values import plain_modules
from xspawn._transfer.values.reducers import Reduced

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

_PLAIN_KEYS = str, int, bool, type(None)


def _ranks_in(mesh: "DeviceMesh") -> "Tensor":
    """Return the mesh as a tensor of ranks."""
    try:
        return mesh.mesh
    except (RuntimeError, ValueError):  # For part of a mesh, torch asks the process group.
        parts = mesh._layout.remap_to_tensor(mesh._rank_map)
        return next(part for part in parts if int(os.environ["RANK"]) in part)


def _indexes_of(tensor: "DTensor", coordinate: list[int]) -> list[range | list[int]]:
    """Return, for each dimension, where the local tensor's entries stand in the whole."""
    torch, mesh = sys.modules["torch"], tensor.device_mesh
    held = [torch.arange(size, device="cpu") for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if not (placement.is_replicate() or placement.is_partial()):
            line = held[placement.dim].reshape([1] * placement.dim + [-1])
            parts, _ = placement._split_tensor(line, mesh.size(axis), with_padding=False)
            held[placement.dim] = parts[coordinate[axis]].flatten()
    found: list[range | list[int]] = []
    for indexes in (each.tolist() for each in held):
        run = range(indexes[0], indexes[-1] + 1) if indexes else range(0)
        found.append(run if list(run) == indexes else indexes)
    return found


def _reduction_of(placement: "Placement") -> str | float:
    """Return how the terms of a partial tensor are combined: an operation, or a norm's order."""
    if hasattr(placement, "norm_type"):
        return float(placement.norm_type)
    if type(placement).__name__ != "Partial" or placement.reduce_op not in gathering.REDUCTIONS:
        raise TypeError(
            f"a DTensor that is {placement!r} cannot be put together outside its ranks. "
            "Return its .full_tensor() instead, and call that on all ranks."
        )
    return str(placement.reduce_op)


def _shard_of(tensor: "DTensor", place: str) -> Shard:
    mesh, placements = tensor.device_mesh, tensor.placements
    ranks, coordinate = _ranks_in(mesh), mesh.get_coordinate()
    is_member = coordinate is not None
    coordinate = list(coordinate) if is_member else [0] * mesh.ndim
    # Replicas are equal, so along a replicated axis only this rank's own replica is gathered.
    replica = tuple(
        at if placement.is_replicate() else slice(None)
        for at, placement in zip(coordinate, placements, strict=True)
    )
    partial = [axis for axis, placement in enumerate(placements) if placement.is_partial()]
    local = tensor._local_tensor
    if plain_modules.is_instance(
        local, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
    ):
        local = local.trigger_wait()
    return Shard(
        place=place,
        shape=tuple(tensor.shape),
        holders=tuple(ranks[replica].flatten().tolist()),
        reductions=tuple((mesh.size(axis), _reduction_of(placements[axis])) for axis in partial),
        rank=int(ranks[tuple(coordinate)]) if is_member else -1,
        term=tuple(coordinate[axis] for axis in partial),
        indexes=_indexes_of(tensor, coordinate),
        local=local.detach(),
        device=local.device.type,
    )


def _parts_of(obj: Any) -> Iterator[tuple[str, object]]:
    """Yield what an object holds, each with the step that leads to it, such as ".weight"."""
    cls = type(obj)
    if issubclass(cls, dict):
        for number, (key, value) in enumerate(dict.items(obj)):
            yield (f"[{key!r}]" if type(key) in _PLAIN_KEYS else f"[value {number}]"), value
            yield f"[key {number}]", key
    elif issubclass(cls, list | tuple | collections.deque):
        yield from ((f"[{number}]", item) for number, item in enumerate(obj))
    if cls.__dictoffset__ and not issubclass(cls, type | types.ModuleType | types.FunctionType):
        yield from ((f".{name}", value) for name, value in vars(obj).items())


class Pickler(call_pickles.ByValue):
    """The pickler of one result. It unwraps parallel models, and appends the shards."""

    def __init__(self, stream: IO[bytes], protocol: int) -> None:
        super().__init__(stream, protocol)
        self._stream = stream
        self._unwrapper = plain_modules.Unwrapper()
        self._dtensors: list[DTensor] = []
        # For a wrapped model's address, this has the inner module or state that was sent.
        self._sent_as: dict[int, object] = {}

    def reducer_override(self, obj: object) -> object:
        if "torch" not in sys.modules:
            return super().reducer_override(obj)
        if reduced := self._unwrapper.reduce(obj):
            self._sent_as[id(obj)] = plain_modules.content_of(reduced)
            return reduced
        if plain_modules.is_instance(obj, "torch.distributed.tensor", "DTensor"):
            return self._reduce_dtensor(obj)
        return super().reducer_override(obj)

    def _reduce_dtensor(self, tensor: "DTensor") -> Reduced:
        self._dtensors.append(tensor)
        attributes = dict(vars(tensor))
        is_parameter = bool(attributes.pop("_is_param", False))
        args = len(self._dtensors) - 1, is_parameter, tensor.requires_grad, attributes
        return gathering.whole_tensor, args

    def _places_in(self, result: object) -> list[str]:
        """Return where each DTensor stands in the result, by which the ranks' shards are matched.

        A DTensor that no key, index or attribute leads to is numbered among the others of its kind.
        """
        pickled, places = self.memo.copy(), {id(result): "result"}
        queue = collections.deque([result])
        while queue:
            holder = queue.popleft()
            parts: Iterable[tuple[str, object]]
            if id(holder) in self._sent_as:
                parts = [("", self._sent_as[id(holder)])]
            else:
                parts = _parts_of(holder)
            for step, part in parts:
                if id(part) in pickled and id(part) not in places:
                    places[id(part)] = places[id(holder)] + step
                    queue.append(part)
        turns = (f"the result's DTensor number {number}" for number in itertools.count(1))
        return [places.get(id(tensor)) or next(turns) for tensor in self._dtensors]

    def dump(self, result: object) -> None:
        super().dump(result)
        if not self._dtensors:
            return
        places = self._places_in(result)
        shards = [tuple(shard) for shard in map(_shard_of, self._dtensors, places)]
        start = self._stream.tell()
        call_pickles.ByValue(self._stream, 5).dump(shards)
        self._stream.write((self._stream.tell() - start).to_bytes(8, "little") + MARK)
