"""A persistent rank from the inside."""

import sys
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._ranks import results
from xspawn._ranks.inside import rank
from xspawn._stored import stored
from xspawn._transfer.registry import ABSENT
from xspawn._workers import displays, gpus, traces
from xspawn._workers.inside.task_loop import Task, TaskLoop


@stored
class ByRank(list[Any]):
    """What xspawn.ranks gives. After `x = xspawn.ranks["x"]`, each rank still has its own x."""


_own: dict[str, object] = {}  # The globals that this rank's cells have bound.


def _keep_own(values: dict[str, Any]) -> None:
    """The notebook's changes have just been applied."""
    for name, value in list(_own.items()):
        now = values.get(name, ABSENT)
        if now is ABSENT or type(now) is ByRank:
            values[name] = value
        elif now is not value:
            del _own[name]
            text = f"the notebook has changed `{name}`, which replaces the ranks' own value."
            notices.warn_once(f"replaced {name} {roles.current.cell}", text)


def run_cell(
    steps: list[Callable[[], object]], is_one_of_several: bool, earlier: object
) -> list[dict[str, Any]]:
    """Returns what the notebook is to show, in the order of the ranks. `earlier` is here so that
    what it reaches is sent."""
    values = vars(sys.modules["__main__"])
    _keep_own(values)
    before = dict(values)
    try:
        last = [step() for step in steps][-1]
        gpus.wait()
    finally:
        _own.update(item for item in values.items() if before.get(item[0], ABSENT) is not item[1])
        for name in _own.keys() - values.keys():
            del _own[name]
        del before
    shown = [] if last is None else [last]
    if pyplot := sys.modules.get("matplotlib.pyplot"):  # As a notebook does at the end of a cell.
        shown += [
            figure for figure in map(pyplot.figure, pyplot.get_fignums()) if figure is not last
        ]
        pyplot.close("all")
    label = roles.current.label if is_one_of_several else ""
    return [content for value in shown for content in displays.labelled(value, label)]


def read(name: str) -> list[object]:
    values = vars(sys.modules["__main__"])
    _keep_own(values)
    return [values[name]] if name in values else []


class _Cells(TaskLoop):
    def reply(self, task: Task, succeeded: bool, value: Any, is_last: bool) -> None:
        try:
            data = results.dump_value(value) if succeeded else b""
        except Exception as error:
            succeeded, value = False, error
        if not succeeded:
            traces.keep_for_debugging(value)
            data = results.dump_error(value)
        self.status.rest()
        _core.send(self.socket, data, [])


def main() -> None:
    traces.time_raises()
    _Cells(rank.own_role().socket, "persistent ranks").serve()
