"""The attributes of other libraries' objects that the adapters use, many of which are private.

This stub has no module behind it, so import it only under TYPE_CHECKING. Nothing compares it with
the libraries. Each adapter names the versions that it was read against, and checks its own seams.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from typing import Protocol, TextIO

from xspawn._adapters.futures import _Results
from xspawn._workers.process_type import Process

# multiprocessing.pool

class _Notifier(Protocol):
    _reader: Connection
    def put(self, item: None, /) -> None: ...

class Pool(Protocol):
    # The adapter replaces these four by a Channel and its methods.
    _inqueue: object
    _outqueue: object
    _quick_put: object
    _quick_get: object
    _cache: dict[int, object]
    _change_notifier: _Notifier
    _initializer: Callable[..., object] | None
    _pool: list[Process]
    _processes: int
    def _check_running(self) -> None: ...
    def _repopulate_pool(self) -> None: ...

class MapResult(Protocol):
    _value: list[object] | BaseException

# multiprocessing.managers

class _Token(Protocol):
    address: object

class Proxy(Protocol):
    _tls: threading.local
    _token: _Token

class Manager(Protocol):
    _address: object
    _authkey: bytes
    _Client: Callable[..., Connection]
    _process: Process
    _registry: dict[str, tuple[object, ...]]

class ManagerServer(Protocol):
    id_to_obj: dict[str, tuple[object, ...]]

# concurrent.futures.process

class CallQueue(Protocol):
    _closed: bool
    _sem: threading.Semaphore
    _thread: threading.Thread | None
    _writer: Connection

class _Wakeup(Protocol):
    def wakeup(self) -> None: ...

class WorkItem(Protocol):
    future: Future[object]

class Executor(Protocol):
    _broken: str | bool
    _executor_manager_thread: threading.Thread | None
    _executor_manager_thread_wakeup: _Wakeup
    _idle_worker_semaphore: threading.Semaphore
    _max_workers: int
    _initializer: object
    _mp_context: BaseContext
    _pending_work_items: dict[int, WorkItem]
    _processes: dict[int, Process]  # This is None after a shutdown.
    _result_queue: _Results  # The library's own queue is here until the adapter has replaced it.
    _safe_to_dynamically_spawn_children: bool
    _shutdown_lock: threading.Lock
    _shutdown_thread: bool
    _work_ids: object
    _xspawn_cause: str  # The adapter adds this when the executor breaks.
    def _spawn_process(self) -> None: ...
    def _start_executor_manager_thread(self) -> None: ...
    def submit(self, fn: Callable[..., object], /, *args: object) -> Future[object]: ...

class ExecutorThread(Protocol):
    executor_reference: Callable[[], Executor | None]
    pending_work_items: dict[int, WorkItem]
    processes: dict[int, Process]
    result_queue: _Results

# joblib

class JoblibBatch(Protocol):
    items: list[object]
    def __call__(self) -> list[list[object]]: ...

# tqdm

class Bar(Protocol):
    disable: bool
    fp: TextIO

# rich

class _Segment(Protocol):
    text: str

class Console(Protocol):
    file: TextIO
    def render_lines(self, renderable: object, *, pad: bool) -> list[list[_Segment]]: ...

class Live(Protocol):
    console: Console
    renderable: object
    transient: bool
    _lock: threading.RLock
    _started: bool

# ipywidgets

class OutputWidget(Protocol):
    comm: object
    outputs: tuple[dict[str, object], ...]

# torch

class Tensor(Protocol):
    is_meta: bool
    requires_grad: bool

class Module(Protocol):
    _modules: dict[str, Module]
    def parameters(self) -> Iterable[Tensor]: ...
    def named_modules(self, *, prefix: str) -> Iterable[tuple[str, Module]]: ...
    def named_parameters(self, prefix: str) -> Iterable[tuple[str, Tensor]]: ...
    def named_buffers(self, prefix: str) -> Iterable[tuple[str, Tensor]]: ...
    def load_state_dict(
        self, state: Mapping[str, object], /, *, strict: bool, assign: bool
    ) -> object: ...

# Lightning

class Stateful(Protocol):
    def state_dict(self) -> dict[str, object]: ...
    def load_state_dict(self, state: dict[str, object], /) -> None: ...

class _Callback(Stateful, Protocol):
    state_key: str
    dirpath: object  # Only a ModelCheckpoint has this.

class Launcher(Protocol):
    _already_fit: bool
    _start_method: str

class Strategy(Protocol):
    launcher: object
    _launcher: object
    model: Module

class LightningModule(Module, Protocol):
    automatic_optimization: bool
    state_dict: Callable[[], Mapping[str, object]]  # The adapter replaces this method in a rank.
    trainer: Trainer
    def configure_model(self) -> None: ...

class _TrainerStage(Protocol):
    fn: str | None

class Trainer(Protocol):
    accumulate_grad_batches: int
    callback_metrics: dict[str, object]
    callbacks: list[_Callback]
    fit_loop: object
    global_step: int
    lightning_module: LightningModule
    local_rank: int
    num_devices: int
    num_nodes: int
    sanity_checking: bool
    state: _TrainerStage
    strategy: Strategy
    def _teardown(self) -> None: ...

class PredictionLoop(Protocol):
    trainer: Trainer
    _return_predictions: bool

# transformers

class TrainerState(Protocol):
    global_step: int
    is_world_process_zero: bool

# psutil

class SystemProcess(Protocol):
    def name(self) -> str: ...
    def environ(self) -> dict[str, str]: ...
