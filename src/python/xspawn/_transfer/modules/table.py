"""The settings that the tracker cannot see, or that have to be set through their library.

Stored manifests hold the settings' names. Each setting is applied when the worker imports its
module.
"""

import _locale
import contextlib
import copyreg
import functools
import itertools
import logging
import operator
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xspawn._base import imports, loading, notices
from xspawn._transfer.model import registry
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import (
    figures,
    jax_table,
    loggers,
    native,
    sqlalchemy_table,
    torch_table,
)
from xspawn._transfer.modules.places import is_equal
from xspawn._transfer.modules.setting import Setting, accessors
from xspawn._transfer.values import generators


def _polars_formats(polars: Any) -> dict[str, object]:
    """Read the formats of numbers, by their setters. The other options are in the environment."""
    return {name: value for name, value in polars.Config.state().items() if name in _POLARS_FORMATS}


def _set_polars_formats(polars: Any, formats: dict[str, object]) -> None:
    for name, _ in formats.items() - _polars_formats(polars).items():
        getattr(polars.Config, name)(formats[name])


def _options(
    module: str, changed: Callable[[ModuleType], dict[str, object]], put: Callable[..., object]
) -> Setting:
    """Return the setting for a library's dict of options.

    `changed(module)` returns the options that differ from their defaults. `put(module, key, value)`
    sets an option, or resets it if the value is ABSENT.
    """
    sent: dict[str, object] = {}

    def write(library: ModuleType, options: dict[str, object]) -> None:
        for key, value in {**dict.fromkeys(sent, ABSENT), **options}.items():
            put(library, key, value)
        sent.clear()
        sent.update(options)

    return Setting(
        module, changed, write, {}, inherit=lambda library: sent.update(changed(library))
    )


def _pandas_options(pandas: ModuleType) -> dict[str, object]:
    config = pandas._config.config
    values = (
        (key, functools.reduce(dict.__getitem__, key.split("."), config._global_config), option)
        for key, option in config._registered_options.items()
    )
    return {key: value for key, value, option in values if value != option.defval}


def _put_pandas(pandas: ModuleType, key: str, value: object) -> None:
    with warnings.catch_warnings(action="ignore"):
        if value is ABSENT:
            pandas.reset_option(key)
        else:
            pandas.set_option(key, value)


def _rc_params(matplotlib: ModuleType) -> dict[str, object]:
    # This avoids a Python loop over hundreds of keys, since each `submit` comes here.
    now, original = (dict(dict.items(rc)) for rc in (matplotlib.rcParams, matplotlib.rcParamsOrig))
    differs = map(operator.ne, now.values(), map(original.get, now))
    changed = itertools.compress(now.items(), differs)
    return {key: value for key, value in changed if key not in ("backend", "interactive")}


def _put_rc(matplotlib: ModuleType, key: str, value: object) -> None:
    matplotlib.rcParams[key] = matplotlib.rcParamsOrig[key] if value is ABSENT else value


def _file_backend(matplotlib: ModuleType) -> str:
    """Return the back end if the notebook has chosen one that only writes files, or else ""."""
    name = dict.get(matplotlib.rcParams, "backend")
    is_chosen = type(name) is str and name != os.environ.get("MPLBACKEND")
    return str(name) if is_chosen and str(name).lower() in _FILE_BACKENDS else ""


def _use_backend(matplotlib: ModuleType, name: str) -> None:
    matplotlib.use(name or os.environ.get("MPLBACKEND") or "agg")


def _copyreg_entries(_: object) -> dict[type, object]:
    table = copyreg.dispatch_table
    return {
        cls: reducer
        for cls, reducer in table.items()
        if any(imports.is_users_module(getattr(each, "__module__", "")) for each in (cls, reducer))
    }


_POLARS_FORMATS = {
    "set_fmt_float": "mixed",
    "set_float_precision": None,
    "set_thousands_separator": "",
    "set_decimal_separator": ".",
    "set_trim_decimal_zeros": False,
}
# A worker cannot open a window or a live canvas, and so keeps its own back end in place of others.
_FILE_BACKENDS = "agg", "cairo", "pdf", "pgf", "ps", "svg", "template"
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
LOGGER = "logger "

TABLE: dict[str, Setting] = {
    # Each of the notebook's own loggers is a setting too: see `find`.
    "logging.disable": Setting(
        "logging", lambda m: m.root.manager.disable, lambda m, v: m.disable(v), 0
    ),
    "logging.captureWarnings": Setting(
        "logging",
        lambda m: m._warnings_showwarning is not None,
        lambda m, v: m.captureWarnings(v),
        False,
    ),
    "logging level names": Setting(
        "logging",
        lambda m: dict(m._levelToName),
        loggers.set_level_names,
        dict(logging._levelToName),
    ),
    "libraries' log levels": Setting(
        "logging",
        loggers.library_levels,
        loggers.set_library_levels,
        {},
        inherit=loggers.inherit_levels,
    ),
    "warning filters": Setting(
        "warnings",
        loggers.warning_filters,
        loggers.set_warning_filters,
        inherit=loggers.inherit_warning_filters,
    ),
    "copyreg": Setting("copyreg", _copyreg_entries, lambda m, v: m.dispatch_table.update(v), {}),
    "recursion limit": accessors("sys", "getrecursionlimit", "setrecursionlimit", 1000),
    "digits of an int": accessors("sys", "get_int_max_str_digits", "set_int_max_str_digits", 4300),
    "traceback limit": Setting(
        "sys", lambda m: vars(m).get("tracebacklimit"), lambda m, v: setattr(m, "tracebacklimit", v)
    ),
    "socket timeout": accessors("socket", "getdefaulttimeout", "setdefaulttimeout", None),
    "csv field size": accessors("csv", "field_size_limit", "field_size_limit", 131072),
    "csv dialects": Setting("csv", native.csv_dialects, native.set_csv_dialects, {}),
    "decimal context": Setting(
        "decimal", native.decimal_context, native.set_decimal_context, native.DECIMAL_DEFAULT
    ),
    "sqlite3 adapters": Setting(
        "sqlite3", native.sqlite_adapters, native.set_sqlite_adapters, ({}, {})
    ),
    "codecs": Setting("codecs", native.registered_codecs, native.register_codecs, []),
    "virtual subclasses": Setting(
        "abc", lambda _: list(native.virtual_subclasses), native.register_subclasses, []
    ),
    "sys.modules": Setting("sys", native.module_entries, native.put_modules, {}),
    "locale": Setting(
        "locale",
        lambda m: m.setlocale(m.LC_ALL),
        lambda m, v: m.setlocale(m.LC_ALL, v),
        _locale.setlocale(_locale.LC_ALL),
    ),
    "dead definitions": Setting(
        registry.__name__, lambda m: tuple(m.dead), lambda m, v: m.release(v), ()
    ),
    "numpy error state": Setting(
        "numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v), _NUMPY_ERRORS
    ),
    "numpy error callback": accessors("numpy", "geterrcall", "seterrcall", None),
    "numpy print options": Setting(
        "numpy",
        lambda m: {k: v for k, v in m.get_printoptions().items() if k != "override_repr"},
        lambda m, v: m.set_printoptions(**v),
    ),
    "numpy seed": Setting("numpy.random", generators.NUMPY.read, generators.NUMPY.write),
    "pandas options": _options("pandas", _pandas_options, _put_pandas),
    "matplotlib rcParams": _options("matplotlib", _rc_params, _put_rc),
    "matplotlib back end": Setting("matplotlib", _file_backend, _use_backend, ""),
    "polars formats": Setting(
        "polars", _polars_formats, _set_polars_formats, _POLARS_FORMATS, is_public=True
    ),
    "inline figures": Setting("builtins", figures.read, figures.write, figures.USUAL),
    **torch_table.TABLE,
    **jax_table.TABLE,
    **sqlalchemy_table.TABLE,
}

SEEDS = "numpy seed", "torch seed", "torch CUDA seeds"
# Each call in a loop of `submit` reads these settings, whatever the task uses.
ALWAYS = ("warning filters", "dead definitions", "recursion limit", "digits of an int")
# Such a call reads these settings only if the task uses their own package.
SLOW = (
    "copyreg",
    "libraries' log levels",
    "pandas options",
    "matplotlib rcParams",
    "polars formats",
    "csv dialects",
    "inline figures",
    *jax_table.TABLE,
    *sqlalchemy_table.TABLE,
)
# The settings of these packages follow to workers whenever they were made, and no call of their
# setters goes unseen. Using one before the extension was loaded therefore needs no warning.
PACKAGES = frozenset(setting.module.partition(".")[0] for setting in TABLE.values())
# These settings differ from their defaults without anybody having set them.
_UNASKED = (
    "libraries' log levels",
    "dead definitions",
    "recursion limit",
    "locale",
    "inline figures",
)


def find(name: str) -> Setting:
    if not name.startswith(LOGGER):
        return TABLE[name]
    logger = name.removeprefix(LOGGER)
    return Setting(
        "logging", functools.partial(loggers.read, logger), functools.partial(loggers.write, logger)
    )


@functools.cache
def package_of(name: str) -> str:
    return find(name).module.partition(".")[0]


def read(name: str) -> Any:
    """Return a setting's value, or ABSENT if its module is not imported or lacks the setting."""
    return read_safely(name, find(name))


def read_safely(name: str, setting: Setting) -> Any:
    """Do what `read` does, for a setting of any table."""
    if (module := sys.modules.get(setting.module)) is None:
        return ABSENT
    try:
        return setting.read(module)
    except Exception as error:  # Another version of the library may fail in any way.
        is_real = imports.is_installed(setting.module) and imports.has_run(module)
        if is_real and not setting.is_public and not loading.under_way():
            package = setting.module.partition(".")[0]
            notices.warn_once(
                f"setting gone {name}",
                f"the setting '{name}' will not follow to workers, since this version of "
                f"`{package}` is not as xspawn expects ({type(error).__name__}: {error}). "
                "If you have changed it, do so in a function marked with @xspawn.initializer.",
            )
        return ABSENT


def reader_of(name: str) -> Callable[[], object]:
    """Return a function that does what `read` does, for a loop that calls it often."""
    if name in ALWAYS:  # These belong to Python or to xspawn, and cannot fail.
        return functools.partial(TABLE[name].read, sys.modules[TABLE[name].module])
    return functools.partial(read, name)


def take_as_sent() -> None:
    """In a new fork, let each setting note what it has inherited, so that it can be reset later."""
    for setting in TABLE.values():
        if setting.inherit and (module := sys.modules.get(setting.module)):
            # The notebook has already reported such a failure.
            with contextlib.suppress(Exception):
                setting.inherit(module)


def differing() -> list[str]:
    """Name the settings that are known to differ from their defaults."""
    found = ((name, read(name)) for name, setting in TABLE.items() if setting.default is not None)
    return [
        name
        for name, value in found
        if value is not ABSENT and name not in _UNASKED and not is_equal(value, TABLE[name].default)
    ]
