"""The launch of one item with `nprocs`. The map's worker starts the ranks and waits for them."""

from collections.abc import Callable

from xspawn import _core
from xspawn._base import options, roles
from xspawn._maps.inside import witness
from xspawn._maps.plan import MapPlan
from xspawn._ranks import local, results
from xspawn._ranks.call import Limits, SendableCall
from xspawn._workers import metrics

_OF_RANKS = "_xspawn_ranks_report"


class _ItemRun(local.Run):
    """The launch of one item, whose ranks are asked to stop when the map's worker is."""

    def _attend_to_job(self, attempt: _core.LocalAttempt, monitor: _core.Monitor) -> None:
        worker = roles.current
        if isinstance(worker, roles.Worker) and worker.status.is_winding_down:
            # This keeps the result from being taken for a complete one.
            worker.status.count_question()
            attempt.ask_to_stop(self._limits.grace)

    def _on_stop_button(self, attempt: _core.LocalAttempt, monitor: _core.Monitor) -> None:
        """End the ranks at once. The map's owner has already given the grace and shown stacks."""
        self.was_interrupted = True
        attempt.ask_to_stop(0)


def _run_rank(
    function: Callable[[object], object],
    item: object,
    reported: metrics.ReportedItem,
    folder: str,
    uses_file: str,
) -> object:
    witness.start(folder, uses_file, _run_rank.__code__)
    metrics.current_item = lambda: reported
    return function(item)


def launch(
    function: Callable[[object], object],
    plan: MapPlan,
    folder: str,
    uses_file: str,
    reported_item: Callable[[], metrics.ReportedItem],
    item: object,
) -> list[object]:
    """Call the function with the item in each rank, and return their results."""
    assert plan.nprocs
    options.chosen["panel"] = 0  # The map has its line of progress instead.
    limits = Limits(plan.nprocs, {}, plan.timeout, 0, plan.grace)
    with SendableCall(_run_rank, (function, item, reported_item(), folder, uses_file), {}) as call:
        run = _ItemRun(call.uid, call.take_snapshot(), limits, None)
        outcome = run.see_through()
    if run.was_interrupted:
        raise KeyboardInterrupt
    if outcome["state"] == "timed out":
        outcome = {**outcome, "has_results": False}
    ranks = run.members.ranks
    sent = [rank.outcome for rank in ranks]
    try:
        return results.collect(
            outcome, len(ranks), sent.__getitem__, ranks[outcome["rank"]].process.pid
        )
    except Exception as error:
        vars(error)[_OF_RANKS] = outcome["report"]
        raise


def report_in(error: BaseException) -> str:
    """Remove and return the ranks' report from an exception of `launch`, or else return ""."""
    return str(vars(error).pop(_OF_RANKS, ""))
