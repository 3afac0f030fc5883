"""The listeners on SQLAlchemy's classes, for table.py. It keeps them in weak dictionaries.

Read against SQLAlchemy 2.1.
"""

import types
from typing import Any

from xspawn._base import imports
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import paths
from xspawn._transfer.modules.setting import Setting

# This has the class that defines an event, the event's name, its target class and the listener. It
# is a plain tuple because kept modules store its pickle.
_Listening = tuple[Any, str, type, object]

_added: list[_Listening] = []


def _users_function(listener: object, depth: int = 3) -> object:
    """Return the user's own listener, which SQLAlchemy may have wrapped in closures, or None."""
    if callable(listener) and imports.is_users_module(paths.home_of(listener)):
        return listener
    if type(listener) is types.FunctionType and depth > 0:
        for cell in listener.__closure__ or ():
            if found := _users_function(paths.read(cell, "variable", None), depth - 1):
                return found
    return None


def _listeners(sqlalchemy: Any) -> list[_Listening]:
    return [
        (events, name, target, listener)
        for name, definers in list(sqlalchemy.event.base._registrars.items())
        for events in definers
        for target, listeners in list(getattr(events.dispatch, name)._clslevel.items())
        for listener in listeners
        if _users_function(listener) and kinds.is_found_by_name(target)
    ]


def _set_listeners(_: object, wanted: list[_Listening]) -> None:
    """Replace the listeners that were sent before. A local module may have added its own again."""
    while _added:
        events, name, target, listener = _added.pop()
        for subclass, listeners in getattr(events.dispatch, name)._clslevel.items():
            if issubclass(subclass, target) and listener in listeners:
                listeners.remove(listener)
    for events, name, target, listener in wanted:
        event = getattr(events.dispatch, name)
        event.update_subclass(target)
        if _users_function(listener) not in map(_users_function, event._clslevel[target]):
            event._clslevel[target].append(listener)
            _added.append((events, name, target, listener))


def _inherit_listeners(sqlalchemy: object) -> None:
    _added[:] = _listeners(sqlalchemy)


TABLE: dict[str, Setting] = {
    "SQLAlchemy listeners": Setting(
        "sqlalchemy", _listeners, _set_listeners, [], inherit=_inherit_listeners
    ),
}
