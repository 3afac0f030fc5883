"""Patches to other libraries, a file for each. One is applied when its library is imported."""

import functools
import importlib
from typing import Any

from xspawn import _imports
from xspawn._context import here

# The library's module, and the file and function here that adapt it.
_EVERYWHERE = {
    "multiprocessing": "multiprocessing.adapt",
    "multiprocessing.util": "multiprocessing.adapt_helpers",
    "multiprocessing.pool": "pool.adapt",
    "concurrent.futures.process": "futures.adapt",
    "numpy": "numpy.adapt",
    "torch": "torch.adapt",
}
_IN_WORKERS = {
    "inspect": "inspect.adapt",
    "torch.distributed": "torch.adapt_distributed",
    "tqdm.std": "tqdm.adapt",
    "tqdm.notebook": "tqdm.adapt_notebook",
}


def _apply(adapter: str, library: Any) -> None:
    file, _, function = adapter.partition(".")
    try:
        getattr(importlib.import_module(f"{__name__}.{file}"), function)(library)
    except AttributeError as error:
        text = f"this version of {library.__name__} is not supported, and is used as it is: {error}"
        here.warn_once(f"adapter {adapter}", text)


def _register(table: dict[str, str]) -> None:
    for module, adapter in table.items():
        _imports.when_imported(module, functools.partial(_apply, adapter))


def install() -> None:
    _register(_EVERYWHERE)


def install_for_worker() -> None:
    _register(_IN_WORKERS)
