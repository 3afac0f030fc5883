"""A worker's log of what bindings have written into its modules, and of what was there before.

The log lets past_views.py show a container as its own import left it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from xspawn._base import imports
from xspawn._transfer.model import paths
from xspawn._transfer.modules import epochs, turning
from xspawn._transfer.modules.former_values import is_portable


class Address(NamedTuple):
    """The way to a container inside a module."""

    module: str
    steps: paths.Steps
    how: str


@dataclass
class Written:
    """A container that bindings have changed, and what it held before."""

    holder: object
    originals: dict[object, object] = field(default_factory=dict)
    # These are the members of a list, deque or set, or else the keys of a dict of items.
    members: list[object] = field(default_factory=list)


containers: dict[Address, Written] = {}
refills: dict[str, dict[str, Callable[[], None]]] = {}  # By module, and then by binding.


def _note(address: Address, holder: object) -> Written | None:
    if not (epochs.is_ordered(address.module, address.how) and is_portable(address.steps)):
        return None
    known = containers.get(address)
    if known is None or known.holder is not holder:
        known = containers[address] = Written(holder)
        if address.how in ("item", "members"):
            known.members = list(turning.content_of(paths.items_of(holder)))
    return known


def note_entry(
    module: str, steps: paths.Steps, holder: object, step: paths.Step, original: object
) -> None:
    """Record that a binding is about to change one entry of the container at a path."""
    how, key = step
    if original is not paths.UNKNOWN and (known := _note(Address(module, steps, how), holder)):
        known.originals.setdefault(key, original)


def forget_item(module: str, steps: paths.Steps, holder: object, key: object) -> None:
    """Let go of a key that a binding had added to a dict, and has now removed."""
    paths.forget(holder, "item", key)
    if is_portable(steps) and (known := containers.get(Address(module, steps, "item"))):
        known.originals.pop(key, None)


def note_members(module: str, steps: paths.Steps, holder: object) -> None:
    """Record that a binding is about to change the list, deque or set at a path."""
    _note(Address(module, steps, "members"), holder)


def note_refill(module: str, binding: str, refill: Callable[[], None]) -> None:
    """Record how to fill a cache again, in which an import may leave results of former values."""
    if imports.is_users_module(module):
        refills.setdefault(module, {})[binding] = refill


def forget(module: str) -> None:
    """Forget what has been written into a module, which has been reloaded since."""
    refills.pop(module, None)
    for address in [each for each in containers if each.module == module]:
        del containers[address]
