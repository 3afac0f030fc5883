"""The notebook as it was at a fork. A frozen fork runs this, to answer baseline.py's questions."""

import contextlib
import functools
import sys
import types
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._transfer.changes import surveys
from xspawn._transfer.changes.surveys import Depth, Survey
from xspawn._transfer.definitions import inherited, kinds
from xspawn._transfer.model import registry
from xspawn._transfer.model.manifest import Address, Key, Landmark

Parts = list[tuple[int, int]]  # These are parts of a buffer, each an offset and a size.
_LAZY = "__annotations__", "__type_params__", "__value__"


class Summary(NamedTuple):
    """The part of a survey that the frozen fork sends back."""

    fingerprint: int
    addresses: list[int]  # These are the addresses of the survey's large buffers.


def is_compared_by_content(key: Key) -> bool:
    """Tell whether reading this binding may make its value, at another address in each process."""
    uid, name = key
    return registry.by_uid[uid].kind.volatile or name in _LAZY or name.startswith("(")


def _parts_of(definition: Any) -> list[object]:
    """Return the definitions that a skeleton of this one would be made from."""
    if type(definition) is types.FunctionType:
        return [definition.__globals__, *(definition.__closure__ or ())]
    if issubclass(type(definition), type):
        return [type(definition), *definition.__bases__]
    return [getattr(definition, "__dict__", {}).get("__wrapped__")]


class Original:
    """The frozen fork's server. Each public method is a question from the owner.

    A question's arguments and its answer are pickled.
    """

    def __init__(self, state: dict[Key, object]) -> None:
        self._state = state  # This is what had been set inside modules at the fork.
        # This has, by id, all the objects that surveys have named.
        self._met: dict[int, object] = {}
        self._latest: Survey | None = None
        self._regions = functools.cache(surveys.shared_regions)

    def _find(self, landmark: Landmark) -> object:
        by_name: object = sys.modules["__main__"]
        for name in landmark.name.split("."):
            by_name = getattr(by_name, "__dict__", {}).get(name)
        for candidate in (by_name, self._met.get(landmark.address[0])):
            if inherited.is_marked_by(landmark, candidate):
                return candidate
        return inherited.find_class(landmark)

    def definition(self, uid: str, landmark: Landmark | None) -> list[str] | None:
        """Return the names of a definition's bindings, or None if it did not exist at the fork."""
        record = registry.by_uid.get(uid)
        if record is None and landmark and (found := self._find(landmark)) is not None:
            record = inherited.adopt(uid, landmark, found)
        if record is None or (obj := record.target()) is None:
            return None
        self._met.update((id(part), part) for part in _parts_of(obj))
        return [] if record.kind is kinds.NAMESPACE else list(record.kind.names(obj) or ())

    def survey(self, key: Key, depth: Depth) -> Summary:
        """Survey the value that a binding had at the fork."""
        uid, name = key
        record = registry.by_uid[uid]
        value = self._state[key] if record.kind.lazy else record.kind.read(record.target(), name)
        survey = self._latest = Survey(value, depth, self._regions, is_compared_by_content(key))
        for obj in survey.named():
            self._met[id(obj)] = obj
            with contextlib.suppress(TypeError):
                if issubclass(type(obj), types.ModuleType):
                    self._met[id(vars(obj))] = vars(obj)
        return Summary(survey.fingerprint, list(map(_core.address_of_memory, survey.large_memory)))

    def digests(self, parts: list[Parts]) -> list[str]:
        """Return a digest of the given parts of each large buffer of the latest survey."""
        assert self._latest
        return list(map(_core.digest_of_parts, self._latest.large_memory, parts))

    def existing(self, addresses: list[Address]) -> list[Address]:
        """Return those of the addresses at which this process has an object."""
        return list(inherited.find_objects(set(addresses)))
