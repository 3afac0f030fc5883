"""Starting a clean worker, from a template or as a new interpreter. fork.py starts the other kind.

Read against CPython 3.12.
"""

import contextlib
import os
import pickle
import sys
from multiprocessing import spawn, util
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import options, roles
from xspawn._os.this import system
from xspawn._transfer import fetch
from xspawn._transfer.definitions import kinds, packing
from xspawn._transfer.modules import stages
from xspawn._transfer.send import snapshot
from xspawn._transfer.values import buffers, sharing
from xspawn._workers import choice, gpus, interrupts, popen, redirects, spawner, starts
from xspawn._workers.order import Order
from xspawn._workers.pool_state import PoolState
from xspawn._workers.popen import Enrolled, Started, StartOptions, starting

if TYPE_CHECKING:
    from xspawn._workers.process_type import Process


def _preparation_of(process: "Process", how: StartOptions) -> dict[str, object]:
    """Return the data for multiprocessing's `spawn.prepare`, which must not import `__main__`."""
    vars(sys.modules["__main__"]).setdefault("__spec__", None)  # ipykernel's %reset drops it.
    usual = spawn.get_preparation_data(process._name)
    preparation = {key: value for key, value in usual.items() if "init_main" not in key}
    preparation.update(
        sys_path=how.surroundings.search_path,
        dir=how.surroundings.folder,
        authkey=bytes(preparation["authkey"]),
    )
    if choice.is_default():
        del preparation["start_method"]
    return preparation


def _variables_seen(conditions: spawner.Conditions, how: StartOptions) -> dict[str, str]:
    """Return the environment that the worker's code is to see.

    The interpreter starts with the hash seed, and then shows that variable as the notebook does.
    """
    _, interpreter_variables = system.interpreter(spawner.program())
    for_start = {*spawner.HASH_SEED, *interpreter_variables, stages.VARIABLE}
    variables = {k: v for k, v in conditions["variables"].items() if k not in for_start}
    for seen in (os.environ, how.variables):
        variables.update((name, seen[name]) for name in spawner.HASH_SEED if name in seen)
    return variables


def _owners_descriptors(how: StartOptions) -> dict[str, int]:
    """Return those fields of order.FixedDescriptors that are not the worker's own channels."""
    found = {"relay": roles.current.relay.socket, "owner": fetch.service().socket, **how.rank_fds}
    if (tracker := system.tracker()) is not None:
        found["tracker"] = tracker
    return found


def _replaces_fork(process: "Process", how: StartOptions) -> bool:
    return not how.set_by_launcher and choice.replaces_fork(process)


def _first_work(pool_state: PoolState | None) -> snapshot.Snapshot | None:
    """Return the snapshot of the task for which a pool is starting this worker, if any."""
    return pool_state.first_work() if pool_state and pool_state.first_work else None


class CleanPopen(Enrolled):
    """The Popen of a clean worker, for both spawn and forkserver."""

    method = "spawn"

    def __init__(self, process: "Process", why: str = "ranks are always clean") -> None:
        self._why = why
        super().__init__(process)

    def _launch(self, process: "Process") -> None:
        pool_state: PoolState | None = getattr(starting, "pool_state", None)
        role, label = self._identify(process, pool_state)
        how: StartOptions = getattr(starting, "how", None) or StartOptions(
            role, None, {}, set_by_launcher=False
        )
        own = spawner.current()
        if not how.variables:
            own.replaces_forks = _replaces_fork(process, how)
        conditions = own.conditions(how.variables, how.surroundings.variables)
        try:
            # The fork takes about as long as the packing, so another processor does it meanwhile.
            own.starter.begin_fork(conditions)
            load = self._pack(process, how, pool_state)
            if load.snapshot.late_imports:
                conditions["varying"] += load.snapshot.variables
            if pool_state:
                self._catcher = pool_state.catcher_for_start()
            elif how.role != "persistent rank":
                self._catcher = redirects.current(_replaces_fork(process, how))
            order = self._order(process, how, label, load, conditions, pool_state is not None)
            work = _first_work(pool_state) or load.snapshot
            conditions = self._await_template(process, pool_state, conditions, work)
            self._start(how, pool_state, order, conditions, work)
        finally:
            own.starter.call_off_forks()

    def _pack(
        self, process: "Process", how: StartOptions, pool_state: PoolState | None
    ) -> starts.Load:
        """Pack the process or reuse its pool's load, and note any reason against a warm start.

        Raise LastResort if the start has to become a fork, and PicklingError if the process cannot
        be sent.
        """
        load = pool_state.first_load if pool_state else None
        if load is None and how.snapshot:
            load = starts.pack_beside(process, how.snapshot)
        if load is None:
            replaces_fork = choice.replaces_fork(process)
            if pool_state:
                packer = starts.Starts(pool_state.sender_for_clean_workers(replaces_fork))
            else:
                packer = starts.current(replaces_fork)
            load = packer.pack(process)
            choice.check_last_resort(process, load.snapshot, is_pools=pool_state is not None)
            if (packed := load.snapshot.bindings[load.process]).is_unsent:  # type: ignore[index]
                _, message = packed.problems[-1]
                raise pickle.PicklingError(message)
        if pool_state:
            # What the pool's initializer makes lives on in the worker.
            if not pool_state.first_load:
                pool_state.followed.note(load.snapshot.uids)
            pool_state.first_load = load
        taken = load.snapshot
        self._snapshot: snapshot.Snapshot | None = taken
        spawner.current().warm_imported(taken.modules)
        self._why_cold = (pool_state and pool_state.why_cold) or spawner.why_cold(taken)
        if not options.get("warm"):
            self._why_cold = "warm start is turned off"
        return load

    def _order(
        self,
        process: "Process",
        how: StartOptions,
        label: str,
        load: starts.Load,
        conditions: spawner.Conditions,
        is_pools: bool,
    ) -> Order:
        taken = load.snapshot
        own_fields: dict[str, object] = {"_name": process._name, "_identity": process._identity}
        return Order(
            fixed=["status", "ring", "probes", *_owners_descriptors(how)],
            label=label,
            marker=roles.current.marker,
            shows_in_notebook=roles.current.shows_in_notebook,
            workspace=roles.current.workspace,
            options=options.chosen,
            variables=_variables_seen(conditions, how),
            preparation=_preparation_of(process, how),
            main=kinds.namespace_record(vars(sys.modules["__main__"])).uid,
            snapshot=taken.path,
            process=load.process if isinstance(load.process, bytes) else (load.process, own_fields),
            descriptors=list(filter(sharing.is_open, dict.fromkeys(load.descriptors))),
            may_nest=not process.daemon and how.role != "manager",
            wants_template=is_pools or bool(how.variables) or taken.may_start_workers,
            runs_tasks=is_pools or how.role == "persistent rank",
            has_launchers_default=how.set_by_launcher and choice.is_default(),
            is_loader_worker=packing.copies_device_tensors.get(),
            replaces_fork=_replaces_fork(process, how),
            watched=[*taken.watched, *starts.arguments_to_watch(process)],
            spool=self._catcher.spool if self._catcher else None,
        )

    def _await_template(
        self,
        process: "Process",
        pool_state: PoolState | None,
        conditions: spawner.Conditions,
        work: snapshot.Snapshot,
    ) -> spawner.Conditions:
        """Wait for a template if that is worthwhile, and return the conditions for the start."""
        own = spawner.current()
        if not self._why_cold:
            if not choice.is_users_choice(process):
                conditions = own.in_place_of_fork(conditions, work.packages)
            own.await_template(conditions, work.packages)
        if pool_state and pool_state.started == 1:
            pool_state.awaited_packages = own.coming_packages(conditions)
        return conditions

    def _start(
        self,
        how: StartOptions,
        pool_state: PoolState | None,
        order: Order,
        conditions: spawner.Conditions,
        work: snapshot.Snapshot,
    ) -> None:
        """Start the process, make it known to the relay, and send it its order."""
        own = spawner.current()
        gpus.tell_memory()
        buffers.mend()  # A pool's replacements and a launch's restarts take no new snapshot.
        # The stop button must not come between a worker's birth and its being known.
        with interrupts.postponed(), contextlib.ExitStack() as stack:
            channels = _core.WorkerChannels(roles.current.cell)
            stack.callback(channels.close)
            out, err, status, ring, probes = channels.far_ends()
            self.pid, socket, why_cold = own.starter.start(
                conditions, out, err, self._why_cold, roles.current.cell, *own.offer(work)
            )
            if stages.VARIABLE in why_cold:
                why_cold = "the notebook imported a library under other settings than the template"
            self.started_cold = bool(why_cold)
            self._watch(socket)
            is_awaited = pool_state is not None or how.role == "rank"
            started = Started(False, self._why, why_cold)
            self._enrol(channels, how.role, order.label, started, is_awaited)
            fixed = [status, ring, probes, *_owners_descriptors(how).values()]
            _core.send(socket, pickle.dumps(tuple(order)), fixed)
            for at in range(0, len(order.descriptors), _core.MOST_FDS):
                handles = [handle for handle, _ in order.descriptors[at : at + _core.MOST_FDS]]
                system.send_handles(socket, handles, self.pid)
        own.note_start(why_cold, is_rank=bool(how.variables))
        if pool_state and not why_cold:
            pool_state.has_warm_workers = True

    def _after_exit(self) -> None:
        super()._after_exit()
        self._snapshot = None
        # Now there is a processor to spare for a template, and the worker has reported its imports.
        if not popen.has_cold_workers() and not util.is_exiting():
            with contextlib.suppress(RuntimeError, OSError):
                spawner.current().warm()
