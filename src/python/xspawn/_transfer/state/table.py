"""The settings that the tracker cannot see, or that have to be set through their library.

Stored manifests hold their names. Each is applied when the worker imports its module.
"""

import _locale
import copyreg
import functools
import itertools
import logging
import operator
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any

from xspawn._base import imports
from xspawn._transfer import generators, registry
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import figures, loggers, native, torch_table
from xspawn._transfer.state.places import Site, is_equal
from xspawn._transfer.state.setting import Setting, accessors


def _options(
    module: str, changed: Callable[[Any], dict[str, Any]], put: Callable[..., object]
) -> Setting:
    """`put(module, key, value)` sets an option, or resets it if the value is ABSENT."""
    sent: dict[str, Any] = {}

    def write(library: Any, options: dict[str, Any]) -> None:
        for key, value in {**dict.fromkeys(sent, ABSENT), **options}.items():
            put(library, key, value)
        sent.clear()
        sent.update(options)

    return Setting(module, changed, write, {})


def _pandas_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    values = (
        (key, functools.reduce(dict.__getitem__, key.split("."), config._global_config), option)
        for key, option in config._registered_options.items()
    )
    return {key: value for key, value, option in values if value != option.defval}


def _put_pandas(pandas: Any, key: str, value: object) -> None:
    with warnings.catch_warnings(action="ignore"):
        pandas.reset_option(key) if value is ABSENT else pandas.set_option(key, value)


def _rc_params(matplotlib: Any) -> dict[str, Any]:
    # Without a Python loop over hundreds of keys, since each `submit` comes here.
    now, original = (dict(dict.items(rc)) for rc in (matplotlib.rcParams, matplotlib.rcParamsOrig))
    differs = map(operator.ne, now.values(), map(original.get, now))
    changed = itertools.compress(now.items(), differs)
    return {key: value for key, value in changed if key not in ("backend", "interactive")}


def _put_rc(matplotlib: Any, key: str, value: object) -> None:
    matplotlib.rcParams[key] = matplotlib.rcParamsOrig[key] if value is ABSENT else value


def _copyreg_entries(_: object) -> dict[type, Any]:
    table = copyreg.dispatch_table
    return {
        cls: reducer
        for cls, reducer in table.items()
        if any(imports.is_users_module(getattr(each, "__module__", "")) for each in (cls, reducer))
    }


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
        "logging", loggers.library_levels, loggers.set_library_levels, {}
    ),
    "warning filters": Setting("warnings", loggers.warning_filters, loggers.set_warning_filters),
    "copyreg": Setting("copyreg", _copyreg_entries, lambda m, v: m.dispatch_table.update(v), {}),
    "recursion limit": accessors("sys", "getrecursionlimit", "setrecursionlimit", 1000),
    "digits of an int": accessors("sys", "get_int_max_str_digits", "set_int_max_str_digits", 4300),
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
    "inline figures": Setting("builtins", figures.read, figures.write, figures.USUAL),
    **torch_table.TABLE,
}

# A loop of `submit` reads these again only if its code sets something up.
SLOW = (
    "copyreg",
    "libraries' log levels",
    "pandas options",
    "matplotlib rcParams",
    "csv dialects",
    "inline figures",
)
# What is set in these follows whenever it was set, and no call of theirs goes unseen.
PACKAGES = frozenset(setting.module.partition(".")[0] for setting in TABLE.values())
sites: dict[str, Site] = {}  # Where the notebook changed each.


def find(name: str) -> Setting:
    if not name.startswith(LOGGER):
        return TABLE[name]
    logger = name.removeprefix(LOGGER)
    return Setting(
        "logging", functools.partial(loggers.read, logger), functools.partial(loggers.write, logger)
    )


def package_of(name: str) -> str:
    return find(name).module.partition(".")[0]


def read(name: str) -> Any:
    """ABSENT if its module is not imported."""
    setting = find(name)
    try:
        return (
            setting.read(sys.modules[setting.module]) if setting.module in sys.modules else ABSENT
        )
    except (AttributeError, RuntimeError):  # Another version, or half imported.
        return ABSENT


def values(packages: Collection[str] | None) -> dict[str, Any]:
    """Those of these packages or of all, to tell afterwards what a statement has changed."""
    names = [name for name in TABLE if packages is None or package_of(name) in packages]
    if packages is None or "logging" in packages:
        names += [LOGGER + name for name in loggers.configured()]
    return {name: value for name in names if (value := read(name)) is not ABSENT}


def note_change(name: str, site: Site, before: Any) -> None:
    if name.startswith(LOGGER):
        now = read(name)
        plain = {"propagate": True, "disabled": False, "handlers": [], "filters": [], "marks": []}
        if {**(before or plain), "level": 0} != {**now, "level": 0}:
            loggers.customised.add(name.removeprefix(LOGGER))
    if name not in ("libraries' log levels", "dead definitions"):
        sites[name] = site


def note_all(package: str, site: Site) -> None:
    """For a statement of which only the outcome is known."""
    for name, value in values([package]).items():
        if name in TABLE and not is_equal(value, TABLE[name].default):
            sites.setdefault(name, site)
