"""A persistent rank from the inside."""

import sys
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._context import here
from xspawn._launch import rank, results
from xspawn._transfer.registry import ABSENT
from xspawn._workers import displays, tasks, traces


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
            here.warn_once(f"replaced {name} {here.cell}", text)


def run_cell(steps: list[Callable[[], object]], is_one_of_several: bool, earlier: object) -> None:
    """`earlier` is here so that what it reaches is sent."""
    values = vars(sys.modules["__main__"])
    _keep_own(values)
    before = dict(values)
    try:
        shown = [step() for step in steps][-1]
    finally:
        _own.update(item for item in values.items() if before.get(item[0], ABSENT) is not item[1])
        for name in _own.keys() - values.keys():
            del _own[name]
        del before
    if shown is not None:
        displays.display_labelled(shown, here.label if is_one_of_several else "")
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for number in pyplot.get_fignums():  # As a notebook does at the end of a cell.
            displays.display(pyplot.figure(number))
        pyplot.close("all")


def read(name: str) -> list[object]:
    values = vars(sys.modules["__main__"])
    _keep_own(values)
    return [values[name]] if name in values else []


def main(socket: int, listener: int | None) -> None:
    runner = tasks.Runner("persistent ranks")
    rank.prepare(listener)
    traces.watch_raises()
    runner.board.rest()
    while packet := _core.receive_ticketed(socket, runner.board):
        try:
            data = results.dump_value(runner.run(packet[2], packet[3]))
        except BaseException as error:
            traces.keep_for_debugging(error)
            data = results.dump_error(error)
        runner.board.rest()
        _core.send(socket, data, [])
        del data, packet
