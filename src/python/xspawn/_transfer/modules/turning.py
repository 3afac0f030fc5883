"""Temporary changes to containers, which are undone so that their order and identity stay."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from xspawn._transfer.model import classes, paths
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import opaque

Undo = Callable[[], None]


def content_of(container: Any) -> Any:
    """Copy the content of a dict, list, deque or set, without a subclass's hooks."""
    if issubclass(type(container), dict):
        return dict(classes.native(type(container), "items")(container))
    return list(classes.native(type(container), "__iter__")(container))


def _merged(
    then: Collection[object], now: Collection[object], later: Sequence[object]
) -> list[object]:
    """Return `later` with the members that `now` has gained since `then`.

    They go behind the last member of `later` that is in `then`.
    """
    addresses = {id(each) for each in then}
    known = addresses | {id(each) for each in later}
    added = [each for each in now if id(each) not in known]
    at = max((at + 1 for at, each in enumerate(later) if id(each) in addresses), default=0)
    return [*later[:at], *added, *later[at:]]


def turn_content(container: object, content: object) -> Undo:
    """Give a container other content. The undoing also drops what has been added meanwhile."""
    undo = functools.partial(opaque.refill, container, content_of(container))
    opaque.refill(container, content)
    return undo


def turn_members(container: object, members: list[object]) -> Undo:
    """Give a list, deque or set other members. Those that are added meanwhile will stay.

    The undoing adds those to `members` too, so that the next import finds them there.
    """
    present = content_of(container)
    opaque.refill(container, members)

    def undo() -> None:
        turned = content_of(container)
        opaque.refill(container, _merged(members, turned, present))
        members[:] = turned

    return undo


def _put_in_order(holder: object, keys: Sequence[object]) -> None:
    """Fill a dict anew with these keys first, which keeps a running loop over it valid."""
    container = paths.items_of(holder)
    content = content_of(container)
    opaque.refill(container, {key: content[key] for key in keys if key in content} | content)


def turn_entries(
    holder: object,
    how: str,
    wanted: dict[object, object],
    sent: Collection[object],
    first_keys: Sequence[object],
) -> Undo:
    """Set or delete entries of a container. A dict of items then has `first_keys` in front.

    An entry that is set meanwhile will keep that value, unless it is one of those `sent`.
    """
    present = {key: paths.read(holder, how, key) for key in wanted}
    moves_keys = how == "item" and any(v is ABSENT for v in (*wanted.values(), *present.values()))
    present_keys = list(content_of(paths.items_of(holder))) if moves_keys else []
    for key, value in wanted.items():
        paths.write(holder, how, key, value)
    if moves_keys:
        _put_in_order(holder, first_keys)
    turned_keys = list(content_of(paths.items_of(holder))) if moves_keys else []

    def undo() -> None:
        keys = list(content_of(paths.items_of(holder))) if moves_keys else []
        for key, value in present.items():
            if key in sent or paths.read(holder, how, key) is wanted[key]:
                paths.write(holder, how, key, value)
        if moves_keys:
            _put_in_order(holder, _merged(turned_keys, keys, present_keys))

    return undo
