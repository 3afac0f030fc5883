"""The managers adapter: redefined helpers, remote tracebacks, and calls that are interrupted.

Read against CPython 3.12.
"""

import contextlib
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import util
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base import imports, roles
from xspawn._base.patching import assign, wraps

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from xspawn._adapters.library_types import Manager, ManagerServer, Proxy

_REPORT = "_xspawn_remote_report"  # An exception has this attribute only on its way to the caller.
_LOCKS = (type(threading.Lock()), threading.Semaphore)


def _give_back(obj: object, method: str, result: object) -> None:
    """Undo a call that waited for something, and got it after its caller had been interrupted."""
    if method == "get" and isinstance(obj, queue.Queue):
        with obj.mutex:
            if type(obj) is queue.Queue:
                obj.queue.appendleft(result)
            else:
                obj._put(result)
            obj.not_empty.notify()
    elif method == "acquire" and result is True and isinstance(obj, _LOCKS):
        obj.release()


def _add_report(error: BaseException) -> None:
    """Attach the server's report to an error that has passed through the user's code."""
    from xspawn._workers import traces

    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # An empty queue or a missing key is an answer, and has no line of the user's to show.
    if roles.is_worker() and any(imports.is_users(frame.f_globals) for frame in frames):
        below_server = error.__traceback__ and error.__traceback__.tb_next
        vars(error)[_REPORT] = traces.render_task_failure(error.with_traceback(below_server))


class _Request(NamedTuple):
    """The fields of the plain tuple that a proxy sends for a method call."""

    object_id: str
    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


class _ServersEnd:
    """A wrapper of the connection over which a manager serves one thread's proxies."""

    def __init__(self, server: "ManagerServer", connection: "Connection") -> None:
        self._server, self._connection = server, connection
        # The request stays a plain tuple, since only a failed reply needs its fields.
        self._request: tuple[Any, ...] | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._connection, name)

    def recv(self) -> object:
        self._request = None
        self._request = self._connection.recv()
        return self._request

    def send(self, message: tuple[str, Any]) -> None:
        kind, result = message
        request, self._request = self._request, None
        if kind == "#ERROR":
            _add_report(result)
        try:
            self._connection.send(message)
        except OSError:
            if kind == "#RETURN" and request:
                call = _Request(*request)
                if entry := self._server.id_to_obj.get(call.object_id):
                    obj, *_ = entry
                    _give_back(obj, call.method, result)
            raise


def _apply_snapshot(
    server: "ManagerServer", connection: "Connection", path: str, cell: int
) -> None:
    """Apply a snapshot in the manager's process. This becomes a public method of its Server."""
    from xspawn._transfer import fetch

    fetch.state.apply(path, cell)


def _has_left_an_answer(error: BaseException) -> bool:
    """Tell whether the call was cut off on the connection, by the stop button or another signal."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, Exception) or not {"_recv_bytes", "_send_bytes"}.isdisjoint(names)


def _drop_connection(proxy: "Proxy") -> None:
    """Close this thread's connection, so that no later call reads an earlier call's answer."""
    if (connection := vars(proxy._tls).pop("connection", None)) is not None:
        with contextlib.suppress(OSError, AttributeError):
            if sys.platform != "win32":
                _core.shut_down(connection.fileno())  # Forks have copies, which would keep it open.
            connection.close()


def _follow(library: ModuleType, manager: "Manager", initializer: object) -> None:
    """Arrange to update a manager that has just started, if it runs the notebook's code."""
    from xspawn._transfer.send.sender import Sender
    from xspawn._workers import managers, popen, starts
    from xspawn._workers.followed import Followed

    if not isinstance(started := manager._process._popen, popen.Enrolled):
        return
    followed = Followed()
    factories = [factory for factory, *_ in manager._registry.values()]
    followed.note(starts.definitions_near([initializer, *factories]))
    address, authkey, connect = manager._address, manager._authkey, manager._Client

    def tell(path: str, cell: int) -> None:
        with contextlib.closing(connect(address, authkey=authkey)) as connection:
            library.dispatch(connection, None, _apply_snapshot.__name__, (path, cell))

    if followed:
        sender = Sender(inheritance=started.baseline)
        managers.followers[address] = managers.Follower(followed, sender, tell)
        util.Finalize(manager, managers.followers.pop, (address, None))


def _update(address: object) -> None:
    managers = sys.modules.get("xspawn._workers.managers")
    if managers and (follower := managers.followers.get(address)):
        follower.update()


@needs(
    "convert_to_error dispatch BaseProxy._callmethod",
    Server="public serve_client",
    BaseManager="start _create",
)
def adapt(library: ModuleType) -> None:
    assign(library.Server, _apply_snapshot.__name__, _apply_snapshot)
    assign(library.Server, "public", [*library.Server.public, _apply_snapshot.__name__])

    @wraps(library.Server, "serve_client")
    def _(
        original: Callable[..., object], server: "ManagerServer", connection: "Connection"
    ) -> None:
        original(server, _ServersEnd(server, connection))

    @wraps(library, "convert_to_error")
    def _(original: Callable[..., BaseException], kind: str, result: object) -> object:
        error = original(kind, result)
        if report := getattr(error, "__dict__", {}).pop(_REPORT, None):
            from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

            from xspawn._workers import traces

            BaseException.__setattr__(error, "__cause__", traces.as_cause(RemoteTraceback, report))
        return error

    @wraps(library.BaseProxy, "_callmethod")
    def _(
        original: Callable[..., object], proxy: "Proxy", *args: object, **kwargs: object
    ) -> object:
        _update(proxy._token.address)
        try:
            return original(proxy, *args, **kwargs)
        except BaseException as error:
            if _has_left_an_answer(error):
                _drop_connection(proxy)
            raise

    @wraps(library.BaseManager, "start")
    def _(
        original: Callable[..., object], manager: "Manager", *args: object, **kwargs: object
    ) -> object:
        started = original(manager, *args, **kwargs)
        _follow(library, manager, args[0] if args else kwargs.get("initializer"))
        return started

    @wraps(library.BaseManager, "_create")
    def _(
        original: Callable[..., object], manager: "Manager", /, *args: object, **kwargs: object
    ) -> object:
        _update(manager._address)
        return original(manager, *args, **kwargs)
