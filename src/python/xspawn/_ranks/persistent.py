"""The notebook's side of `%ranks` and `%%ranks`: ranks that stay alive and run cells.

inside/persistent.py is the ranks' side.
"""

import contextlib
import dis
import itertools
import keyword
import os
import re
import sys
import time
import types
from collections.abc import Callable
from multiprocessing import util
from typing import Any

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._errors import WorkerLost
from xspawn._os.this import system
from xspawn._ranks import gathering, results, stops
from xspawn._ranks.group import Group, Member, monitor
from xspawn._ranks.inside import persistent as inside
from xspawn._ranks.inside.persistent import ByRank, Undefined
from xspawn._transfer.model import origin
from xspawn._workers import outcomes, popen, probes, tasks
from xspawn._workers.followed import Followed
from xspawn._workers.pool_state import PoolState

_RESTART = "`%ranks restart` starts them afresh, which loses their variables."
_SECONDS_FOR_INTERRUPT = 2.0  # An interrupt gets this long to take effect.
# Ranks may wait this long in a collective that a failed peer will never join.
_SECONDS_DESERTED = 2.0
_SECONDS_BETWEEN_LOOKS = 0.05  # A press of the stop button is noticed within this time.
_OUT_OF_STEP = (
    "xspawn: the ranks were not stopped at the same step, so their replicas may differ, and a "
    "collective may be half done. To go on from rank 0's state, run in `%%ranks`:\n"
    "    dist.destroy_process_group(); dist.init_process_group(...)\n"
    "    model = DistributedDataParallel(model.module)\n"
    "    dist.broadcast_object_list(state := [optimizer.state_dict()])\n"
    "    optimizer.load_state_dict(state[0])\n"
    "For a sharded model, load your last checkpoint.\n"
)
_AWAITING_STEP = (
    "xspawn: waiting for the ranks to finish the same step. Stop again to interrupt them at once.\n"
)
_AWAITING_QUESTION = (
    "xspawn: waiting for the ranks to call `xspawn.stopping()`. Stop again to stop them without "
    "that.\n"
)
# The completer waits this long, since a rank first has to import IPython.
_SECONDS_FOR_ANSWER = 10.0
# A function with its positional and keyword arguments. It is pickled, so it is a plain tuple.
_Task = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]


def _names(ranks: list[Member]) -> str:
    return _core.names_of([rank.label for rank in ranks])


class PersistentRanks:
    """A group of ranks that keep their variables from one cell to the next."""

    def __init__(self, count: int) -> None:
        self.group = Group()
        self._pool_state = PoolState("persistent rank", followed=Followed(checks_contents=True))
        # These cells have defined functions, whose globals go on following the notebook.
        self._definers: list[types.FunctionType] = []
        self._handover: tasks.Handover | None = None
        self._asked: list[Member] = []  # These ranks are still answering the completer.
        self.names: set[str] = set()  # The names that cells have bound in the ranks.
        self._file = os.path.join(roles.current.workspace["folder"], f"stops-{os.urandom(4).hex()}")
        self._pages = stops.make_pages(self._file, count)
        try:
            how = popen.StartOptions("persistent rank", None, {})
            self.group.start(count, how, inside.main, (self._file,))
            self._call(self.group.ranks, (int, (), {}))  # This waits until all ranks are ready.
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.group.close(patience=3)
        with contextlib.suppress(OSError):  # On Windows the file stays until the workspace goes.
            os.unlink(self._file)

    def select(self, text: str) -> list[Member]:
        """Return the ranks that a text such as "0,2-3" names. An empty text names all."""
        ranks = self.group.ranks
        words = text.strip().strip("[]").replace(",", " ").split()
        numbers: set[int] = set()
        for word in words:
            match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word)
            chosen = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
            if not chosen or chosen[-1] >= len(ranks):
                raise ValueError(
                    f"{word!r} names none of the ranks 0 to {len(ranks) - 1}; write 0,2-3"
                )
            numbers.update(chosen)
        return [rank for rank in ranks if rank.number in numbers or not words]

    def _ways_to_free(self) -> str:
        """Return advice on freeing a rank that is stuck."""
        idle = [r for r in self.group.ranks if not r.is_at_work and r.process.is_alive()]
        if not idle:
            return _RESTART
        numbers = ",".join(str(rank.number) for rank in idle)
        return (
            f"If it waits in a collective, first make the missing call with `%%ranks {numbers}`, "
            f"which keeps all variables. Otherwise {_RESTART}"
        )

    def _describe_stuck(self, ranks: list[Member]) -> str:
        stuck = [rank for rank in ranks if rank.is_at_work]
        if not stuck:
            return ""
        names = _names(stuck)
        return (
            f"{_core.bold('xspawn: ')}{names} cannot be freed: an interrupt does not reach into a "
            f"collective or other native call. {self._ways_to_free()}\n"
        )

    def _require_ready(self, ranks: list[Member]) -> None:
        """Raise if any of these ranks has died, or is still at an earlier cell."""
        self._await_asked(10)
        self.group.hear(0)
        if dead := [rank for rank in ranks if not rank.process.is_alive()]:
            raise WorkerLost(f"{_names(dead)} ended earlier. {_RESTART}")
        if busy := [rank for rank in ranks if rank.is_at_work]:
            text = f"{_names(busy)}: still at an earlier cell. {self._ways_to_free()}"
            raise results.with_report(
                RuntimeError, text, f"{text}\n{probes.stacks([rank.id for rank in busy])}"
            )

    def _await_or_press(
        self, ranks: list[Member], view: _core.Monitor, button: stops.StopButton
    ) -> None:
        """Wait until the ranks finish, wait only for a failed peer, or the button is pressed."""
        failed_at, has_told = None, False
        while any(rank.is_at_work for rank in ranks) and not button.is_pressed:
            view.look([rank.ending for rank in ranks], False)
            if failed := [rank for rank in ranks if rank.ending == "failed"]:
                failed_at = failed_at or time.monotonic()
                if view.all_wait_for_peers(_SECONDS_DESERTED):
                    break
                if not has_told and time.monotonic() - failed_at > 2 * _SECONDS_DESERTED:
                    has_told = True
                    notices.say(f"xspawn: {_names(failed)} failed; the others are still at work.\n")
            self.group.hear(min(view.seconds_until_due(), _SECONDS_BETWEEN_LOOKS))

    def _stop_together(
        self, ranks: list[Member], view: _core.Monitor, button: stops.StopButton
    ) -> bool:
        """Wait for the ranks to stop at the same step, and tell whether all have, or finished."""
        agreement = stops.Agreement([self._pages[rank.number] for rank in ranks])
        tells_at, told = time.monotonic() + 1, ""
        # If this is true, the next press of the stop button does not interrupt the ranks. It only
        # ends the wait for them to call `xspawn.stopping`.
        is_press_spare = False
        try:
            while working := [self._pages[rank.number] for rank in ranks if rank.is_at_work]:
                if is_press_spare and button.is_pressed:
                    if agreement.is_told():
                        return False
                    agreement.give_up_on_questions()
                if is_press_spare != agreement.awaits_question():
                    is_press_spare = not is_press_spare
                    button.is_pressed = not is_press_spare
                view.look([self._ending_of(rank) if rank.ending else "" for rank in ranks], False)
                if not agreement.is_worth_awaiting(
                    working, view.all_wait_for_peers(_SECONDS_DESERTED)
                ):
                    return False
                news = _AWAITING_QUESTION if is_press_spare else _AWAITING_STEP
                if news != told and time.monotonic() > tells_at:
                    told = news
                    notices.say(news)
                self.group.hear(_SECONDS_BETWEEN_LOOKS)
            return True
        finally:
            button.is_pressed = True

    def _await_interrupted(self, ranks: list[Member]) -> None:
        """Give interrupted ranks a moment, and say if they are out of step or stuck."""
        was_at_work = any(rank.is_at_work for rank in ranks)
        end = time.monotonic() + _SECONDS_FOR_INTERRUPT
        while any(rank.is_at_work for rank in ranks) and time.monotonic() < end:
            self.group.hear(max(end - time.monotonic(), 0))
        if was_at_work and sum(self._pages[rank.number].has_group for rank in ranks) > 1:
            notices.say(_OUT_OF_STEP)
        notices.say(self._describe_stuck(ranks))

    def _run(self, ranks: list[Member], payloads: list[bytes], is_cell: bool) -> bool:
        """Send the ranks their work and wait. Tell whether the stop button stopped them in step.

        A press that cannot stop them in step raises KeyboardInterrupt.
        """
        button, view = stops.StopButton(), monitor(ranks, has_panel=is_cell)
        try:
            with button.taken_over() if is_cell else contextlib.nullcontext():
                self._send(ranks, payloads)
                self._await_or_press(ranks, view, button)
                if button.is_pressed and not self._stop_together(ranks, view, button):
                    button.press_through()
                    raise KeyboardInterrupt  # The user's own SIGINT handler has not raised.
            return button.is_pressed
        except KeyboardInterrupt:
            self._await_interrupted(ranks)
            raise
        finally:
            view.look([self._ending_of(rank) for rank in ranks], True)

    def _ending_of(self, rank: Member) -> str:
        """Return how a rank's work ended. An interrupt at the agreed step is no failure."""
        if rank.ending == "failed" and rank.outcome and self._pages[rank.number].has_stopped:
            raised = results.failure_of(rank.outcome)["error"]["type"]
            return "stopped" if raised == "KeyboardInterrupt" else "failed"
        return rank.ending or "still at work"

    def _failure(self, ranks: list[Member]) -> Exception:
        """Return the exception for the first cause among the ranks' failures."""
        failed = [rank for rank in ranks if self._ending_of(rank) == "failed"]
        if dead := [rank for rank in failed if rank.outcome is None]:
            for rank in dead:
                rank.process.join()
            headline, report = outcomes.describe_loss([rank.id for rank in dead])
            return results.with_report(WorkerLost, headline, f"{report}{_RESTART}\n")
        found = _core.first_cause([results.failure_of(rank.outcome or b"") for rank in failed])
        first = next(rank for rank in failed if rank.process.pid == found["pid"])
        report = found["report"]
        if waiting := [rank for rank in ranks if rank.is_at_work]:
            report += f"\nThe others wait for it:\n{probes.stacks([rank.id for rank in waiting])}"
            report += f"Make the missing call with `%%ranks {first.number}`, or: {_RESTART}\n"
        cause = results.FirstCause(
            first.number, found["pid"], found["raised"], found["headline"], report
        )
        return results.to_raise(first.outcome, cause)

    def _hand_over(self, calls: list[_Task]) -> list[bytes]:
        """Return the payloads for one call that all ranks make, or for a call for each rank.

        The hand-over stays alive until the next one.
        """
        is_one = len(calls) == 1
        self._handover = tasks.Handover(self._pool_state, calls[0], exact=True, is_one_call=is_one)
        return list(map(self._handover.payload, calls))

    def _send(self, ranks: list[Member], payloads: list[bytes]) -> None:
        assert self._handover
        for rank, payload in zip(ranks, itertools.cycle(payloads)):
            rank.is_at_work, rank.outcome = True, None
            stops.begin_cell(self._pages[rank.number])
            self._pages[rank.number].cell = self._handover.cell
            _core.send_task(rank.socket.fd, 0, 0, self._handover.cell, payload)

    def _call(
        self,
        ranks: list[Member],
        *calls: _Task,
        on_value: Callable[[inside.CellResult], None] | None = None,
    ) -> list[Any]:
        """Make the calls in the ranks, and return their values or raise the first failure.

        Only a cell has `on_value`. It gets the value of each rank that returns, even if others
        fail.
        """
        self._require_ready(ranks)
        ids = [rank.id for rank in ranks]
        roles.current.relay.set_awaited(ids, True)
        try:
            was_stopped = self._run(ranks, self._hand_over(list(calls)), on_value is not None)
            returned = [rank for rank in ranks if rank.ending == "returned"]
            with gathering.together(rank.outcome for rank in returned):
                values = [results.load_value(rank.outcome or b"", rank.number) for rank in returned]
            roles.current.drain()
            if on_value:
                for value in values:
                    on_value(value)
            if any(self._ending_of(rank) == "failed" for rank in ranks):
                raise self._failure(ranks)
            if was_stopped:
                if all(self._pages[rank.number].has_stopped for rank in ranks):
                    notices.say("xspawn: the ranks have stopped at the same step.\n")
                raise KeyboardInterrupt
            return values
        finally:
            roles.current.relay.set_awaited(ids, False)
            if not any(rank.is_at_work for rank in self.group.ranks):
                self._handover = None
            for rank in ranks:
                rank.outcome = None

    def ask(self, ranks: list[Member], function: Callable[..., object], *args: object) -> Any:
        """Call a function in the first idle rank, for the completer, and return its value.

        The value is None if no rank is idle, or if the call fails or takes long.
        """
        self.group.hear(0)
        idle = [rank for rank in ranks if not rank.is_at_work and rank.process.is_alive()]
        if not idle or any(rank.is_at_work for rank in self._asked):
            return None
        self._asked = idle[:1]
        self._send(self._asked, self._hand_over([(function, args, {})]))
        self._await_asked(_SECONDS_FOR_ANSWER)
        data = idle[0].outcome or b""
        return results.load_value(data, 0) if results.is_value(data) else None

    def _await_asked(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while any(rank.is_at_work for rank in self._asked) and time.monotonic() < end:
            self.group.hear(max(end - time.monotonic(), 0))
        self._asked = [rank for rank in self._asked if rank.is_at_work]

    def run_cell(self, ranks: list[Member], steps: list[types.FunctionType]) -> None:
        """Run a cell in the ranks, and show what they give back.

        `steps` are functions for the cell's statements and, if it ends in one, for its expression.
        """

        def show(result: inside.CellResult) -> None:
            self.names.update(result.names)
            for content in result.contents:
                roles.current.emit(_core.Event.show("display_data", content))

        earlier = list(self._definers)
        for step in steps:
            code = step.__code__
            has_functions = any(isinstance(item, types.CodeType) for item in code.co_consts)
            if has_functions or "run_cell_magic" in code.co_names:
                self._definers.append(step)
            self.names.update(
                i.argval for i in dis.get_instructions(code) if i.opname == "STORE_NAME"
            )
        args = steps, len(ranks) > 1, _loop_variables(), earlier
        self._call(ranks, (inside.run_cell, args, {}), on_value=show)

    def gather(self, text: str) -> list[object]:
        """Return the value of a name or an expression on each rank."""
        if not isinstance(text, str):
            raise TypeError(
                'xspawn.ranks takes a name or an expression, as in xspawn.ranks["loss"][0]'
            )
        wanted: object = text
        if not text.isidentifier() or keyword.iskeyword(text):
            code = compile(text.strip(), "<expression>", "eval")
            wanted = types.FunctionType(code, vars(sys.modules["__main__"]))
        found = self._call(self.group.ranks, (inside.read, (wanted, _loop_variables()), {}))
        if lacking := [
            f"rank {number}" for number, value in enumerate(found) if type(value) is Undefined
        ]:
            raise KeyError(f"{text!r} is not defined on {_core.names_of(lacking)}")
        return ByRank(found)

    def scatter(self, name: str, values: object) -> None:
        """Bind a name in each rank to that rank's item of `values`."""
        ranks = self.group.ranks
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ValueError(f"xspawn.ranks can be assigned to under a name, and not {name!r:.80}")
        if not isinstance(values, list | tuple):
            raise TypeError(
                f"give a list with a value for each rank, not a {type(values).__name__}"
            )
        if len(values) != len(ranks):
            raise ValueError(f"there are {len(ranks)} ranks, and the list has {len(values)} values")
        pickles = [results.dump_value(value) for value in values]
        self._call(
            ranks, *((inside.write, (name, data, _loop_variables()), {}) for data in pickles)
        )
        self.names.add(name)


def _loop_variables() -> list[str]:
    return sorted(origin.current.loop_variables)


_current: PersistentRanks | None = None


def _forget() -> None:
    global _current
    _current = None


system.after_fork(_forget)


def running() -> PersistentRanks:
    if _current is None:
        raise RuntimeError("no persistent ranks are running; start some with `%ranks start 2`")
    return _current


def describe_replaced() -> str:
    """Return what a second `%ranks start` says of the ranks that it ends, or nothing."""
    if _current is None:
        return ""
    ranks, names = _current.group.ranks, sorted(_current.names)
    shown = ", ".join(names[:8])
    if len(names) > 8:
        shown += f" and {len(names) - 8} more"
    lost = f" Their variables are lost: {shown}." if names else ""
    return f"xspawn: this replaces {_names(ranks)}, which had been started already.{lost}\n"


def start(count: int) -> None:
    global _current
    stop()
    _current = PersistentRanks(count)
    # The priority makes this run before multiprocessing waits for its children at exit.
    util.Finalize(None, stop, exitpriority=1)


def stop() -> None:
    if (ranks := _current) is not None:
        _forget()
        ranks.close()


def describe() -> str:
    count = 0 if _current is None else len(_current.group.ranks)
    noun = "rank" if count == 1 else "ranks"
    return f"<{count or 'no'} persistent {noun}>"
