"""Settings that follow the notebook into its workers, and assignments to modules' attributes.

Both are applied when the worker imports the module concerned, and never make it import one.
"""

import builtins
import copyreg
import functools
import itertools
import logging
import operator
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from xspawn._base import imports, notices
from xspawn._transfer import generators, origin, reducers, registry
from xspawn._transfer.registry import ABSENT, Kind, Recipe, Record


class Setting(NamedTuple):
    module: str
    read: Callable[[Any], Any]  # Given the module.
    write: Callable[[Any, Any], object]
    default: Any = None  # Not sent while it has never differed from this.


def _attribute(module: str, path: str, default: object) -> Setting:
    *parents, name = path.split(".")

    def holder(root: object) -> object:
        return functools.reduce(getattr, parents, root)

    return Setting(
        module,
        lambda m: getattr(holder(m), name),
        lambda m, v: setattr(holder(m), name, v),
        default,
    )


def _accessors(module: str, getter: str, setter: str, default: object) -> Setting:
    return Setting(
        module, lambda m: getattr(m, getter)(), lambda m, v: getattr(m, setter)(v), default
    )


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


def _warning_filters(_: object) -> list[tuple[Any, ...]]:
    # A library's category goes by name, so that loading the filter does not import the library.
    return [
        (
            action,
            text,
            cls if cls.__module__ == "__main__" else (cls.__module__, cls.__name__),
            *rest,
        )
        for action, text, cls, *rest in warnings.filters
    ]


def _set_warning_filters(_: object, filters: list[tuple[Any, ...]]) -> None:
    known = []
    for action, text, category, *rest in filters:
        if isinstance(category, tuple):
            module, name = category
            if module not in sys.modules:
                again = functools.partial(_set_warning_filters, filters=filters)
                imports.when_imported(module, again, key="warnings")
            category = getattr(sys.modules.get(module), name, None)
        if category is not None:
            known.append((action, text, category, *rest))
    own = [entry for entry in warnings.filters if entry not in known and entry not in _filters_sent]
    _filters_sent[:] = known
    warnings.resetwarnings()
    warnings.filters[:] = known + own  # type: ignore[index]


_filters_sent: list[tuple[Any, ...]] = []


def _copyreg_entries(_: object) -> dict[type, Any]:
    table = copyreg.dispatch_table
    return {cls: f for cls, f in table.items() if "__main__" in (cls.__module__, f.__module__)}


_libraries: set[str] = set()


def _is_librarys(logger_name: str) -> bool:
    package = logger_name.partition(".")[0]
    if (
        package not in _libraries
        and package not in sys.stdlib_module_names
        and imports.is_installed(package)
    ):
        _libraries.add(package)
    return package in _libraries


shells_loggers: set[str] = set()


def _loggers() -> dict[str, logging.Logger]:
    found = list(logging.root.manager.loggerDict.items())
    return {
        name: logger
        for name, logger in [("root", logging.root), *found]
        if isinstance(logger, logging.Logger)
        and name not in shells_loggers
        and (
            logger.level
            or logger.handlers
            or logger.filters
            or logger.disabled
            or not logger.propagate
        )
    }


def _logger_setting(name: str) -> Setting:
    def read(_: object) -> dict[str, Any]:
        logger = logging.getLogger(name)
        state: dict[str, Any] = {
            "level": logger.level,
            "propagate": logger.propagate,
            "disabled": logger.disabled,
        }
        # A library sets up its own handlers again when it is imported.
        if not _is_librarys(name):
            state.update(handlers=list(logger.handlers), filters=list(logger.filters))
            state["marks"] = [(id(h.formatter), h.level, len(h.filters)) for h in logger.handlers]
        return state

    def write(_: object, state: dict[str, Any]) -> None:
        def put(_: object) -> None:
            logger = logging.getLogger(name)
            vars(logger).update({key: value for key, value in state.items() if key != "marks"})
            logger.setLevel(state["level"])

        put(None)
        imports.when_imported(name.partition(".")[0], put, key=("logger", name))

    return Setting("logging", read, write)


def _library_levels(_: object) -> dict[str, int]:
    return {name: logger.level for name, logger in _loggers().items() if _is_librarys(name)}


def _set_library_levels(_: object, levels: dict[str, int]) -> None:
    def put(module: Any) -> None:
        for name, level in levels.items():
            if name.partition(".")[0] == module.__name__:
                logging.getLogger(name).level = level
        logging.root.setLevel(logging.root.level)  # Clears every logger's cache.

    for package in {name.partition(".")[0] for name in levels}:
        imports.when_imported(package, put, key="levels")


def _set_level_names(_: object, names: dict[int, str]) -> None:
    for level, name in names.items():
        logging.addLevelName(level, name)


def _set_determinism(torch: Any, mode: int) -> None:
    # torch's own setter imports its compiler, which takes a second.
    torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _default_device(torch: Any) -> str | None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and str(context.device)


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_LOGGER = "logger "

TABLE: dict[str, Setting] = {
    # Each of the notebook's own loggers is a setting too: see _logger_setting.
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
        "logging", lambda m: dict(m._levelToName), _set_level_names, dict(logging._levelToName)
    ),
    "libraries' log levels": Setting("logging", _library_levels, _set_library_levels, {}),
    "warning filters": Setting("warnings", _warning_filters, _set_warning_filters),
    "copyreg": Setting("copyreg", _copyreg_entries, lambda m, v: m.dispatch_table.update(v), {}),
    "recursion limit": _accessors("sys", "getrecursionlimit", "setrecursionlimit", 1000),
    "numpy error state": Setting(
        "numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v), _NUMPY_ERRORS
    ),
    "numpy print options": Setting(
        "numpy",
        lambda m: {k: v for k, v in m.get_printoptions().items() if k != "override_repr"},
        lambda m, v: m.set_printoptions(**v),
    ),
    "numpy seed": Setting("numpy.random", generators.NUMPY.read, generators.NUMPY.write),
    "pandas options": _options("pandas", _pandas_options, _put_pandas),
    "matplotlib rcParams": _options("matplotlib", _rc_params, _put_rc),
    "torch seed": Setting("torch", generators.TORCH.read, generators.TORCH.write),
    "torch default dtype": Setting(
        "torch",
        lambda m: str(m.get_default_dtype()).removeprefix("torch."),
        lambda m, v: m.set_default_dtype(getattr(m, v)),
        "float32",
    ),
    "torch default device": Setting("torch", _default_device, lambda m, v: m.set_default_device(v)),
    "torch determinism": Setting(
        "torch", lambda m: m.get_deterministic_debug_mode(), _set_determinism, 0
    ),
    "torch matmul precision": _accessors(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"
    ),
    "torch sharing strategy": _accessors(
        "torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy", "file_descriptor"
    ),
    **{
        f"torch.backends.{path}": _attribute("torch", f"backends.{path}", default)
        for path, default in {
            "cudnn.enabled": True,
            "cudnn.benchmark": False,
            "cudnn.deterministic": False,
            "cudnn.allow_tf32": True,
            "mkldnn.enabled": True,
            "mkldnn.deterministic": False,
        }.items()
    },
}


class _Deferred(Kind):
    """Bindings that wait for their module. The holder is the dict of those still waiting."""

    lazy = True

    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[], Any]] = {}

    def recipe(self, obj: object) -> Recipe:
        return dict, ()

    def title(self, record: Record, name: str) -> str:
        return name.replace(":", ".")

    def defer(
        self, module: str, name: str, load: Callable[[], Any], put: Callable[[Any, Any], object]
    ) -> None:
        def apply(imported: object) -> None:
            self.waiting.pop(name, None)
            try:
                put(imported, load())
            except Exception as error:
                notices.warn_once(
                    f"setting {name}", f"{name} could not be set in a worker: {error}"
                )

        self.waiting[name] = load
        imports.when_imported(module, apply, key=(self, name))


def _setting(name: str) -> Setting:
    return _logger_setting(name.removeprefix(_LOGGER)) if name.startswith(_LOGGER) else TABLE[name]


class _Settings(_Deferred):
    volatile = True

    def __init__(self) -> None:
        super().__init__()
        self._sent: dict[str, None] = {}
        self._values: dict[str, Any] = {}

    def names(self, obj: object) -> Iterable[str]:
        """Also takes the values, for `read` to give out in the same capture."""
        self._sent.update((_LOGGER + name, None) for name in _loggers() if not _is_librarys(name))
        self._values = {name: load() for name, load in self.waiting.items()}
        for name in {**TABLE, **self._sent}:
            setting = _setting(name)
            if setting.module not in sys.modules:
                continue
            try:
                value = setting.read(sys.modules[setting.module])
            except (AttributeError, RuntimeError):  # Another version, or half imported.
                continue
            if name in self._sent or value != setting.default:
                self._sent[name] = None
                self._values[name] = value
        return list(self._values)

    def read(self, obj: object, name: str) -> Any:
        return self._values.get(name, ABSENT)

    def write(self, obj: object, name: str, value: Callable[[], Any]) -> None:
        setting = _setting(name)
        self.defer(setting.module, name, value, setting.write)


class _Assignments(_Deferred):
    """Bindings are named "module:path", as in "string:course" or "pandas:DataFrame.tidy"."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[str, None] = {}

    def names(self, obj: object) -> Iterable[str]:
        self.made.update(dict.fromkeys(origin.current.assignments()))
        return [name for name in self.made if self.read(obj, name) is not ABSENT]

    def read(self, obj: object, name: str) -> Any:
        if name in self.waiting:
            return self.waiting[name]()
        module, _, path = name.partition(":")
        *parents, last = path.split(".")
        holder = functools.reduce(
            lambda o, n: getattr(o, n, None), parents, sys.modules.get(module)
        )
        return getattr(holder, "__dict__", {}).get(last, ABSENT)

    def write(self, obj: object, name: str, value: Callable[[], Any]) -> None:
        module, _, path = name.partition(":")
        *parents, last = path.split(".")

        def put(imported: object, loaded: object) -> None:
            holder = functools.reduce(getattr, parents, imported)
            if not parents and last in vars(holder):
                reducers.replaced.setdefault((module, last), vars(holder)[last])
            setattr(holder, last, loaded)

        self.made[name] = None
        self.defer(module, name, value, put)


_KINDS = {"settings": _Settings(), "assignments": _Assignments()}
_RECORDS = [registry.add(kind.waiting, kind, uid, uid) for uid, kind in _KINDS.items()]


def records() -> list[Record]:
    return _RECORDS


def follows(module: str, path: str) -> bool:
    """Whether an assignment to this attribute should reach workers."""
    if module == "sys" or (module == "builtins" and path in ("input", "display")):
        return False  # Each process has its own streams, hooks, arguments and path.
    return not path.startswith("__") and (module != "builtins" or hasattr(builtins, path))
