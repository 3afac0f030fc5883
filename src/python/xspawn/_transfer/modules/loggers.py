"""logging's loggers and the warning filters, as settings for the table."""

import contextlib
import copy
import functools
import logging
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from xspawn._base import imports
from xspawn._transfer.model import classes, paths
from xspawn._transfer.model.registry import ABSENT

_ATTRIBUTES = "level", "propagate", "disabled", "handlers", "filters"
# Every logger has these attributes. Any other is an *addition*, and so is a subclass.
_STANDARD = frozenset([*vars(logging.Logger("")), "manager"])
_CLASS = "__class__"

shells_loggers: set[str] = set()  # The front end's own loggers, which are never sent.
# The libraries' loggers whose handlers the notebook has changed.
customised: set[str] = set()
# The layout of each logger after the latest import, and before it.
_as_imported: dict[str, tuple[object, ...]] = {}
_before_import: dict[str, tuple[object, ...]] = {}
# The loggers that an installed library's import has set up, each with the level that it gave it.
_set_by_imports: dict[str, object] = {}
# By a logger's name, these are the addresses of its additions after the latest import, and the
# names of those that have changed outside imports.
_additions_as_imported: dict[str, dict[str, int]] = {}
_additions_from_cells: dict[str, set[str]] = {}
_last_levels: dict[str, object] = {}
_levels_from_cells: set[str] = set()  # No import has given these loggers their present levels.
_manager, _Logger, _RootLogger = logging.root.manager, logging.Logger, logging.RootLogger
_libraries: set[str] = set()
_levels_sent: set[str] = set()
_filters_sent: list[tuple[Any, ...]] = []
# The filters that `warning_filters` read last, and its answer for them.
_filters_read: list[object] = []
_filters_named: list[tuple[object, ...]] = []


def _by_name(category: type) -> object:
    """Replace a library's category by its name, so that loading a filter imports nothing."""
    if category.__module__ == "__main__":
        return category
    return category.__module__, category.__name__


def _each_of(categories: object) -> list[Any]:
    """List a filter's categories. Like `except`, a filter takes a nested tuple of classes."""
    if not isinstance(categories, tuple):
        return [categories]
    return [each for inner in categories for each in _each_of(inner)]


def warning_filters(_: object) -> list[tuple[object, ...]]:
    """Return the warning filters in the form in which they are sent.

    Each call in a loop of `submit` comes here, so the last answer is cached.
    """
    global _filters_read, _filters_named
    if warnings.filters != _filters_read:
        filters: list[Any] = list(warnings.filters)
        _filters_named = [
            (action, text, _by_name(category), *rest)
            for action, text, categories, *rest in filters
            for category in _each_of(categories)
        ]
        _filters_read = filters
    return _filters_named


def inherit_warning_filters(_: object) -> None:
    """Count a new fork's filters as sent, so that the next ones replace them."""
    _filters_sent[:] = warnings.filters


def set_warning_filters(_: object, filters: list[tuple[object, ...]]) -> None:
    """Replace the filters that were sent before, and keep those that the worker has added.

    A filter for a library's category is added once that library is imported.
    """
    known = []
    for action, text, category, *rest in filters:
        if isinstance(category, tuple):
            module, name = category
            if module not in sys.modules:
                again = functools.partial(set_warning_filters, filters=filters)
                imports.when_imported(module, again, key="warnings")
            category = getattr(sys.modules.get(module), name, None)
        if category is not None:
            known.append((action, text, category, *rest))
    own = [entry for entry in warnings.filters if entry not in known and entry not in _filters_sent]
    _filters_sent[:] = known
    warnings.resetwarnings()
    warnings.filters[:] = known + own  # type: ignore[index]


def is_librarys(logger_name: str) -> bool:
    """Tell whether a logger belongs to an installed library, whose import sets it up again."""
    package = logger_name.partition(".")[0]
    if (
        package not in _libraries
        and package not in sys.stdlib_module_names
        and imports.is_installed(package)
    ):
        _libraries.add(package)
    return package in _libraries


def _is_configured(logger: logging.Logger) -> bool:
    has_parts = logger.handlers or logger.filters
    return bool(logger.level or has_parts or logger.disabled or not logger.propagate)


def configured() -> dict[str, logging.Logger]:
    """Return the loggers that differ from a new one, by name."""
    found = list(logging.root.manager.loggerDict.items())
    return {
        name: logger
        for name, logger in [("root", logging.root), *found]
        if isinstance(logger, logging.Logger)
        and name not in shells_loggers
        and _is_configured(logger)
    }


def _marks_of(handler: object) -> list[int]:
    """List the addresses of the attributes of a handler or a filter, which show a change in it."""
    attributes = classes.own_attributes(handler)
    # A handler that writes to a file replaces its stream by itself, and one with a buffer that.
    own = ("stream", "buffer") if "baseFilename" in attributes else ("buffer",)
    return [id(value) for name, value in list(attributes.items()) if name not in own]


def _layout(logger: logging.Logger) -> tuple[object, ...]:
    """Describe all but a logger's level, without calling it or its handlers."""
    own = classes.own_attributes(logger)
    layout: list[object] = [own.get("propagate") is False, own.get("disabled") is True]
    for name in ("handlers", "filters"):
        if type(own.get(name)) is list:
            for each in own[name]:
                layout += [id(each), *_marks_of(each)]
    return tuple(layout)


def _layouts() -> dict[str, tuple[object, ...]]:
    """Return the layout of each logger that differs from a new one."""
    found = list(vars(_manager)["loggerDict"].items())
    layouts = {name: _layout(each) for name, each in found if issubclass(type(each), _Logger)}
    return {name: layout for name, layout in layouts.items() if layout != (False, False)}


def _additions() -> dict[str, dict[str, int]]:
    """Return the addresses of the additions of each logger that has any."""
    found: dict[str, dict[str, int]] = {}
    for name, logger in [("root", logging.root), *vars(_manager)["loggerDict"].items()]:
        if not issubclass(cls := type(logger), _Logger):
            continue
        own = classes.own_attributes(logger)
        if not _STANDARD.issuperset(own):
            found[name] = {key: id(own[key]) for key in own.keys() - _STANDARD}
        if cls is not _Logger and cls is not _RootLogger:
            found.setdefault(name, {})[_CLASS] = id(cls)
    return found


def _note_additions() -> None:
    """Find the additions that have been made, changed or removed since the last import."""
    now = _additions()
    for name in (now.keys() | _additions_as_imported.keys()) - shells_loggers:
        differing = now.get(name, {}).items() ^ _additions_as_imported.get(name, {}).items()
        if differing:
            _additions_from_cells.setdefault(name, set()).update(key for key, _ in differing)
            customised.add(name)


def _level_of(name: str) -> object:
    return classes.own_attributes(vars(_manager)["loggerDict"].get(name)).get("level")


def _note_levels() -> set[str]:
    """Record each logger's level, and name the loggers that had another at the last call."""
    found = [("root", logging.root), *vars(_manager)["loggerDict"].items()]
    levels = {name: classes.own_attributes(each).get("level") for name, each in found}
    changed = {name for name, level in levels.items() if level is not _last_levels.get(name, 0)}
    _last_levels.update(levels)
    return changed


def note_imported(is_library: bool = False) -> None:
    """Record the loggers' present state as the work of imports."""
    global _as_imported, _additions_as_imported
    _as_imported, _additions_as_imported = _layouts(), _additions()
    _levels_from_cells.difference_update(_note_levels())
    if not is_library:
        return
    for name, layout in _as_imported.items():
        if layout != _before_import.get(name):
            _set_by_imports[name] = _level_of(name)


def notebooks() -> list[str]:
    """Name the loggers that a worker's imports would not set up as they are."""
    return [
        name
        for name, logger in configured().items()
        if not is_librarys(name) and _set_by_imports.get(name) != logger.level
    ]


def note_changes() -> None:
    """Find the loggers whose handlers or additions have changed since the last import."""
    global _before_import
    now = _before_import = _layouts()
    names = now.keys() | _as_imported.keys()
    changed = {name for name in names if now.get(name) != _as_imported.get(name)}
    customised.update(changed - shells_loggers)
    _levels_from_cells.update(_note_levels())
    _note_additions()


def read(name: str, _: object) -> dict[str, object]:
    """Return a logger's state. Its "marks" only serve to show a change inside a handler."""
    logger = logging.getLogger(name)
    present = {**vars(logger), _CLASS: type(logger)}
    added = sorted(_additions_from_cells.get(name, ()))
    return {
        "additions": {key: present[key] for key in added if key in present},
        "removed": [key for key in added if key not in present],
        "level": logger.level,
        "is_level_from_cell": name in _levels_from_cells,
        "propagate": logger.propagate,
        "disabled": logger.disabled,
        "handlers": list(logger.handlers),
        "filters": list(logger.filters),
        "marks": [(*_marks_of(each), len(each.filters)) for each in logger.handlers],
    }


def _clear_caches() -> None:
    """Make each logger forget which levels it has enabled. In a fork this copies a megabyte."""
    logging.root.setLevel(logging.root.level)


def write(name: str, _: object, state: dict[str, Any]) -> None:
    """Set a logger's state now, and again after its library's import, which may reset it."""
    # Formats 1 to 5 may lack these two fields, and "is_level_from_cell".
    additions = {**dict.fromkeys(state.get("removed", ()), ABSENT), **state.get("additions", {})}

    def put(_: object) -> None:
        logger = logging.getLogger(name)
        has_other_level = logger.level != state["level"]
        vars(logger).update({key: copy.copy(state[key]) for key in _ATTRIBUTES})
        for key, value in additions.items():
            paths.write(logger, "slot" if key == _CLASS else "attribute", key, value)
        if has_other_level:
            _clear_caches()

    customised.add(name)
    put(None)
    _last_levels[name] = state["level"]
    _additions_from_cells.setdefault(name, set()).update(additions)
    if state.get("is_level_from_cell"):
        _levels_from_cells.add(name)
    else:
        _levels_from_cells.discard(name)
    imports.when_imported(name.partition(".")[0], put, key=("logger", name))


def _destination_of(handler: logging.Handler) -> object:
    """Return what two handlers have in common if they would write each line twice."""
    stream = getattr(handler, "stream", None)
    return type(handler).__qualname__, getattr(handler, "baseFilename", None) or id(stream)


@contextlib.contextmanager
def without_doubles(name: str) -> Iterator[None]:
    """Wrap an import that may set a logger up as the owner's import has done already.

    Of two handlers with one destination, the owner's stays. So does a level that a cell has set.
    """
    logger = logging.getLogger(name)
    level, is_from_cell, earlier = logger.level, name in _levels_from_cells, list(logger.handlers)
    yield
    unmatched = [_destination_of(each) for each in earlier if each in logger.handlers]
    for handler in [each for each in logger.handlers if each not in earlier]:
        if (destination := _destination_of(handler)) in unmatched:
            unmatched.remove(destination)
            logger.removeHandler(handler)
    if is_from_cell and logger.level != level:
        logger.setLevel(level)


def library_levels(_: object) -> dict[str, int]:
    return {name: logger.level for name, logger in configured().items() if is_librarys(name)}


def inherit_levels(_: object) -> None:
    """Count a new fork's levels as sent, so that a later reset reaches them."""
    _levels_sent.update(library_levels(None))


def set_library_levels(_: object, wanted: dict[str, int]) -> None:
    """Set the levels of libraries' loggers, each once its library is imported."""
    levels = {**dict.fromkeys(_levels_sent, logging.NOTSET), **wanted}
    _levels_sent.update(wanted)

    def put(module: types.ModuleType) -> None:
        own = [name for name in levels if name.partition(".")[0] == module.__name__]
        if differing := [name for name in own if logging.getLogger(name).level != levels[name]]:
            for name in differing:
                logging.getLogger(name).level = levels[name]
            _clear_caches()

    for package in {name.partition(".")[0] for name in levels}:
        imports.when_imported(package, put, key="levels")


def set_level_names(_: object, names: dict[int, str]) -> None:
    for level, name in names.items():
        logging.addLevelName(level, name)
