"""Putting the owner's values in the place of those that a worker's import has made; see outlines.py."""

import atexit
import gc
from typing import NamedTuple

from xspawn._transfer.model import paths
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import outlines


class _Displaced(NamedTuple):
    holder: object
    step: paths.Step
    own: object


def _put_back(displaced: list[_Displaced]) -> None:
    for holder, step, own in displaced:
        if own is not ABSENT and step != ("property", "__bases__"):
            paths.write(holder, *step, own)


def _redirect(successors: dict[int, object], instances: list[object]) -> None:
    """Replace instances in the dicts and lists that have them, such as a registry of singletons."""
    for holder in gc.get_referrers(*instances):
        if holder is not instances and type(holder) in (dict, list):
            entries = holder.items() if type(holder) is dict else enumerate(holder)
            for key, value in list(entries):
                if id(value) in successors:
                    holder[key] = successors[id(value)]


def put(module: str, values: dict[paths.Steps, object]) -> None:
    """Set parts of a module whose import is just ending."""
    displaced: list[_Displaced] = []
    instances, successors = [], {}
    # The module's exit handlers must clean up the worker's own temporary folder, and not the
    # owner's. They have been registered before this one, and so they run after it.
    atexit.register(_put_back, displaced)
    for steps, value in values.items():
        holder, step = paths.follow(module, steps[:-1]), steps[-1]
        own = paths.read(holder, *step)
        paths.write(holder, *step, value)
        displaced.append(_Displaced(holder, step, own))
        outlines.taken.add(module, [steps])
        # Only this import can have made an instance of one of the module's classes.
        if type(own) is type(value) and type(own).__module__ == module:
            instances.append(own)
            successors[id(own)] = value
    if instances:
        _redirect(successors, instances)
