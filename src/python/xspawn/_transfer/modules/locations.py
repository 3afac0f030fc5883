"""The locations of parts of local modules, which outlines.py compares between processes."""

import functools
from typing import NamedTuple

from xspawn import _core
from xspawn._transfer.model import paths
from xspawn._transfer.model.registry import ABSENT

_CACHE = type(functools.cache(id))


class Location(NamedTuple):
    """A part of a module. It travels as a plain tuple."""

    module: str
    steps: paths.Steps


def is_plain_key(key: object) -> bool:
    """Tell whether a key or a path can be hashed and marshalled without any of the user's code."""
    if type(key) is tuple:
        return all(map(is_plain_key, key))
    return key is None or any(type(key) is each for each in (str, int, bool, float, bytes))


class PartSet:
    """A set of parts of modules, each with all that lies inside it."""

    def __init__(self) -> None:
        self._steps: dict[str, set[paths.Steps]] = {}

    def add(self, module: str, steps: paths.Steps) -> None:
        self._steps.setdefault(module, set()).add(steps)

    def forget(self, module: str) -> None:
        self._steps.pop(module, None)

    def covers(self, module: str, steps: paths.Steps) -> bool:
        """Tell whether a path leads to one of the parts, or through one."""
        if not (known := self._steps.get(module)):
            return False
        for count, (_, key) in enumerate(steps, 1):
            if not is_plain_key(key):
                return False
            if steps[:count] in known:
                return True
        return False


class Reader:
    """A follower of paths through modules as they are now, which runs none of the user's code."""

    def __init__(self) -> None:
        self._results: dict[int, dict[object, object]] = {}  # The keys are caches' addresses.

    def take_step(self, holder: object, step: paths.Step) -> object:
        how, key = step
        if holder is ABSENT or (how == "cached" and type(holder) is not _CACHE):
            return ABSENT
        if how != "cached":
            return paths.read(holder, how, key)
        if id(holder) not in self._results:
            entries = _core.cache_entries(holder)
            self._results[id(holder)] = {
                each: result for each, result in entries if is_plain_key(each)
            }
        return self._results[id(holder)].get(key, ABSENT)
