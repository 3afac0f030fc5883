"""Patches to other libraries, a file for each. A patch is applied when its library is imported."""

import functools
import importlib
import sys
from types import ModuleType

from xspawn._adapters import seams
from xspawn._base import imports, notices, patching

# Each entry names a library's module, and then the file and function here that adapt it.
Table = list[tuple[str, str]]

EVERYWHERE: Table = [
    ("torch", "torch.adapt_values"),
    ("torch", "torch.adapt_spawn"),
    ("torch", "torch.adapt_exit"),
]
STARTING: Table = [
    ("random", "random.adapt"),
    ("numpy.random", "random.adapt_numpy"),
    ("torch", "random.adapt_torch"),
    ("multiprocessing", "multiprocessing.adapt"),
    ("multiprocessing.queues", "multiprocessing.adapt_queues"),
    ("multiprocessing.managers", "managers.adapt"),
    ("multiprocessing.pool", "pool.adapt"),
    ("multiprocessing.pool", "pool_subclass.adapt"),
    ("multiprocessing.pool", "multiprocessing.adapt_pool_size"),
    ("concurrent.futures.process", "futures.adapt"),
    ("concurrent.futures.process", "multiprocessing.adapt_executor_size"),
    ("loky.backend.spawn", "loky.adapt"),
    ("joblib.externals.loky.backend.spawn", "loky.adapt"),
    ("torch.utils.data._utils.signal_handling", "torch.adapt_loader"),
    ("torch.utils.data.dataloader", "torch.adapt_epoch"),
    ("joblib.parallel", "joblib.adapt"),
    ("accelerate.launchers", "accelerate.adapt"),
    *(
        (f"{package}.{module}", f"lightning.{adapter}")
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, adapter in (
            ("strategies.launchers.multiprocessing", "adapt_results"),
            ("trainer.call", "adapt_configuring"),
            ("trainer.call", "adapt_stopping"),
            ("loops.prediction_loop", "adapt_predictions"),
        )
    ),
    *(
        (f"{package}.strategies.{module}", f"lightning.{adapter}")
        for module, adapter in (
            ("launchers.multiprocessing", "adapt_launcher"),
            ("strategy", "adapt_strategy"),
        )
        for package in (
            "lightning.pytorch",
            "lightning.fabric",
            "pytorch_lightning",
            "lightning_fabric",
        )
    ),
    *(
        (f"{package}.plugins.environments.mpi", "lightning.adapt_mpi")
        for package in ("lightning.fabric", "lightning_fabric")
    ),
]
GROUPS: Table = [("torch.distributed", "inside.distributed.adapt")]
DEBUGGING: Table = [("pdb", "inside.pdb.adapt")]
IN_FORKS: Table = [
    *GROUPS,
    *DEBUGGING,
    ("inspect", "inside.inspect.adapt"),
    ("joblib.func_inspect", "inside.caches.adapt_joblib"),
    ("datasets.utils._dill", "inside.caches.adapt_datasets"),
    ("transformers.utils.import_utils", "inside.transformers.adapt"),
    ("matplotlib.figure", "inside.matplotlib.adapt"),
    ("torch.utils.data.dataloader", "inside.waits.adapt_loader"),
    ("torch.distributed", "inside.waits.adapt_collectives"),
    ("torch.nn.parallel.distributed", "inside.waits.adapt_ddp"),
    ("lightning.pytorch.trainer.call", "inside.trainers.adapt_lightning"),
    ("pytorch_lightning.trainer.call", "inside.trainers.adapt_lightning"),
    ("transformers.trainer_callback", "inside.trainers.adapt_transformers"),
    ("torch.utils.data._utils.worker", "inside.loader_errors.adapt"),
    ("comm", "inside.comm.adapt"),
    ("rich.live", "inside.rich.adapt"),
    ("ipywidgets.widgets.widget_output", "inside.ipywidgets.adapt_output"),
    ("tqdm.std", "inside.tqdm.adapt"),
    ("tqdm.notebook", "inside.tqdm.adapt_notebook"),
]
IN_WORKERS: Table = [
    *IN_FORKS,
    ("plotly.io._renderers", "inside.plotly.adapt"),
    ("torch", "inside.devices.adapt"),
]
IN_RANKS: Table = [
    ("torch.distributed", "inside.distributed.adapt_for_rank"),
    ("torch.optim.optimizer", "inside.optimizers.adapt"),
    ("mpi4py.MPI", "inside.mpi4py.check_world"),
]
IN_NOTEBOOKS: Table = [
    ("ipykernel.kernelbase", "ipykernel.adapt_replies"),
    ("IPython.extensions.deduperreload.deduperreload", "autoreload.adapt_patching"),
    ("IPython.extensions.autoreload", "autoreload.adapt_reloading"),
]
if sys.platform == "win32":
    EVERYWHERE += [
        ("multiprocessing.synchronize", "windows.adapt_locks"),
        ("multiprocessing.connection", "windows.adapt_pipes"),
    ]
    IN_NOTEBOOKS += [
        ("threading", "windows.adapt_waits"),
        ("ipykernel.parentpoller", "windows.adapt_stop_button"),
        ("ipykernel.kernelbase", "windows.adapt_shutdown"),
    ]
else:
    STARTING += [
        ("multiprocessing", "multiprocessing.adapt_forks"),
        ("multiprocessing.util", "multiprocessing.adapt_helpers"),
        ("multiprocessing.resource_tracker", "multiprocessing.adapt_tracker"),
    ]


def find(name: str) -> seams.Adapter:
    """Import and return the adapter that a table names as "file.function"."""
    file, _, function = name.rpartition(".")
    adapter: seams.Adapter = getattr(importlib.import_module(f"{__name__}.{file}"), function)
    return adapter


# These adapters have found all their seams. Each entry is an adapter's name and the address of its
# library.
_is_supported: set[tuple[str, int]] = set()


def _lacking(name: str, library: ModuleType) -> list[str]:
    if (name, id(library)) in _is_supported:
        return []
    lacking = seams.lacking(library, find(name))
    if not lacking:
        _is_supported.add((name, id(library)))
    return lacking


def prepare(table: Table) -> None:
    """Import these adapters and check their seams once, so that no fork has to."""
    for module, name in table:
        if module in sys.modules:
            _lacking(name, sys.modules[module])


def apply(name: str, library: ModuleType) -> None:
    """Apply an adapter whole, or else leave the library as it is and warn the user."""
    adapter = find(name)
    # torch has this package even where it was built without distributed support.
    if library.__name__ == "torch.distributed" and not library.is_available():
        return
    try:
        if lacking := _lacking(name, library):
            raise AttributeError(f"it lacks {', '.join(lacking)}")
        with patching.whole_or_not_at_all():
            adapter(library)
    except (AttributeError, TypeError) as error:
        text = f"this version of {library.__name__} is not supported, and is used as it is: {error}"
        notices.warn_once(f"adapter {name}", text)


def install(*tables: Table) -> None:
    """Have each adapter of these tables applied as soon as its library is imported."""
    for table in tables:
        for module, adapter in table:
            imports.when_imported(module, functools.partial(apply, adapter), key=adapter)
