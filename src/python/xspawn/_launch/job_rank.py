"""The entry point of a job's rank. src/launch/rank_process.hpp is the other side."""

import functools
import json
import os
import runpy
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from xspawn import _adapters, _core, _kept
from xspawn._context import here
from xspawn._workers import displays, life, streams, traces

_SOCKET = 3


def _connect() -> tuple[dict[str, Any], int | None]:
    os.set_inheritable(_SOCKET, False)
    packet = _core.receive(_SOCKET)
    if packet is None:
        os._exit(1)
    order: dict[str, Any] = json.loads(packet[0])
    here.link, board_file, shortcut, line, *listener = packet[1]
    here.token, here.opened = order["token"], order["workspace"]
    board = _core.Board(board_file)
    life.connect(order["label"], board, shortcut, line)
    board.work(board.cell)
    return order, listener[0] if listener else None


def _tell_mindspore(work: Callable[[], object]) -> object:
    """It learns of a failure, and tells its cluster, through the hook for uncaught exceptions."""
    try:
        return work()
    except Exception:
        if "mindspore" in sys.modules and sys.excepthook is not sys.__excepthook__:
            stderr = sys.stderr
            with open(os.devnull, "w") as sys.stderr:
                sys.excepthook(*sys.exc_info())
            sys.stderr = stderr
        raise


def _run_function(order: dict[str, Any]) -> None:
    from xspawn._launch import call, rank

    module, token = order["plan"]["command"]
    names: dict[int, tuple[str, str]] = {}
    held = []

    def work() -> object:
        main = vars(sys.modules["__main__"])
        restoration = _kept.restore_into(main, os.path.join(order["folder"], module))
        held.append(restoration)
        names.update(_kept.definitions_in(restoration))
        function, args, kwargs = call.parts_of(restoration.make(token))
        return _tell_mindspore(lambda: function(*args, **kwargs))

    rank.run(work, Path(order["result_file"]).write_bytes, lambda obj: names.get(id(obj)))


def _run_script(plan: dict[str, Any]) -> None:
    target, sys.argv = plan["command"][0], list(plan["command"])
    if plan["kind"] == "module":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    path, main = os.path.abspath(target), vars(sys.modules["__main__"])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.update(__file__=path, __cached__=None)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main)


def _work(order: dict[str, Any], listener: int | None) -> None:
    from xspawn._launch import rank

    plan = order["plan"]
    if plan["kind"] == "function":
        sys.path[:] = dict.fromkeys([*plan["search_path"], *sys.path])
        _adapters.install(_adapters.VALUES, _adapters.STARTING)
    _adapters.install(_adapters.IN_WORKERS)
    if "MASTER_PORT" in os.environ and order["label"] != "scheduler":
        rank.prepare(listener, plan["engine"])
    traces.watch_raises()
    if plan["kind"] == "function":
        _run_function(order)
    else:
        try:
            _tell_mindspore(functools.partial(_run_script, plan))
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
    threading._shutdown()  # type: ignore[attr-defined]
    _core.send(_SOCKET, b"returned", [])
    rank.linger(_SOCKET)
    rank.finish_mpi()


def main() -> NoReturn:
    streams.install()
    displays.install()
    order, listener = _connect()
    code = 1
    try:
        life.guard(lambda: _work(order, listener))
        code = 0
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            code = leaving.code
        else:
            print(leaving.code, file=sys.stderr)
    finally:
        life.leave(code)
