"""Adapters for libraries that key a cache by a function's file: a worker shows them the cell's.

Read against joblib 1.6 and datasets 5.0.
"""

import linecache
import types
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._transfer.definitions import kinds

_constants: dict[tuple[str, str, str], object] = {}


def _as_in_notebook(code: types.CodeType) -> types.CodeType:
    """Return a code object that hashes as the notebook's own does, with its cell's file name."""
    file = kinds.cell_files.get((code.co_filename, code.co_firstlineno))
    if not file:
        return code

    def shared(value: object) -> Any:
        """Make equal constants one object, as the compiler does, since a pickle shows that."""
        if type(value) is tuple:
            value = tuple(map(shared, value))
        key = file, code.co_qualname.partition(".")[0], repr(value)
        return _constants.setdefault(key, value) if type(value) in (tuple, bytes) else value

    fields = "co_names", "co_consts", "co_linetable", "co_exceptiontable"
    return code.replace(co_filename=file, **{name: shared(getattr(code, name)) for name in fields})


@needs("get_func_name")
def adapt_joblib(func_inspect: ModuleType) -> None:
    @wraps(func_inspect, "get_func_name")
    def _(
        original: Callable[..., object], function: object, *args: object, **kwargs: object
    ) -> object:
        if type(function) is types.FunctionType and function.__module__ == "__main__":
            code = _as_in_notebook(function.__code__)
            # inspect gives the name of a file that does not exist only if its lines are known.
            linecache.cache.setdefault(code.co_filename, (0, None, [], code.co_filename))
            twin = types.FunctionType(code, function.__globals__, closure=function.__closure__)
            twin.__name__, twin.__qualname__ = function.__name__, function.__qualname__
            function = twin
        return original(function, *args, **kwargs)


@needs("Pickler.dispatch")
def adapt_datasets(hashing: ModuleType) -> None:
    save = hashing.Pickler.dispatch[types.CodeType]
    hashing.Pickler.dispatch[types.CodeType] = lambda to, code: save(to, _as_in_notebook(code))
