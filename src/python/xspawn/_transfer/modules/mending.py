"""Replacing the values that a worker's import has made by the owner's; see outlines.py."""

import gc
from typing import Any, NamedTuple

from xspawn._transfer.model import paths
from xspawn._transfer.modules import outlines
from xspawn._transfer.modules.locations import Location
from xspawn._transfer.values import caches


class Displaced(NamedTuple):
    """A place that no longer has what the import put there. `original` is None if that is gone."""

    holder: object
    how: str
    key: object
    original: object


class Results(NamedTuple):
    """The owner's values for some parts of modules, with the changes that it has made in them.

    A path leads through a module as its import left it, so it needs the `displaced` objects too.
    """

    values: dict[tuple[str, paths.Steps], object]
    displaced: list[tuple[Any, ...]]


class _Redirected(NamedTuple):
    holder: Any
    key: object
    own: object


def _redirect(successors: dict[int, object], instances: list[object]) -> list[_Redirected]:
    """Replace instances in the dicts and lists that have them, such as a registry of singletons."""
    redirected = []
    for holder in gc.get_referrers(*instances):
        if holder is not instances and type(holder) in (dict, list):
            entries = holder.items() if type(holder) is dict else enumerate(holder)
            for key, value in list(entries):
                if id(value) in successors:
                    holder[key] = successors[id(value)]
                    redirected.append(_Redirected(holder, key, value))
    return redirected


def _write(holder: object, step: paths.Step, value: object) -> None:
    how, key = step
    if how == "cached":
        caches.set_result(holder, key, value)
    else:
        paths.write(holder, how, key, value)


def put(importer: str, asked: list[Location], results: Results) -> None:
    """Set the parts that a worker has asked for, as the import of a module is just ending."""
    instances, successors = [], {}
    for holder, how, key, original in results.displaced:
        paths.remember(holder, how, key, paths.UNKNOWN if original is None else original)
    for (module, steps), value in results.values.items():
        holder, step = paths.follow(module, steps[:-1]), steps[-1]
        own = paths.read(holder, *step)
        _write(holder, step, value)
        outlines.taken.add(module, steps)
        # Only this import can have made an instance of one of the module's classes.
        if type(own) is type(value) and type(own).__module__ == importer:
            instances.append(own)
            successors[id(own)] = value
    redirected = _redirect(successors, instances) if instances else []
    # After `BEST = random.choice(ALL)`, the instance that has been replaced is right where it is.
    if redirected and {*outlines.differing_parts(importer)} - {*asked}:
        for holder, key, own in redirected:
            holder[key] = own
