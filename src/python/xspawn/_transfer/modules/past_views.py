"""The view that one import in a worker is to have of the other modules, and how to show it.

For a local module, all that it can get at is turned back. For an installed one, only the functions
and classes that a patch has replaced are. Nothing is turned back while another thread runs the
user's code, since it would see the old values too.
"""

import contextlib
import copy
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xspawn._base import imports, loading, notices
from xspawn._transfer.model import paths
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import binding_names, epochs, turning, written
from xspawn._transfer.modules.binding_names import Sort
from xspawn._transfer.modules.former_values import is_portable
from xspawn._transfer.modules.written import Address, Written

# This gives a context manager within which modules are turned; see `Clock.apart` in rewinding.py.
Apart = Callable[[], contextlib.AbstractContextManager[None]]


class Epoch(NamedTuple):
    owner: str  # This is the pid of the process that has made the import.
    number: int


received: dict[str, LazyValue] = {}  # These are the bindings that epochs.py has made.
_pasts: dict[tuple[str, str], dict[int, LazyValue]] = {}  # The keys are an owner and a module.


def receive(name: str, value: LazyValue) -> None:
    received[name] = value
    module, sort, detail = binding_names.parse(name)
    if sort is Sort.PAST:
        owner, number = detail.split(".")
        _pasts.setdefault((owner, module), {})[int(number)] = value
    elif sort is Sort.EPOCHS:
        epochs_by_module.cache_clear()


@functools.cache
def epochs_by_module() -> dict[str, Epoch]:
    """Map each module that an owner has imported to its epoch. The notebook's own comes first."""
    found: dict[str, Epoch] = {}
    for name, value in reversed(received.items()):
        _, sort, owner = binding_names.parse(name)
        if sort is Sort.EPOCHS:
            for number, line in enumerate(value.load().split("\n")):
                found.update(dict.fromkeys(line.split(), Epoch(owner, number)))
    return found


def has_past(module: str, epoch: Epoch) -> bool:
    """Tell whether the owner has sent an earlier state of a module that applies in an epoch."""
    return any(number <= epoch.number for number in _pasts.get((epoch.owner, module), ()))


def pasts_in(epoch: Epoch) -> dict[Address, epochs.Past]:
    """Load how the containers stood in an epoch, for the modules that are ready."""
    running = {each.name for each in loading.under_way()}
    found = {}
    for (owner, module), by_epoch in list(_pasts.items()):
        if owner != epoch.owner or module not in sys.modules or module in running:
            continue
        for number in sorted(each for each in by_epoch if each <= epoch.number):
            value: epochs.ModulesPast = by_epoch[number].load()
            for past in value["containers"]:
                found[Address(module, past["steps"], past["how"])] = past
    return found


def _is_users_code_in_other_threads() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = (traceback.walk_stack(top) for top in frames.values())
    return any(imports.is_users(frame.f_globals) for stack in stacks for frame, _ in stack)


class View(NamedTuple):
    """The earlier state of modules that a worker shows to one import."""

    epoch: Epoch
    importer: str
    reach: frozenset[str] | None  # This has the modules to turn back, or is None for patches only.

    def covers(self, nested: "View") -> bool:
        if self.epoch != nested.epoch:
            return False
        return nested.reach is None or (self.reach is not None and nested.reach <= self.reach)

    def _wanted(self, logged: Written, past: epochs.Past | None) -> dict[object, object]:
        """Return the values that a container's entries had, where they may differ now."""
        wanted = dict(logged.originals)
        if past is not None:
            # The notebook has not recorded the keys that are not plain data.
            unchanged = {*past["kept"], *past["lost"], *past["contents"]}
            wanted = {k: v for k, v in wanted.items() if is_portable(k) and k not in unchanged}
            wanted |= dict.fromkeys(past["removed"], ABSENT) | past["values"]
        if self.reach is None:
            return {k: v for k, v in wanted.items() if callable(logged.originals.get(k))}
        return wanted

    def _warn_of_losses(self, address: Address, past: epochs.Past) -> None:
        for key, readers in past["lost"].items():
            if self.importer in readers and self.importer != address.module:
                title = paths.title(address.module, (*address.steps, (address.how, key)))
                notices.warn_once(
                    f"lost {title}",
                    f"the notebook imported `{self.importer}` while `{title}` had a value that has "
                    "been replaced since. A worker's import gets the present one.",
                )

    def _turns_of(
        self, address: Address, logged: Written, past: epochs.Past | None
    ) -> Iterator[Callable[[], turning.Undo]]:
        holder, how = logged.holder, address.how
        if how == "members":
            members = logged.members if past is None else copy.copy(past.get("members"))
            if members is not None:
                yield functools.partial(turning.turn_members, holder, members)
            return
        if past is not None and "kept" not in past:
            return
        wanted = self._wanted(logged, past)
        if wanted := {k: v for k, v in wanted.items() if paths.read(holder, how, k) is not v}:
            sent, order = logged.originals, logged.members
            yield functools.partial(turning.turn_entries, holder, how, wanted, sent, order)
        if past is not None and self.reach is not None:
            self._warn_of_losses(address, past)
            for key, content in past["contents"].items():
                if type(container := paths.read(holder, how, key)) is type(content):
                    yield functools.partial(turning.turn_content, container, content)

    def _includes(self, address: Address) -> bool:
        return address.how == "attribute" if self.reach is None else address.module in self.reach

    def show(self, undoing: list[turning.Undo], apart: Apart) -> None:
        """Turn the modules back, and add to a list what undoes that."""
        pasts, containers = pasts_in(self.epoch), dict(written.containers)
        for address in pasts.keys() - containers.keys() if self.reach else ():
            # No binding carries a change that the notebook has undone since.
            if imports.is_users_module(address.module):
                with contextlib.suppress(LookupError):
                    containers[address] = Written(paths.follow(address.module, address.steps))
        turns = [
            turn
            for address, logged in containers.items()
            if self._includes(address)
            for turn in self._turns_of(address, logged, pasts.get(address))
        ]
        if turns and not _is_users_code_in_other_threads():
            with apart():
                for module in self.reach or ():
                    undoing.extend(written.refills.get(module, {}).values())
                undoing.extend(turn() for turn in turns)
        elif turns and self.reach:
            notices.warn_once(
                f"threads {self.importer}",
                f"a worker imports `{self.importer}` while its other threads are running, so that "
                "import sees changes which the notebook made only after its own. Import the "
                "module at the top of a cell, and use it by its global name.",
            )


def view_for(which: loading.Import) -> View | None:
    """Return the view that the owner's import of a module had, or None if it has made none."""
    if (epoch := epochs_by_module().get(which.name)) is None:
        return None
    if not which.is_local:
        return View(epoch, which.name, None)
    reaches = received.get(binding_names.of("builtins", Sort.REACHES, epoch.owner))
    reach = reaches.load().get(which.name, ()) if reaches else ()
    return View(epoch, which.name, frozenset(reach))
