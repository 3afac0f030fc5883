"""Handing tasks to live workers. inside/task_loop.py is the other side."""

import functools
import itertools
import pickle
import weakref
from collections.abc import Callable, Sequence

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._transfer import call_pickles
from xspawn._transfer.model import origin, registry
from xspawn._transfer.model.registry import Record
from xspawn._transfer.send import snapshot
from xspawn._workers import choice, gpus, managers, redirects, spawner
from xspawn._workers.pool_state import PoolState

_serials = itertools.count()


def _turn_cold(pool_state: PoolState, why: str) -> None:
    """Have a pool's workers start cold, and replace its warm ones or else warn about them."""
    pool_state.why_cold = why
    if why and pool_state.has_warm_workers and pool_state.dismiss:
        pool_state.dismiss()
    elif why and pool_state.has_warm_workers:
        notices.warn_once(
            why,
            f"a task's workers have their libraries imported already, but {why}. "
            "Set it in the notebook before you make the pool, or in the pool's initializer.",
        )


def _prepare_workers(pool_state: PoolState, work: snapshot.Snapshot) -> None:
    """Replace workers that have run no code, if a template can spare each of them much work."""
    own = spawner.current()
    if pool_state.why_cold or not (work.for_templates or work.packages):
        return
    pool_state.first_work = weakref.ref(work)
    if pool_state.dismiss and pool_state.started > 1 and own.starter.describe()["templates"]:
        own.await_template(own.conditions(), work.packages)
        lacked = work.packages & pool_state.awaited_packages
        if spawner.is_slow_to_import(lacked) or (
            pool_state.has_warm_workers and work.for_templates and _core.can_adopt()
        ):
            pool_state.dismiss()


def _take(
    pool_state: PoolState, records: list[Record], modules: set[str], exact: bool
) -> snapshot.Snapshot:
    """Take what a call reaches, and what the objects that the workers hold may use."""
    followed = pool_state.followed

    def take() -> snapshot.Snapshot:
        if not followed:
            return snapshot.take(pool_state.sender, records, modules, exact)
        with followed.roots() as roots:
            return snapshot.take(pool_state.sender, [*records, *roots], modules, exact)

    with registry.lock:
        taken = take()
        if followed and followed.has_news(sent_anyway=taken.bindings):
            taken = take()
        followed.note(taken.uids, only_classes=not followed.checks_contents)
        return taken


def _prefix(
    path: str,
    watched: Sequence[origin.Watched],
    spool: redirects.Spool | None,
    function: bytes | None = None,
) -> bytes:
    """Make the start of a payload, which a worker reads only if it differs from the last one.

    It is its own length in 4 bytes, and then a pickle of the arguments.
    """
    data = pickle.dumps((path, function, list(watched), spool))
    return (len(data) + 4).to_bytes(4) + data


_plain_prefix = functools.lru_cache(maxsize=1)(_prefix)


class Handover:
    """One call that hands work to a pool, with a snapshot of what it reached at that moment.

    `exact` demands a full check for changes, which a loop of `submit` cannot afford. With
    `is_one_call`, the call is one task, and is pickled at once if there is room.

    The constructor raises LastResort if the pool has run no code, and needs forks for this work.
    """

    # Arguments are pickled at the call while those that wait for a worker fit in this many bytes.
    _room = 256 * 1024 * 1024

    def __init__(self, pool_state: PoolState, call: object, exact: bool, is_one_call: bool) -> None:
        self._room_used = 0
        records, modules, self.pickled_call = call_pickles.survey(
            call, max(Handover._room, 0) if is_one_call else 0
        )
        self._room_used = len(self.pickled_call or b"")
        Handover._room -= self._room_used
        self.snapshot = _take(pool_state, records, modules, exact)
        if pool_state.choice and pool_state.is_unused:
            choice.check_first_task(pool_state.choice, self.snapshot)
        managers.update_all()
        self.cell, self.is_one_call = roles.current.cell, is_one_call
        origin.current.note_live_workers()
        gpus.tell_memory()
        self._serial = next(_serials)
        self._catcher = pool_state.catcher()
        spool = self._catcher.spool if self._catcher else None
        watched: list[origin.Watched] = list(self.snapshot.watched)
        if self.pickled_call and type(call) is tuple and len(call) == 3:
            function, args, kwargs = call
            watched += origin.current.review_call(function, args, kwargs, is_task=True)
        self._prefix = _plain_prefix(self.snapshot.path, tuple(watched), spool)
        if not pool_state.forks and pool_state.prepared_for != self.snapshot.path:
            pool_state.prepared_for = self.snapshot.path
            self._prepare_clean_workers(pool_state)

    def _prepare_clean_workers(self, pool_state: PoolState) -> None:
        spawner.current().warm_imported(self.snapshot.modules)
        if self.snapshot.variables and not pool_state.why_cold:
            _turn_cold(pool_state, spawner.why_cold(self.snapshot))
        if pool_state.is_unused:
            _prepare_workers(pool_state, self.snapshot)
        pool_state.dismiss = None

    def __del__(self) -> None:
        type(self)._room += self._room_used

    def payload(self, call: object) -> bytes:
        """Make the payload for a TaskLoop from a call of the form (function, args, kwargs)."""
        return self._prefix + (
            self.pickled_call or call_pickles.dump_task(call, self.snapshot.uids, self._serial)
        )

    def repeat(self, function: Callable[..., object]) -> Callable[[object], bytes]:
        """Pickle a stateless function once, and return a maker of the payload for each argument."""
        uids, serial = self.snapshot.uids, self._serial
        spool = self._catcher.spool if self._catcher else None
        pickled = call_pickles.dump_task(function, uids, serial)
        prefix = _prefix(self.snapshot.path, self.snapshot.watched, spool, pickled)
        return lambda argument: prefix + call_pickles.dump_task(argument, uids, serial)
