"""The classes whose instances must stay one object when several values share one."""

import enum

from xspawn._transfer.model.registry import Record

# Equal instances of these classes are interchangeable, or a worker finds the same one by itself.
_WITHOUT_IDENTITY = frozenset(
    [
        "builtins.type",
        "builtins.function",
        "builtins.builtin_function_or_method",
        "builtins.module",
        "builtins.method",
        "builtins.NoneType",
        "builtins.int",
        "builtins.float",
        "builtins.complex",
        "builtins.str",
        "builtins.bytes",
        "builtins.tuple",
        "builtins.frozenset",
        "builtins.range",
        "builtins.slice",
        "builtins.ellipsis",
        "builtins.code",
        "builtins.method_descriptor",
        "builtins.wrapper_descriptor",
        "pickle.PickleBuffer",
        "functools._lru_cache_wrapper",
        "enum.Enum",
        "re.Pattern",
        "decimal.Decimal",
        "fractions.Fraction",
        "pathlib.PurePath",
        "datetime.date",
        "datetime.time",
        "datetime.timedelta",
        "datetime.tzinfo",
        "logging.Logger",
        "_io._IOBase",
        "types.GenericAlias",
        "types.UnionType",
        "numpy.dtype",
        "numpy.generic",
        "numpy.ufunc",
        "torch.dtype",
        "torch.device",
        "torch.layout",
        "pandas.api.extensions.ExtensionDtype",
        "pandas.core.dtypes.base.ExtensionDtype",
    ]
)


def has_identity(cls: type) -> bool:
    """Tell whether two values that share an instance of this class must go on sharing it."""
    if cls is object or cls is Record or cls.__module__ in ("typing", "dataclasses"):
        return False
    # The notebook's subclass of an immutable class can still have attributes that change.
    has_own_attributes = cls.__module__ == "__main__" and cls.__dictoffset__
    if has_own_attributes and not issubclass(cls, (type, enum.Enum)):
        return True
    return all(f"{b.__module__}.{b.__qualname__}" not in _WITHOUT_IDENTITY for b in cls.__mro__)
