"""Where src/python/state_tracker.hpp looks, and where it does not."""

import _thread
import enum
import functools
import gc
import re
import types
from typing import Any

from xspawn._transfer.registry import ABSENT

__all__ = ["ABSENT"]  # For the tracker.

# Each process has its own of these.
BOUND_TO_PROCESS = ("torch.cuda", "torch.distributed", "accelerate.state")
_MACHINERY = (
    "__main__ __mp_main__ xspawn sys os posix importlib _frozen_importlib zipimport site linecache "
    "_frozen_importlib_external asyncio selectors signal threading multiprocessing concurrent loky "
    "joblib.externals subprocess atexit weakref _weakrefset tempfile bdb pdb "
    # The shell's.
    "IPython ipykernel ipywidgets comm zmq jupyter_client jupyter_core jedi parso prompt_toolkit "
    "stack_data executing asttokens debugpy pydevd _pydevd_bundle _pydev_bundle matplotlib_inline "
    "matplotlib.pyplot matplotlib._pylab_helpers matplotlib.backends "
    # These keep only caches, or settings that are in the table.
    "six sysconfig typing typing_extensions abc enum re warnings _warnings _py_warnings _csv "
    "random numpy.random torch.random"
)
_LEFT_ALONE = (*(f"{name}." for name in (*_MACHINERY.split(), *BOUND_TO_PROCESS)), "_cython_")
USED_BY_ALL = ("builtins", "collections", "dataclasses", "functools", "inspect", "logging")
# Objects that the table sends, or that stay, by their module.
IGNORED = {
    "copyreg": "dispatch_table",
    "logging": "_handlers _handlerList _levelToName _nameToLevel",
    "matplotlib": "rcParams",
    "numpy._core._ufunc_config": "_extobj_contextvar",
    "numpy._core.printoptions": "format_options",
    "numpy.random.mtrand": "_rand",
    "pandas._config.config": "_global_config",
    "random": "_inst",
    "_sqlite3": "adapters converters",
    "torch": "_GLOBAL_DEVICE_CONTEXT",
}
_IGNORED_NAMES = {
    "builtins": ("_", "display", "exit", "get_ipython", "input", "open", "quit"),
    "logging": ("_warnings_showwarning",),
    "torch.multiprocessing": ("_sharing_strategy",),
    "torch.utils._device": ("CURRENT_DEVICE",),
}
_BOOKKEEPING = re.compile(
    r"__(warningregistry|slotnames|annot\w+|abstractmethods|doc|builtins|spec|loader|cached|path|"
    r"all|signature|IPYTHON|pydantic\w+)__|_abc_impl"
)
_CACHE = re.compile(r"(?i)(cach|memo(?!ry))(?!.*(conf|option|setting|param|backend))")

_SKIP, _ENTER, _OPAQUE, _INDIRECT = range(4)
_GENERATORS = {
    "random.Random",
    "numpy.random.mtrand.RandomState",
    "numpy.random._generator.Generator",
}
_DATA = {
    "array.array",
    "builtins.bytearray",
    "numpy.ndarray",
    "pandas.core.generic.NDFrame",
    "torch.Tensor",
    "torch._C.Generator",
}
_NEVER_ENTERED = {
    "_io._IOBase",
    "ctypes.CDLL",
    "logging.Filterer",
    "logging.Manager",
    "threading.Thread",
}


def is_left_alone(module: str) -> bool:
    return f"{module}.".startswith(_LEFT_ALONE)


@functools.lru_cache(maxsize=1 << 12)
def is_cache(name: object) -> bool:
    return type(name) is str and _CACHE.search(name) is not None


def is_bookkeeping(module: str, name: object) -> bool:
    """Whether Python, the shell or the table looks after this attribute."""
    return name in _IGNORED_NAMES.get(module, ()) or bool(_BOOKKEEPING.fullmatch(str(name)))


def treatment(cls: type, is_local: bool) -> int:
    """Of an instance. An opaque one is compared by its pickle."""
    names = {f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__}
    if names & _GENERATORS:
        return _SKIP if "random.SystemRandom" in names else _OPAQUE
    if names & _DATA:
        return _OPAQUE if is_local else _SKIP
    if issubclass(cls, (_thread._local, types.MappingProxyType)):
        return _INDIRECT
    is_skipped = names & _NEVER_ENTERED or issubclass(cls, (enum.Enum, types.MethodType))
    return _SKIP if is_skipped or is_left_alone(str(cls.__module__)) else _ENTER


def inner_dict(obj: Any) -> Any:
    """Of a proxy, or this thread's of a thread-local."""
    found = gc.get_referents(obj)[0] if type(obj) is types.MappingProxyType else vars(obj)
    return found if isinstance(found, dict) else None
