"""A worker from the inside: its ties to the relay, the guard around its code, and its end."""

import _io
import _thread
import atexit
import contextlib
import faulthandler
import functools
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from xspawn import _core
from xspawn._base import imports, roles
from xspawn._base.arrivals import Arrivals
from xspawn._os.this import system
from xspawn._transfer import fetch
from xspawn._transfer.definitions import inherited
from xspawn._transfer.model import moments, registry, unsendable
from xspawn._transfer.model.origin import Watched
from xspawn._transfer.modules import file_shield, initializers, repeated_imports
from xspawn._transfer.send import sender
from xspawn._workers import gpus, inherited_files, streams, traces, waits
from xspawn._workers.inside import changes, warmth

if TYPE_CHECKING:
    from _typeshed import OptExcInfo

    from xspawn._workers.process_type import Process

# This file is in the workspace while the front end has breakpoints.
BREAKPOINTS = "breakpoints.json"
_TORCH_SPAWN = "torch.multiprocessing.spawn"
_exit_at_once, _set_handler = os._exit, signal.signal
_untold = Arrivals()
# This keeps the status page alive for the SIGINT filter, which goes on reading it in a fork of this
# worker.
_filtered_by: list[_core.StatusPage] = []


def _answer_probes(probes: int, started: Callable[[], None]) -> None:
    """Tell the relay where the main thread is, whenever the relay sends a probe.

    This runs in a thread that `threading` does not know, so that the user's code does not meet it.
    """
    main = threading.main_thread().ident or 0
    started()
    with contextlib.suppress(OSError):
        while _core.skip_bytes(probes):
            handling: BaseException | OptExcInfo | None = sys._current_exceptions().get(main)
            if isinstance(handling, tuple):  # Python 3.11 gives the tuple of `sys.exc_info`.
                _, handling, _ = handling
            frame = sys._current_frames().get(main)
            frames = traces.stack_of(frame)
            wait = waits.describe(frame) if frame and not moments.users_threads(main) else ""
            trace = traces.trace_of(handling) if isinstance(handling, Exception) else None
            time, has_run = traces.time_of(handling), _core.main_thread_has_run()
            if frames and not has_run and gpus.has_unfinished_collective():
                frames.append({"file": _core.UNFINISHED, "line": 0, "function": "a collective"})
            roles.current.emit(_core.Event.position(frames, trace, time, has_run, wait))
            del handling, frame


def _flush_and_exit(status: int) -> NoReturn:
    """Flush the output and note the exit code before exiting. This replaces `os._exit`."""
    streams.flush()
    if isinstance(roles.current, roles.Worker):
        roles.current.status.note_exit(status)
    _exit_at_once(status)


def _filter_interrupts() -> None:
    if isinstance(worker := roles.current, roles.Worker):
        worker.status.filter_interrupts(worker.workspace["folder"])


@functools.wraps(_set_handler)
def _set_handler_behind_filter(signalnum: int, handler: "signal._HANDLER") -> "signal._HANDLER":
    """Set a signal's handler, and put the filter of SIGINT back in front of it."""
    earlier = _set_handler(signalnum, handler)
    if signalnum == signal.SIGINT:
        _filter_interrupts()
    return earlier


def connect(worker: roles.Worker, ring: int) -> None:
    """Take up a worker's role in this process. Descriptors 1 and 2 must be the worker's pipes."""
    roles.current, probes = worker, worker.probe_socket
    streams.connect(worker, ring)
    repeated_imports.note_start()
    _core.buffer_c_lines()
    faulthandler.enable(probes)
    system.set_up_worker(probes)
    starting = _thread.allocate_lock()
    starting.acquire()
    _thread.start_new_thread(_answer_probes, (probes, starting.release))
    # From 3.13, faulthandler's dump itself crashes on a thread that has yet to run.
    if sys.version_info >= (3, 13):
        starting.acquire()
    os._exit = _flush_and_exit
    _filtered_by.append(worker.status)
    signal.signal = _set_handler_behind_filter
    _filter_interrupts()
    if not inherited.is_fork():
        note_modules_as_told()
    worker.status.work(worker.cell)


def heed_breakpoints() -> None:
    """Start or stop tracing, according to the breakpoints that the front end has now."""
    path = os.path.join(roles.current.workspace["folder"], BREAKPOINTS)
    if os.path.exists(path) or "xspawn._workers.inside.gutter" in sys.modules:
        from xspawn._workers.inside import gutter

        gutter.refresh(path)


def guard(run: Callable[[], object]) -> None:
    """Run a worker's code. Report an uncaught exception to the relay, and then exit with code 1."""
    stderr = sys.stderr
    try:
        heed_breakpoints()
        run()
    except SystemExit as leaving:
        # torch's spawn catches the exception of its function, to exit in its own way.
        caught = leaving.__context__
        catcher = caught and caught.__traceback__ and caught.__traceback__.tb_frame
        if caught and catcher and catcher.f_globals.get("__name__") == _TORCH_SPAWN:
            streams.flush()
            traces.report_failure(unsendable.as_not_sent(caught))
        else:
            traces.report_exit(leaving)
        raise
    except BaseException as error:
        # The user's code has redirected stderr to its own log, and expects the report there.
        if sys.stderr is not stderr:
            with contextlib.suppress(Exception):
                traceback.print_exc()
        streams.flush()
        if not (
            isinstance(error, KeyboardInterrupt) and roles.current.is_cancelled(roles.current.cell)
        ):
            traces.report_failure(unsendable.as_not_sent(error))
        raise SystemExit(1) from None


def guard_run(process: "Process", watched: list[Watched] | None) -> None:
    """Put a process's `run` under the guard, after the initializers.

    `watched` are the globals and arguments whose changes are to be hinted at. It is None for a
    process that takes tasks, since the task loop runs the initializers and watches for changes.
    """
    run = process.run

    def set_up_and_run() -> None:
        if watched is not None:
            initializers.check()
            changes.watch(watched)
            changes.note_call(getattr(process, "_args", ()), getattr(process, "_kwargs", {}))
        run()
        gpus.wait()

    process.run = lambda: guard(set_up_and_run)


def note_modules_as_told() -> None:
    """Count all the modules that are imported now as known to the relay.

    A template calls this too, so that its forks need not touch the name of every module.
    """
    if _untold.has_count_changed:
        _untold.take()


def tell_imports() -> None:
    """Let templates learn what this worker had to import."""
    if not inherited.is_fork() and _untold.has_count_changed:
        # The names keep this worker's order, since a circular import may work from only one of its
        # members.
        new = sorted(_untold.take(), key=lambda name: imports.sought.get(name, sys.maxsize))
        new = [name for name in new if name not in warmth.unlearnable]
        roles.current.relay.learn([name for name in new if imports.is_installed(name)])


def _compresses_into_owners_file(file: Any) -> bool:
    """Tell whether to flush a file would put a marker in the middle of the owner's stream."""
    is_indirect = file_shield.connected and inherited_files.descriptor_of(file) is None
    return bool(is_indirect) and file.fileno() in file_shield.connected


def _flush_open_files() -> None:
    """Flush the files that the worker's code has left open, as the interpreter's teardown would."""
    if inherited.is_fork():  # A fork's globals are the owner's to finalize.
        inherited_files.flush(_core.survey_descriptors())
        return
    threading.excepthook = lambda _: None  # Daemon threads are about to lose their globals.
    sys.unraisablehook = lambda _: None  # Finalizers are also about to lose their globals.
    namespace = vars(sys.modules["__main__"])
    for name in reversed([name for name in namespace if name[:2] != "__"]):
        namespace.pop(name, None)
    registry.forget_all()
    fetch.state.restoration = None
    gc.collect()
    for obj in gc.get_objects():
        if issubclass(type(obj), _io._IOBase):
            with contextlib.suppress(Exception):
                if not _compresses_into_owners_file(obj):
                    obj.flush()


def leave(code: int) -> NoReturn:
    """Run the exit handlers, flush the files and exit, but skip the interpreter's teardown.

    That teardown is most of what a short torch worker costs.
    """
    try:
        changes.tell()
        sender.audit_all()
        tell_imports()
        # The worker still counts as busy, since the stop button must reach an exit handler that is
        # stuck.
        atexit._run_exitfuncs()
        if isinstance(roles.current, roles.Worker):
            roles.current.status.leave()
        _flush_open_files()
    finally:
        _flush_and_exit(code)
