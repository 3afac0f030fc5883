"""Replacing the values that a worker's import has made by the owner's; see outlines.py."""

import gc
from typing import Any, NamedTuple

from xspawn._transfer.model import paths
from xspawn._transfer.modules import outlines


class Displaced(NamedTuple):
    """A place that no longer has what the import put there. `original` is None if that is gone."""

    holder: object
    how: str
    key: object
    original: object


class Results(NamedTuple):
    """The owner's values for some parts of a module, with the changes that it has made in them.

    A path leads through a module as its import left it, so it needs the `displaced` objects too.
    """

    values: dict[paths.Steps, object]
    displaced: list[tuple[Any, ...]]


def _redirect(successors: dict[int, object], instances: list[object]) -> None:
    """Replace instances in the dicts and lists that have them, such as a registry of singletons."""
    for holder in gc.get_referrers(*instances):
        if holder is not instances and type(holder) in (dict, list):
            entries = holder.items() if type(holder) is dict else enumerate(holder)
            for key, value in list(entries):
                if id(value) in successors:
                    holder[key] = successors[id(value)]


def put(module: str, results: Results) -> None:
    """Set parts of a module whose import is just ending."""
    instances, successors = [], {}
    for holder, how, key, original in results.displaced:
        paths.remember(holder, how, key, paths.UNKNOWN if original is None else original)
    for steps, value in results.values.items():
        holder, step = paths.follow(module, steps[:-1]), steps[-1]
        own = paths.read(holder, *step)
        paths.write(holder, *step, value)
        outlines.taken.add(module, [steps])
        # Only this import can have made an instance of one of the module's classes.
        if type(own) is type(value) and type(own).__module__ == module:
            instances.append(own)
            successors[id(own)] = value
    if instances:
        _redirect(successors, instances)
