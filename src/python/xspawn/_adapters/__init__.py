"""Patches to other libraries, a file for each. One is applied when its library is imported."""

import functools
import importlib
from typing import Any

from xspawn import _imports
from xspawn._context import here

# The library's module, and the file and function here that adapt it.
Table = list[tuple[str, str]]

VALUES: Table = [("numpy", "numpy.adapt"), ("torch", "torch.adapt")]
STARTING: Table = [
    ("multiprocessing", "multiprocessing.adapt"),
    ("multiprocessing.util", "multiprocessing.adapt_helpers"),
    ("multiprocessing.queues", "multiprocessing.adapt_queues"),
    ("multiprocessing.pool", "pool.adapt"),
    ("multiprocessing.pool", "multiprocessing.adapt_pool_size"),
    ("concurrent.futures.process", "futures.adapt"),
    ("concurrent.futures.process", "multiprocessing.adapt_executor_size"),
    ("loky.backend.spawn", "loky.adapt"),
    ("joblib.externals.loky.backend.spawn", "loky.adapt"),
    ("torch.utils.data._utils.signal_handling", "torch.adapt_loader"),
    ("accelerate.launchers", "accelerate.adapt"),
    *(
        (f"{package}.strategies.launchers.multiprocessing", "lightning.adapt_launcher")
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
GROUPS: Table = [("torch.distributed", "distributed.adapt")]
DEBUGGING: Table = [("pdb", "pdb.adapt")]
IN_WORKERS: Table = [
    *GROUPS,
    *DEBUGGING,
    ("inspect", "inspect.adapt"),
    ("matplotlib.figure", "matplotlib.adapt"),
    ("tqdm.std", "tqdm.adapt"),
    ("tqdm.notebook", "tqdm.adapt_notebook"),
]
IN_RANKS: Table = [("torch.distributed", "distributed.adapt_for_rank")]


def _apply(adapter: str, library: Any) -> None:
    file, _, function = adapter.partition(".")
    try:
        getattr(importlib.import_module(f"{__name__}.{file}"), function)(library)
    except AttributeError as error:
        text = f"this version of {library.__name__} is not supported, and is used as it is: {error}"
        here.warn_once(f"adapter {adapter}", text)


def install(*tables: Table) -> None:
    for table in tables:
        for module, adapter in table:
            _imports.when_imported(module, functools.partial(_apply, adapter))
