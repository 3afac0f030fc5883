"""The choice of when a notebook gets a template, and what that imports.

Only clean workers need a template.
"""

import ast
import asyncio
import importlib
import os
import re
import sys
from collections.abc import Iterable

# These functions are bound now, since a test in a cell may patch their modules.
from io import FileIO
from json import loads
from os import stat

from xspawn import _adapters, _core
from xspawn._base import barrier, notices, options, roles
from xspawn._notebook.compaction import count_workers
from xspawn._notebook.history import History
from xspawn._os.this import system
from xspawn._transfer.model import classes
from xspawn._workers import choice, fork_safety, spawner

# All of these are guesses, which can cost a cold start or an unused template but no more.
_ASKS_FOR_CLEAN_WORKERS = re.compile(
    r"\bspawn\b|forkserver|start_processes|launch|%ranks|ddp_|Fabric|SubprocVecEnv"
)
_USES_POOLS = re.compile(r"multiprocessing|ProcessPool|joblib|num_proc|n_jobs|xspawn\.map")
_USES_LOADERS = re.compile(r"num_workers")
_USES_CUDA = re.compile(r"\bcuda\b")
_LARGEST_NOTEBOOK = 20 << 20
# The kernel has sent its reply this many seconds after its start or a cell's end.
_IDLE_AFTER = 0.1
# Where no worker is a fork, a notebook that imports one of these is likely to start workers.
_SIGNS = ("multiprocessing", "torch", "joblib", "sklearn", "concurrent.futures.ProcessPoolExecutor")
# torch imports this module for an optimizer or a DDP wrapper, which costs each process seconds and
# 100 MiB.
_FOR_OPTIMIZERS = "torch._dynamo"
# A notebook that trains draws its plots itself, and seldom in its ranks.
_FOR_PLOTS = ("altair", "bokeh", "matplotlib", "plotly", "seaborn")
_FOR_FORKS = (
    "xspawn._workers.fork",
    *(f"multiprocessing.{name}" for name in ("pool", "queues", "synchronize", "resource_tracker")),
)
# A cell with one of these words may change what an import does.
_CHANGES = ("environ", "run_line_magic", ".system(", "sys.path")


def _imported_by(tree: ast.Module) -> list[str]:
    names = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


def _saved_notebook() -> str:
    """Return the text of the notebook's file, which shows the cells to come."""
    name = os.environ.get("JPY_SESSION_NAME", "")
    if not name:
        return ""
    for path in (name, os.path.basename(name)):
        with barrier.ignoring(OSError, ValueError, LookupError, TypeError):
            if 0 < stat(path).st_size < _LARGEST_NOTEBOOK:
                with FileIO(path) as file:
                    cells = loads(file.read())["cells"]
                return "".join(str(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return ""


class _Outlook:
    """A guess, from the notebook's text, at whether clean workers will be needed."""

    def __init__(self) -> None:
        self._asks_for_clean = self.uses_pools = self._uses_loaders = self._uses_cuda = False
        self._has_read_file = False

    def read(self, text: str) -> None:
        self._asks_for_clean |= bool(_ASKS_FOR_CLEAN_WORKERS.search(text))
        self.uses_pools |= bool(_USES_POOLS.search(text))
        self._uses_loaders |= bool(_USES_LOADERS.search(text))
        self._uses_cuda |= bool(_USES_CUDA.search(text))

    @property
    def uses_workers(self) -> bool:
        return self.uses_pools or self._uses_loaders

    def worth_warming(self, modules: list[str], own: spawner.Spawner) -> list[str]:
        """Pick the notebook's imports that a template is to have before a worker has used them."""
        if self.uses_pools or not own.expects_ranks:
            return modules
        return [name for name in modules if name.partition(".")[0] not in _FOR_PLOTS]

    def _expects_clean_workers(self, names: list[str]) -> bool:
        if not (_core.FORKS_BY_DEFAULT and options.get("fork")) or options.get("threads"):
            return any(name.startswith(f"{sign}.") for name in names for sign in _SIGNS)
        if names and not self._has_read_file:
            self._has_read_file = True
            self.read(_saved_notebook())
        if self._asks_for_clean:
            return True
        if not (self.uses_workers or count_workers()):
            return False
        return (self._uses_cuda and os.path.exists("/dev/nvidiactl")) or fork_safety.seems_unsafe()

    def warm_if_needed(self, modules: Iterable[str]) -> None:
        """Start to keep templates warm, if a notebook with these imports will likely need them."""
        names = [f"{name}." for name in modules]
        if spawner.existing() or (names and self._expects_clean_workers(names)):
            is_first = spawner.existing() is None
            own, packages = spawner.current(), {name.partition(".")[0] for name in names}
            if is_first:
                own.replaces_forks = choice.would_fork_if_safe(None) and not self._asks_for_clean
            if "torch" in packages and {"xspawn", "accelerate"} & packages:
                own.assume_first_launch()


def _warm(own: spawner.Spawner, is_early: bool) -> None:
    try:
        own.warm(is_early)
    except (OSError, RuntimeError, ValueError) as error:
        notices.warn_once(f"warming {error}", f"workers will start cold: {error}")


@barrier.guarded("")
def _import_for_forks() -> None:
    for name in _FOR_FORKS:
        importlib.import_module(name)
    _adapters.prepare(_adapters.IN_FORKS)


@barrier.guarded("")
def _start_resource_tracker() -> None:
    """Start multiprocessing's tracker, a new interpreter that would compete with the workers."""
    system.tracker()


@barrier.guarded("")
def _prepare_for_forks() -> None:
    """Do the set-up for a first fork ahead of time, as it takes twice as long as the fork."""
    _import_for_forks()
    classes.index_virtual_bases()
    _start_resource_tracker()


class Warming:
    def __init__(self, notebook: History) -> None:
        self._notebook = notebook
        self._outlook = _Outlook()
        self._last_end, self._is_run_all = _core.steady_time(), False
        self._awaits_forks: bool = _core.FORKS_BY_DEFAULT
        self._before_first_cell: asyncio.TimerHandle | None = None

    def use_wait_for_first_cell(self, loop: asyncio.AbstractEventLoop) -> None:
        """Import what a fork needs while a new kernel is idle, unless a cell comes first."""
        if self._awaits_forks:
            self._before_first_cell = loop.call_later(_IDLE_AFTER, _import_for_forks)

    def before_cell(self, source: str, tree: ast.Module) -> None:
        """Let the template import in parallel with the cell, unless that may affect the imports."""
        if self._before_first_cell:
            self._before_first_cell.cancel()
        self._is_run_all = _core.steady_time() - self._last_end < 0.5
        self._outlook.read(source)
        names = _imported_by(tree)
        is_new = any(name.partition(".")[0] not in sys.modules for name in names)
        if not is_new or not roles.is_host() or any(word in source for word in _CHANGES):
            return
        self._outlook.warm_if_needed([*self._notebook.imports, *names])
        if own := spawner.existing():
            own.warm_unimported(self._outlook.worth_warming(names, own))
            # Ranks go on to import much more, and a clone of the template would come too late.
            if own.expects_ranks:
                own.want_remembered(name.partition(".")[0] for name in names)
                own.warm_unimported([_FOR_OPTIMIZERS])
            _warm(own, is_early=True)
        elif self._outlook.uses_pools and "multiprocessing.resource_tracker" in sys.modules:
            _start_resource_tracker()

    def after_cell(self) -> None:
        """Have the template catch up with the notebook's imports, or else prepare for forks."""
        self._outlook.warm_if_needed(self._notebook.imports)
        if own := spawner.existing():
            own.release_values()
            libraries = self._notebook.libraries()
            own.warm_imported([*self._outlook.worth_warming(libraries, own), _FOR_OPTIMIZERS])
            own.want_remembered(name.partition(".")[0] for name in libraries)
            _warm(own, is_early=self._is_run_all)
        elif self._awaits_forks and self._outlook.uses_workers and "multiprocessing" in sys.modules:
            self._awaits_forks = False
            if loop := asyncio._get_running_loop():
                loop.call_later(_IDLE_AFTER, _prepare_for_forks)
        self._last_end = _core.steady_time()
