"""The entry point of a job's rank. src/jobs/rank_process.hpp is the other side."""

import contextlib
import functools
import json
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypedDict

from xspawn import _adapters, _core
from xspawn._base import roles, sources
from xspawn._os.this import system
from xspawn._ranks import call, fixed, peeks, result_classes, results
from xspawn._ranks.inside import rank
from xspawn._transfer import kept
from xspawn._transfer.modules import initializers, watch
from xspawn._workers import displays, streams, traces
from xspawn._workers.inside import lifecycle

_SOCKET = 3


class _Plan(TypedDict):
    """The fields of a job's plan that a rank reads."""

    id: str
    kind: str  # This is "function", "module" or "script".
    # This is a script's or module's command line, or a function's kept module and its call's uid.
    command: list[str]
    engine: str
    is_map: bool
    grace: float
    search_path: list[str]


class _Order(TypedDict):
    """What the agent sends its rank, as JSON."""

    label: str
    marker: str
    workspace: "_core.Workspace"
    plan: _Plan
    folder: str  # This is the job's folder.
    peeks: str  # The rank finds requests for a peek in this folder.
    result_file: str


def _connect() -> _Order:
    """Receive the order from the agent, take up the role of a rank, and return the order."""
    os.set_inheritable(_SOCKET, False)
    packet = _core.receive(_SOCKET)
    if packet is None:
        os._exit(1)
    data, fds = packet
    order: _Order = json.loads(data)
    status, ring, probes, relay, *listener = fds
    role = roles.Rank(order["label"], status, probes)
    role.relay, role.marker = _core.RelayClient(relay), order["marker"]
    role.opened_workspace, role.engine = order["workspace"], order["plan"]["engine"]
    role.is_function_job = order["plan"]["kind"] == "function"
    role.socket, role.listener = _SOCKET, listener[0] if listener else None
    lifecycle.connect(role, ring)
    return order


def _tell_mindspore(work: Callable[[], object]) -> object:
    """Call `work`, and pass its exception to MindSpore before raising it again.

    MindSpore learns of a failure, and tells its cluster, through `sys.excepthook`.
    """
    try:
        return work()
    except Exception:
        if "mindspore" in sys.modules and sys.excepthook is not sys.__excepthook__:
            stderr = sys.stderr
            with open(os.devnull, "w") as sys.stderr:
                sys.excepthook(*sys.exc_info())
            sys.stderr = stderr
        raise


def _run_function(order: _Order) -> None:
    """Restore the job's call from its folder, run it, and deliver the result."""
    module, uid = order["plan"]["command"]
    names: dict[int, tuple[str, str]] = {}
    restorations = []  # This keeps the restored definitions alive until the result is delivered.
    namer = result_classes.Namer(names)
    rank.own_role().on_step = peeks.Answerer(order["peeks"], namer)

    def work() -> object:
        fixed.enter(order["folder"])
        main = vars(sys.modules["__main__"])
        restoration = kept.restore_into(main, os.path.join(order["folder"], module))
        restorations.append(restoration)
        names.update(kept.definitions_in(restoration))
        function, args, kwargs = call.parts_of(restoration.make(uid))
        initializers.check()
        if order["plan"]["is_map"]:
            from xspawn._maps.inside import rank as map_rank

            map_rank.run(function, args, order["folder"], order["plan"]["id"])
            return None
        return _tell_mindspore(lambda: function(*args, **kwargs))

    def deliver(data: bytes) -> None:
        try:
            Path(order["result_file"]).write_bytes(data)
        except OSError:  # The disk is full.
            _core.send(_SOCKET, data, [])

    rank.run(work, deliver, namer)


def _run_script(plan: _Plan, folder: str) -> None:
    """Run the job's script or module as `__main__`, in the version that the folder has."""
    fixed.enter(folder)
    target, sys.argv = plan["command"][0], list(plan["command"])
    if plan["kind"] == "module":
        sys.path.insert(0, os.getcwd())
        sys.meta_path.insert(0, sources.Finder)  # runpy takes the code from the first finder.
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    path, main = os.path.abspath(target), vars(sys.modules["__main__"])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.update(__file__=path, __cached__=None)
    source = Path(folder, _core.SOURCE_FILE).read_bytes()
    exec(sources.code_of_script(path, source), main)


def _log_to(path: str) -> None:
    """Redirect stderr to a file.

    MindSpore's scheduler writes a warning there every five seconds, even while all is well.
    """
    with contextlib.suppress(OSError), open(path, "ab") as log:
        os.dup2(log.fileno(), 2)


def _work(order: _Order) -> None:
    plan = order["plan"]
    if plan["kind"] == "function":
        sys.path[:] = dict.fromkeys([*plan["search_path"], *sys.path])
        _adapters.install(_adapters.EVERYWHERE, _adapters.STARTING)
        watch.start(in_notebook=False)
    _adapters.install(_adapters.IN_WORKERS)
    if order["label"] == "scheduler":
        _log_to(os.path.join(order["folder"], results.SCHEDULER_LOG))
    elif "MASTER_PORT" in os.environ and not plan["is_map"]:
        _adapters.install(_adapters.IN_RANKS)
    traces.time_raises()
    # Slurm may send its warning signal to every process. The rank ignores it, and the agent turns
    # it into a request to stop.
    if plan["grace"]:
        ignored = list(system.WARNING_SIGNALS)
        if plan["engine"] == "slurm":
            ignored.append(signal.SIGTERM)
        for number in ignored:
            signal.signal(number, lambda *_: None)
    if plan["kind"] == "function":
        _run_function(order)
    else:
        rank.own_role().on_step = peeks.Answerer(order["peeks"], None)
        try:
            _tell_mindspore(functools.partial(_run_script, plan, order["folder"]))
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
    threading._shutdown()  # type: ignore[attr-defined]
    _core.send(_SOCKET, b"returned", [])
    rank.finish(rank.own_role())


def main() -> NoReturn:
    streams.install()
    displays.install()
    order = _connect()
    code = 1
    try:
        lifecycle.guard(lambda: _work(order))
        code = 0
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            code = leaving.code
        else:
            print(leaving.code, file=sys.stderr)
    finally:
        lifecycle.leave(code)
