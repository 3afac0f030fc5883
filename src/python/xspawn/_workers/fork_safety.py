"""The judgement whether this process is safe to fork, from its threads and descriptors."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xspawn import _core
from xspawn._base import loading, roles
from xspawn._workers import inherited_files

_LOOKS_AT_THREADS, _SECONDS_BETWEEN_LOOKS = 10, 0.003


class Hazard(NamedTuple):
    """A reason against a fork."""

    reason: str  # The text completes the sentence "a fork is not safe, since ...".
    # This is true if a fork could hang or crash, and false if it would only share something, such
    # as a connection or a database.
    is_fatal: bool = True


class _Threads:
    """What is known of this process's native threads, by their native thread ids."""

    def __init__(self) -> None:
        self.lost_in_forks: set[int] = set()
        self.born_in_imports: set[int] = set()
        self.before_imports: dict[str, set[int]] = {}
        # These are the threads that the user's start-up files made. It is None once the kernel's
        # own threads have been named.
        self.from_start_up: set[int] | None = None
        self.is_watching = False


_threads = _Threads()


def _begin_import(which: loading.Import) -> None:
    """Note the threads that exist before an outermost import, or before numexpr's."""
    if not loading.under_way() or which.name == "numexpr":
        _threads.before_imports[which.name] = set(_core.own_threads())


def _end_import(which: loading.Import) -> None:
    if (before := _threads.before_imports.pop(which.name, None)) is None:
        return
    born = set(_core.own_threads()) - before
    _threads.born_in_imports |= born
    if which.name == "numexpr":  # src/workers/fork_threads.cpp knows its pool by this name.
        for thread in born:
            _core.name_thread(thread, which.name)


@contextlib.contextmanager
def starting_kernel() -> Iterator[None]:
    """Wrap the kernel's start-up code, which ends before xeus starts its own threads."""
    before = set(_core.own_threads())
    yield
    _threads.from_start_up = set(_core.own_threads()) - before


def watch() -> None:
    """Note the threads that imports start. A notebook calls this before each cell."""
    if _threads.from_start_up is not None:
        for thread in _core.foreign_threads(_threads.from_start_up):
            _core.name_thread(thread, _core.OWN_THREAD_NAME)
        _threads.from_start_up = None
    if not _threads.is_watching:
        _threads.is_watching = True
        loading.on_begin.append(_begin_import)
        loading.on_end.append(_end_import)


def _python_threads() -> dict[int, int]:
    """Map the native id of each other thread that is in Python code to its `threading` ident."""
    running = sys._current_frames().keys() - {threading.get_ident()}
    return {native: ident for native, ident in _core.python_threads().items() if ident in running}


def _runtime_hazard() -> Hazard | None:
    if _core.cuda_initialised():
        return Hazard("CUDA is initialised")
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and hasattr(mpi, "Is_initialized") and mpi.Is_initialized():
        return Hazard("MPI is initialised")
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return Hazard("there is a process group")
    return None


def _computing_hazard() -> Hazard | None:
    """Return a hazard if another Python thread is computing. A waiting thread is harmless."""
    # IPython itself ends the thread that saves its history before each fork.
    history = getattr(roles.running_shell(), "history_manager", None)
    saver = getattr(history, "save_thread", None) if hasattr(history, "_stop_thread") else None
    in_python = _python_threads()
    others = in_python.keys() - {getattr(saver, "native_id", 0)}
    # That thread is watched all the same, since a busy one seems to wait while it has the GIL.
    busy = _core.find_computing_thread(set(in_python)) if others else None
    if busy is not None and busy not in others:
        busy = _core.find_computing_thread(others)
    if busy is not None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        name = names.get(in_python[busy])
        return Hazard(f"the thread {name!r} is computing" if name else "a thread is computing")
    return None


def _native_thread_hazard() -> Hazard | None:
    """Return a hazard if a trial fork shows that some library's threads would be lost."""
    native = _core.foreign_threads(set(_python_threads()))
    _threads.lost_in_forks &= native
    if not _threads.lost_in_forks:
        # A Python thread that was just starting has had the time to show itself by now.
        _threads.lost_in_forks = _core.threads_lost_in_fork(native) - set(_core.python_threads())
    if _threads.lost_in_forks:
        return Hazard("a library has native threads, such as OpenMP's, that a fork would lack")
    return None


def _servers_that_forks_may_share() -> list[tuple[str, int] | str]:
    """Return the addresses to which a connection may be open at a fork.

    A manager's proxies connect again in a fork. ipykernel's debugger has a connection to the
    kernel's own shell socket, which only a thread of the kernel uses.
    """
    managers = sys.modules.get("multiprocessing.managers")
    addresses = list(managers.BaseProxy._address_to_local) if managers else []
    app = getattr(getattr(roles.running_shell(), "kernel", None), "parent", None)
    if port := getattr(app, "shell_port", None):
        is_tcp = getattr(app, "transport", "tcp") == "tcp"
        addresses.append(("", port) if is_tcp else f"{getattr(app, 'ip', '')}-{port}")
    return addresses


_real_path = functools.cache(os.path.realpath)


def _is_a_jobs(path: str) -> bool:
    """Tell whether a file belongs to a job. No fork uses the lock that its owner holds for one."""
    with contextlib.suppress(RuntimeError):  # Without a home folder, there are no jobs.
        return path.startswith(os.path.realpath(_core.jobs_folder()) + os.sep)
    return False


def _is_safely_shared(descriptor: _core.OpenDescriptor) -> bool:
    """Tell whether a descriptor is a connection or a database that no fork would use."""
    if descriptor.kind == "connection":
        return any(
            descriptor.name.endswith(f":{address[1]}")
            if isinstance(address, tuple)
            else descriptor.name == address
            for address in _servers_that_forks_may_share()
        )
    history = getattr(roles.running_shell(), "history_manager", None)
    own = [str(history.hist_file)] if history else []
    if workspace := roles.current.opened_workspace:
        own += [workspace["folder"], *workspace["value_folders"]]
    return descriptor.name.startswith(tuple(map(_real_path, own))) or _is_a_jobs(descriptor.name)


def _is_database(descriptor: _core.OpenDescriptor) -> bool:
    """Tell whether a descriptor is a database's, or may become one.

    SQLite has neither a header nor a lock on a file until it makes the first table.
    """
    if descriptor.kind == "empty file":
        return "sqlite3" in sys.modules and not inherited_files.is_pythons(descriptor.fd)
    return descriptor.kind == "database"


def _descriptor_hazard(descriptors: Iterable[_core.OpenDescriptor]) -> Hazard | None:
    found = None
    for each in descriptors:
        if each.kind == "device":
            # NVML opens NVIDIA's devices without starting CUDA, as `torch.cuda.device_count()` has
            # it do. A fork can still use the GPU then.
            is_nvmls = each.name.startswith("/dev/nvidia") and not _core.cuda_initialised()
            found = Hazard(f"the device {each.name} is open", is_fatal=not is_nvmls)
            if found.is_fatal:
                return found
        elif each.kind == "connection" and not _is_safely_shared(each):
            found = Hazard(f"a connection to {each.name} is open", is_fatal=False)
        elif _is_database(each) and not _is_safely_shared(each):
            found = Hazard(f"the database {each.name} is open", is_fatal=False)
    return found


def find_hazard(minds_python_threads: bool = True) -> Hazard | None:
    """Return the gravest reason against a fork at this moment, or None if it is safe."""
    if hazard := _runtime_hazard():
        return hazard
    shared = _descriptor_hazard(_core.survey_descriptors())
    if shared and shared.is_fatal:
        return shared
    computing = _computing_hazard() if minds_python_threads else None
    return computing or _native_thread_hazard() or shared


def _has_doubtful_threads() -> bool:
    """Tell whether there are native threads that no import has made, or that a fork has lost.

    A Python thread looks like a native one for a moment as it starts or ends.
    """
    pause = threading.Event()
    for _ in range(_LOOKS_AT_THREADS):
        native = _core.foreign_threads(set(_core.python_threads()))
        if not (native & _threads.lost_in_forks or native - _threads.born_in_imports):
            return False
        pause.wait(_SECONDS_BETWEEN_LOOKS)
    return True


def seems_unsafe() -> bool:
    """Guess whether the next start will be clean. Unlike `find_hazard`, this has no effects."""
    if _has_doubtful_threads():
        return True
    return _core.cuda_initialised() or bool(_descriptor_hazard(_core.survey_descriptors()))
