"""The attributes of an instance that its class's own pickling leaves out.

A fork has them, so a clean worker gets them too. An attribute is *foreign* if the class that does
the pickling never names it, as with one that a subclass or a cell has added, or if it hides a
method. It is always set. The class may have its reasons for any other, such as a native handle that
it makes anew. Of those, only small plain data is set, and only where the rebuilt object lacks them.
"""

import copyreg
import dis
import inspect
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.model import classes
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.model.unsendable import Unsendable
from xspawn._transfer.values import rebuilding, reducers
from xspawn._transfer.values.reducers import Reduced

_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__"
_METHODS = types.FunctionType, classmethod, staticmethod
_SCALARS = bool, int, float, str, bytes
_MOST_ITEMS = 1000
# By package, the caches that its native code keeps in its objects, and fills again when asked.
_NATIVE_CACHES = {"pandas": ["_cache"]}


class LeftOut(NamedTuple):
    """The attributes of one object that its reduction does not carry."""

    foreign: dict[str, object]
    scalars: dict[str, object]
    # The names of the remaining ones. If the rebuilt object lacks one, it gets no scalar either.
    others: tuple[str, ...]
    # The user's own hook has dropped the attributes, perhaps because of one, so they go together.
    is_all_or_none: bool


class _Pickling(NamedTuple):
    """The facts about a class that has pickling hooks."""

    # The classes that define the pickling hooks may make these attributes anew.
    own_names: frozenset[str]
    # The attributes named by a library's subclasses that take no part in the pickling.
    names_of_subclasses: frozenset[str]
    caches: frozenset[str]
    # Subclasses of the classes that define the hooks have added these slots.
    slots: tuple[str, ...]
    has_users_hook: bool


def _names_in_code(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in_code(constant)
        else:
            yield from _names_in(constant)


def _names_in(member: Any) -> Iterator[str]:
    """List the names that a member of a class, such as a method or a tuple of names, may use."""
    cls = type(member)
    if cls is str:
        yield member
    elif cls in (tuple, list, set, frozenset):
        yield from (each for each in member if type(each) is str)
    elif cls is types.FunctionType:
        yield from _names_in_code(member.__code__)
        yield from _names_in(vars(member).get("__wrapped__"))
    elif cls in (classmethod, staticmethod):
        yield from _names_in(member.__func__)
    elif issubclass(cls, property):
        for accessor in (member.fget, member.fset):
            yield from _names_in(accessor)


# By the address of a library's class, which may have a metaclass that makes it unhashable.
_library_names: dict[int, tuple[weakref.ref[type], frozenset[str]]] = {}


def _names_known_to(author: type) -> frozenset[str]:
    """Return the attributes that a class with hooks may make anew.

    For the user's own class, those are the names in its `__setstate__`. For a library's, they are
    the names anywhere in the class.
    """
    if imports.is_users_module(author.__module__):
        setters = (vars(base).get("__setstate__") for base in author.__mro__)
        return frozenset(name for setter in setters for name in _names_in(setter))
    known = _library_names.get(id(author))
    if known is None or known[0]() is not author:
        members = [item for base in author.__mro__[:-1] for item in vars(base).items()]
        names = frozenset(each for name, member in members for each in (name, *_names_in(member)))
        known = _library_names[id(author)] = weakref.ref(author), names
    return known[1]


def _may_assign(code: types.CodeType, name: str) -> bool:
    """Tell whether code assigns to an attribute of this name, or has the name as a string."""
    for constant in code.co_consts:
        if type(constant) is types.CodeType and _may_assign(constant, name):
            return True
        if name in _names_in(constant):
            return True
    steps = dis.get_instructions(code) if name in code.co_names else ()
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)


def _overrides_method(cls: type, name: str) -> bool:
    """Tell whether an instance's attribute hides a method which its class never replaces itself."""
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if type(found) is not types.FunctionType:
        return False
    members = (member for base in cls.__mro__[:-1] for member in vars(base).values())
    functions = (inspect.unwrap(each) for each in members if type(each) is types.FunctionType)
    codes = (each.__code__ for each in functions if type(each) is types.FunctionType)
    return not any(_may_assign(code, name) for code in codes)


def _authors_of(cls: type) -> list[type]:
    """List the bases that have a pickling hook, or a method that a hook names, in MRO order."""
    bases = cls.__mro__[:-1]
    hooks = [vars(base)[name] for base in bases for name in _HOOKS if name in vars(base)]
    if not hooks:
        return [cls] if cls in copyreg.dispatch_table else []
    hooks += [vars(base).get("__setstate__") for base in bases]
    named = {name for hook in hooks for name in _names_in(hook) if not name.startswith("__")}
    authors = [
        base
        for base in bases
        if any(name in vars(base) for name in _HOOKS)
        or any(type(vars(base).get(name)) in _METHODS for name in named)
    ]
    return [cls, *authors] if cls in copyreg.dispatch_table else authors


def _study(cls: type) -> _Pickling | None:
    """Describe a class's pickling, or return None if it cannot leave an attribute out."""
    if not (authors := _authors_of(cls)):
        return None
    bases = cls.__mro__[:-1]
    packages = {str(author.__module__).partition(".")[0] for author in authors}
    libraries = [base for base in bases if not imports.is_users_module(base.__module__)]
    slots = [
        name
        for base in bases[: bases.index(authors[0])]
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and classes.is_python_class(base)
    ]
    if not slots and not cls.__dictoffset__:
        return None
    return _Pickling(
        frozenset[str]().union(*map(_names_known_to, authors)),
        frozenset[str]().union(*map(_names_known_to, libraries[:1])),
        frozenset(name for each in packages for name in _NATIVE_CACHES.get(each, ())),
        tuple(slots),
        any(imports.is_users_module(author.__module__) for author in authors),
    )


def _attributes_of(obj: object, slots: tuple[str, ...]) -> dict[str, object]:
    found = dict(classes.own_attributes(obj))
    for name in slots:
        try:
            found[name] = object.__getattribute__(obj, name)
        except AttributeError:
            continue
    return found


class Finder:
    """A finder of left-out attributes for one walk or one pickle, during which no class changes."""

    def __init__(self, is_argument: bool = False) -> None:
        # In an argument, the user's own hooks keep the meaning that they have under spawn.
        self._is_argument = is_argument
        self._studied: dict[int, _Pickling | None] = {}
        self._fuller: dict[int, reducers.Reducer | None] = {}

    def reduce_fully(self, obj: object) -> Reduced | None:
        """Reduce an object whose own pickling is known to lose native state, or return None."""
        cls = type(obj)
        if id(cls) not in self._fuller:
            self._fuller[id(cls)] = reducers.fuller_reducer_for(cls)
        reducer = self._fuller[id(cls)]
        return reducer(obj) if reducer else None

    def find(self, obj: object, reduced: Reduced) -> LeftOut | None:
        """Return what `reduced` does not carry of an object, or None if it carries all."""
        cls = type(obj)
        if id(cls) not in self._studied:
            self._studied[id(cls)] = _study(cls)
        pickling = self._studied[id(cls)]
        if pickling is None or (self._is_argument and pickling.has_users_hook):
            return None
        return _left_out_of(obj, reduced, pickling)


def _is_data(value: object) -> bool:
    return _core.is_plain(list(value.items()) if type(value) is dict else value)


def _is_small_data(value: Any) -> bool:
    return type(value) in (tuple, list, dict) and len(value) <= _MOST_ITEMS and _is_data(value)


def _left_out_of(obj: object, reduced: Reduced, pickling: _Pickling) -> LeftOut | None:
    state = reduced[2] if len(reduced) > 2 else None
    carried = state if type(state) is dict else {}
    foreign: dict[str, object] = {}
    scalars: dict[str, object] = {}
    others: list[str] = []
    for name, value in _attributes_of(obj, pickling.slots).items():
        if type(name) is not str or name in pickling.caches or carried.get(name, ABSENT) is value:
            continue
        # A library's constructor, if it runs again, may make a native handle anew.
        is_remade = reduced[0] is type(obj) and name in pickling.names_of_subclasses
        if name not in pickling.own_names and (not is_remade or _is_data(value)):
            foreign[name] = value
        elif type(value) in _SCALARS or _is_small_data(value):
            scalars[name] = value
        elif _overrides_method(type(obj), name):
            foreign[name] = value
        elif value is not None:
            others.append(name)
    if not foreign and not scalars:
        return None
    return LeftOut(foreign, scalars, tuple(others), pickling.has_users_hook)


def complete(reduced: Reduced, found: LeftOut, foreign: list[tuple[object, ...]]) -> Reduced:
    """Add the left-out attributes to a reduction.

    Each entry of `foreign` starts with a name and a value. An entry whose name is None is ignored
    by the receiver, as are any further items. The packer uses them for its markers.
    """
    make, args, state, items, pairs, setter = rebuilding.all_parts(*reduced)
    whole = state, setter, foreign, found.scalars, found.others, found.is_all_or_none
    return make, args, whole, items, pairs, _set_whole_state


def _put(obj: object, name: str, value: object) -> None:
    """Set an attribute without the class's hooks, which have run for it in the notebook."""
    if type(getattr(type(obj), name, None)) is types.MemberDescriptorType:
        object.__setattr__(obj, name, value)
    else:
        classes.own_attributes(obj)[name] = value


@stored
def _set_whole_state(obj: object, whole: tuple[Any, ...]) -> None:
    """Give an object its own state, and then the attributes that `complete` has added."""
    state, setter, entries, scalars, others, is_all_or_none = whole
    rebuilding.set_own_state(obj, state, setter)
    rebuilt = classes.own_attributes(obj)
    if all(rebuilt.get(name) is not None for name in others):
        for name in scalars.keys() - rebuilt.keys():
            _put(obj, name, scalars[name])
    foreign = {name: value for name, value, *_ in entries if name is not None}
    if is_all_or_none and Unsendable in map(type, foreign.values()):
        return
    for name, value in foreign.items():
        if type(value) is not Unsendable or name not in rebuilt:
            _put(obj, name, value)
