"""State that the standard library keeps in C or with its machinery, as settings for the table."""

import _abc
import abc
import codecs
import inspect
import sys
import types
from typing import Any

from xspawn._base import imports, loading, patching
from xspawn._transfer.definitions.kinds import modules_put

_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_DIALECT = (
    "delimiter",
    "doublequote",
    "escapechar",
    "lineterminator",
    "quotechar",
    "quoting",
    "skipinitialspace",
    "strict",
)
# The codecs module cannot list its registrations, so the arguments of each call are kept here.
_codecs: dict[str, list[tuple[object, ...]]] = {"register": [], "register_error": []}
virtual_subclasses: list[tuple[type, type]] = []


def decimal_context(decimal: types.ModuleType) -> dict[str, object]:
    context = decimal.getcontext()
    traps = sorted(signal.__name__ for signal, is_on in context.traps.items() if is_on)
    return {"traps": traps, **{name: getattr(context, name) for name in _DECIMAL}}


DECIMAL_DEFAULT = {
    "traps": ["DivisionByZero", "InvalidOperation", "Overflow"],
    **dict(zip(_DECIMAL, (28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0), strict=True)),
}


def set_decimal_context(decimal: types.ModuleType, fields: dict[str, Any]) -> None:
    traps = [getattr(decimal, name) for name in fields["traps"]]
    decimal.setcontext(decimal.Context(**{**fields, "traps": traps}))


def csv_dialects(csv: types.ModuleType) -> dict[str, dict[str, object]]:
    own = [name for name in csv.list_dialects() if name not in ("excel", "excel-tab", "unix")]
    return {name: {f: getattr(csv.get_dialect(name), f) for f in _DIALECT} for name in own}


def set_csv_dialects(csv: types.ModuleType, dialects: dict[str, dict[str, object]]) -> None:
    for name, fields in dialects.items():
        csv.register_dialect(name, **fields)


def _without_built_in(table: dict[object, object]) -> dict[object, object]:
    return {
        key: function
        for key, function in table.items()
        if not str(getattr(function, "__module__", "")).startswith(("sqlite3.", "IPython."))
    }


def sqlite_adapters(sqlite: types.ModuleType) -> tuple[dict[object, object], dict[object, object]]:
    """Return the adapters and the converters that the user has registered."""
    return _without_built_in(sqlite.adapters), _without_built_in(sqlite.converters)


def set_sqlite_adapters(sqlite: types.ModuleType, tables: tuple[dict[Any, object], ...]) -> None:
    adapters, converters = tables
    for (cls, _), adapter in adapters.items():
        sqlite.register_adapter(cls, adapter)
    sqlite.converters.update(converters)


def record_registrations() -> None:
    """Patch `codecs` and `ABCMeta.register`, to record the registrations that the user makes."""

    def record(original: Any, *args: object) -> None:
        original(*args)
        # A worker's import of an installed library repeats that library's registrations.
        if all(each.is_local for each in loading.under_way()):
            _codecs[original.__name__].append(args)

    for name in _codecs:
        patching.wraps(codecs, name)(record)

    @patching.wraps(abc.ABCMeta, "register")
    def _(original: Any, cls: type, subclass: type) -> object:
        result = original(cls, subclass)
        # The notebook's own classes carry their registrations as bindings.
        is_foreign = "__main__" not in (cls.__module__, subclass.__module__)
        if is_foreign and imports.is_users(sys._getframe(2).f_globals):
            virtual_subclasses.append((cls, subclass))
        return result


def registered_codecs(_: object) -> list[tuple[str, tuple[object, ...]]]:
    return [(name, args) for name, calls in _codecs.items() for args in calls]


def register_codecs(_: object, calls: list[tuple[str, tuple[object, ...]]]) -> None:
    for name, args in calls:
        if args not in _codecs[name]:
            _codecs[name].append(args)
            inspect.unwrap(getattr(codecs, name))(*args)


def register_subclasses(_: object, pairs: list[tuple[type, type]]) -> None:
    virtual_subclasses[:] = pairs
    for pair in pairs:
        _abc._abc_register(*pair)


def module_entries(_: object) -> dict[str, object]:
    """Return the entries that cells have put in sys.modules by hand."""
    return {name: sys.modules[name] for name in modules_put if name in sys.modules}


def put_modules(_: object, entries: dict[str, Any]) -> None:
    modules_put.update(dict.fromkeys(entries))
    sys.modules.update(entries)
