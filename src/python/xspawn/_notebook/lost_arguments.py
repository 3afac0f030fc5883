"""The hint for a worker that changes its copy of an argument, which the notebook then reads.

At a hand-over, this file chooses the arguments to watch. The worker tells the relay if one has
changed (_workers/inside/changes.py). The hint follows the statement that reads the original.
"""

import ast
import dis
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any

from xspawn import _core
from xspawn._base import imports, notices, options, roles
from xspawn._notebook.changed_parameters import ChangingLine, changed_in_vain
from xspawn._transfer.changes import fingerprints, statements
from xspawn._transfer.model import cell_lines
from xspawn._transfer.model.origin import WatchedArgument
from xspawn._workers.inside import changes

_ATOMS = {type(None), bool, int, float, str, bytes}
_CONTAINERS = {
    *("builtins.list", "builtins.dict", "builtins.set", "builtins.bytearray", "array.array"),
    *("collections.deque", "collections.defaultdict", "collections.Counter"),
    *("collections.OrderedDict", "types.SimpleNamespace"),
    # The second is the class's name before pandas 3.
    *("pandas.DataFrame", "pandas.core.frame.DataFrame"),
}
_GLOBAL_LOADS, _GLOBAL_STORES = ("LOAD_NAME", "LOAD_GLOBAL"), ("STORE_NAME", "STORE_GLOBAL")
# Newer Pythons have opcodes with longer names that contain these.
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF")

_HAND_OVERS = {"Process", "apply", "apply_async", "submit"}


@dataclass
class _Original:
    """What is known of a global that was handed over. The value itself is not kept alive."""

    # The worker reports a change to the relay under this name.
    mark: str
    change: ChangingLine
    address: int
    fingerprint: int
    # This is true if the statement that handed it over goes on to read it.
    is_read_next: bool = False
    is_new: bool = True  # This is true if the running statement has handed the argument over.


def _is_copied_container(value: Any) -> bool:
    """Tell whether a value can be changed in place, and is never shared with a worker."""
    cls = type(value)
    if type(cls) is not type or cls in _ATOMS:  # Another metaclass could run the user's code.
        return False
    name = f"{cls.__module__}.{cls.__qualname__}"
    if name == "numpy.ndarray":
        return value.base is None  # A view may lie in shared memory.
    return name in _CONTAINERS or cls.__module__ == "__main__"


def _is_flat(value: Any) -> bool:
    """Tell whether a container is small, and plainly holds nothing that could be shared."""
    if type(value).__module__ not in ("builtins", "collections"):
        return False
    items = value.values() if issubclass(type(value), dict) else value
    if len(value) > changes.ARGUMENT_EFFORT:
        return False
    return all(type(type(item)) is type and type(item) in _ATOMS for item in list(items))


def _places_of_arguments(code: CodeType) -> set[tuple[int | None, int | None]]:
    """Return the line and column of each variable that is only handed to a further worker."""
    places: set[tuple[int | None, int | None]] = set()
    for node in (inner for each in statements.body_of(code) for inner in ast.walk(each)):
        if type(node) is ast.Call and statements.access_path_of(node.func).name in _HAND_OVERS:
            for given in (*node.args, *(keyword.value for keyword in node.keywords)):
                names = [each for each in getattr(given, "elts", [given]) if type(each) is ast.Name]
                places.update((name.lineno, name.col_offset) for name in names)
    return places


@functools.lru_cache(maxsize=256)
def _variables(code: CodeType, operations: tuple[str, ...], after: int = -1) -> frozenset[str]:
    """Return the variables on which the code has such an operation, after that offset."""
    found: set[str] = set()
    handed_on = _places_of_arguments(code) if _HAND_OVERS.intersection(code.co_names) else set()
    for step in dis.get_instructions(code):
        if step.positions and (step.positions.lineno, step.positions.col_offset) in handed_on:
            continue
        is_wanted = any(operation in step.opname for operation in operations)
        if is_wanted and step.offset > after and step.opname != "LOAD_FAST_AND_CLEAR":
            found.update(step.argval if type(step.argval) is tuple else [step.argval])
    return frozenset(found)


def _say(name: str, change: ChangingLine) -> None:
    file = change.code.co_filename
    cell, line = cell_lines.location_of(file, change.line) or (file, change.line)
    notices.warn_once(
        f"hint lost {name}",
        f"hint: a worker changed `{name}` at {cell} line {line}, but only the copy that it got as "
        "an argument. Return the result from a pool's task, or share it through a Queue or a "
        "Manager.",
    )


class LostArguments:
    """The arguments that workers may change, for the notebook whose globals are `values`."""

    def __init__(self, values: dict[str, object]) -> None:
        self._values = values
        self._serials = itertools.count()
        self._globals: dict[str, _Original] = {}
        # These are the marks of the running statement. A loop gets the same mark for each of its
        # hand-overs.
        self._marks: dict[tuple[frozenset[str], ChangingLine], str] = {}
        # This maps a mark to a local variable that its function reads after the hand-over.
        self._locals: dict[str, tuple[str, ChangingLine]] = {}

    def review(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object], is_task: bool
    ) -> list[WatchedArgument]:
        """Return the arguments of a call that its worker is to watch."""
        first = 0
        if type(function) is MethodType:
            function, first = function.__func__, 1
        if type(function) is not FunctionType or type(args) not in (tuple, list):
            return []
        given: list[tuple[int | str, object]] = list(enumerate(args))
        if type(kwargs) is dict:
            given += kwargs.items()
        containers = [(slot, value) for slot, value in given if _is_copied_container(value)]
        if not (containers and imports.is_users(function.__globals__) and roles.is_host()):
            return []
        changed = changed_in_vain(function, is_result_returned=is_task)
        if not changed or not options.get("hints"):
            return []
        code = function.__code__
        by_position: dict[int | str, str] = dict(
            enumerate(code.co_varnames[first : code.co_argcount])
        )
        watched = []
        for slot, value in containers:
            change = changed.get(by_position.get(slot, str(slot)))
            if change and (mark := self._note(value, change)):
                watched.append(WatchedArgument(slot, mark))
        return watched

    def _note(self, value: object, change: ChangingLine) -> str:
        """Remember the variables that have this value. Return its mark, or "" if there are none."""
        in_globals = [name for name, each in list(self._values.items()) if each is value]
        in_locals: list[str] = []
        read_next: set[str] = set()
        for frame in statements.users_frames():
            read_next |= _variables(frame.f_code, _GLOBAL_LOADS, frame.f_lasti)
            wanted = _variables(frame.f_code, _LOCAL_LOADS, frame.f_lasti)
            variables = _core.variables_of(frame, list(wanted))
            in_locals += [name for name in wanted if variables.get(name) is value]
        if not (in_globals or in_locals):
            return ""
        key = frozenset(in_globals or in_locals), change
        mark = self._marks.setdefault(key, f"argument {next(self._serials)}")
        for name in in_globals:
            self._note_global(name, mark, change, is_read_next=name in read_next)
        # A local is gone when the hint is due, so no later look could show that it was shared.
        if in_locals and mark not in self._locals and _is_flat(value):
            self._locals[mark] = min(in_locals), change
        return mark if mark in self._locals or self._globals.keys() & in_globals else ""

    def _note_global(self, name: str, mark: str, change: ChangingLine, is_read_next: bool) -> None:
        value, known = self._values.get(name), self._globals.get(name)
        if known is None or (known.mark, known.address) != (mark, id(value)):
            fingerprint = fingerprints.of_content(value, changes.ARGUMENT_EFFORT)
            if fingerprint is None:
                self._globals.pop(name, None)
                return
            known = self._globals[name] = _Original(mark, change, id(value), fingerprint)
        known.is_read_next |= is_read_next

    def after_statement(self, code: CodeType) -> None:
        """Give the hint for each changed argument whose original this statement has read."""
        if not (self._marks or self._globals):
            return
        read, self._locals, self._marks = self._locals, {}, {}
        for name, known in list(self._globals.items()):
            value = self._values.get(name)
            # A new list often has the address and the content of the one that it replaces.
            is_named = not known.is_new and name in code.co_names
            is_bound_again = is_named and name in _variables(code, _GLOBAL_STORES)
            if is_bound_again or id(value) != known.address:
                del self._globals[name]
                continue
            if known.is_new:
                is_read, known.is_new = known.is_read_next, False
            else:
                is_read = is_named and name in _variables(code, _GLOBAL_LOADS)
            if not is_read:
                continue
            if fingerprints.of_content(value, changes.ARGUMENT_EFFORT) == known.fingerprint:
                read[known.mark] = name, known.change
            else:
                del self._globals[name]
        for mark, (name, change) in read.items():
            if roles.current.relay.was_changed(mark):
                self._globals.pop(name, None)
                _say(name, change)
