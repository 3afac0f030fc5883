"""The values that a function reaches, found from the live objects, each with its digest."""

import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._notebook.history import History
from xspawn._notebook.scripts.header import Import
from xspawn._notebook.scripts.steps import Steps
from xspawn._transfer import digests
from xspawn._transfer.digests import Digest, Digester, Target

# With these, a library looks up the caller's globals by the words of a string.
_EVALUATING = frozenset(
    ["eval", "evaluate", "sql", "timeit", "ols", "glm", "logit", "from_formula", "dmatrices"]
)
_OF_THE_SHELL = re.compile(r"_+|_i+|_i?\d+|_[iod]h|_exit_code|In|Out|__\w+__")


def global_(name: str) -> Target:
    """Return the target for a global of the notebook."""
    return Target("", (name,))


def _strings_in(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if type(constant) is str:
            yield constant
        elif type(constant) is types.CodeType:
            yield from _strings_in(constant)


def is_local(module: str) -> bool:
    """Tell whether the module with this name is one of the user's own."""
    return imports.is_local(sys.modules.get(module)) and module.partition(".")[0] != "xspawn"


class NeededValues:
    """The values that an export needs. They are added as the plan asks for globals."""

    def __init__(self, notebook: History, scope: dict[str, Any], steps: Steps) -> None:
        self.scope = scope
        self.digests: dict[Target, Digest] = {}
        # For each definition, the names of its data attributes.
        self.slots: dict[Target, frozenset[str]] = {}
        # An import statement alone gives each of these globals its value.
        self.imports: dict[str, Import] = {}
        self.globals_of: dict[Target, set[str]] = {}  # The globals that each value refers to.
        self.modules: set[str] = set()
        self.words: set[str] = set()  # The attributes, globals and strings that the code mentions.
        self.notebook_words = frozenset(
            word for cell in steps.cells for word in re.findall(r"\w+", cell.source)
        )
        self._notebook, self._steps = notebook, steps
        self._met: set[Target] = set()
        self._pending: list[Target] = []
        self._mentioned: set[str] = set()  # The value that is being opened names these globals.
        # This maps each definition's address to the global that holds it.
        self.named: dict[int, str] = {}
        for name, value in scope.items():
            if _OF_THE_SHELL.fullmatch(name) or digests.home_of(value) != "__main__":
                continue
            if id(value) not in self.named or name == getattr(value, "__name__", ""):
                self.named[id(value)] = name
        self._digester = Digester(self.named, self.notebook_words)

    def has(self, name: str) -> bool:
        return global_(name) in self._met

    def is_there(self, name: str) -> bool:
        """Tell whether this is a global of the user's, and not one that the shell has put there."""
        is_shells = self._notebook.is_shells_own(self._notebook.namespace, name)
        return name in self.scope and not is_shells and not digests.is_dunder(name)

    def add(self, name: str) -> None:
        """Add a global, and all that it reaches."""
        self._mentioned = set()
        self._want_global(name)
        self._search()

    def add_module(self, name: str) -> None:
        self._mentioned = set()
        self._want_module(name)
        self._search()

    def _search(self) -> None:
        while self._pending:
            if (target := self._pending.pop()) not in self._met:
                self._met.add(target)
                self._open(target)

    def _want_global(self, name: str) -> None:
        if self.is_there(name):
            self._mentioned.add(name)
            self._pending.append(global_(name))

    def _want_module(self, name: str) -> None:
        """Note a module. Each value in a local module is wanted too."""
        if name in self.modules or name == "__main__":
            return
        self.modules.add(name)
        if is_local(name):
            for key, value in vars(sys.modules[name]).items():
                if issubclass(type(value), types.ModuleType):
                    self._want_module(value.__name__)
                elif not digests.is_dunder(key) and key.isidentifier():
                    self._pending.append(Target(name, (key,)))

    def _open(self, target: Target) -> None:
        """Take a value's digest, and want all that the value leads to."""
        value = target.read(self.scope)
        self._mentioned = self.globals_of[target] = set()
        if target.is_global and (source := self.import_for(target.path[0])):
            self.imports[target.path[0]] = source
            self._want_module(source.module)
            if issubclass(type(value), types.ModuleType):
                self._want_module(value.__name__)
            return
        home = target.module or "__main__"
        is_definition = len(target.path) == 1 and digests.home_of(value) == home
        if is_definition:
            is_alias = self.named.get(id(value), str(target)) != str(target)
            self.slots[target] = frozenset(() if is_alias else self._digester.slots_of(value))
            for name in sorted(self.slots[target]):
                self._pending.append(Target(target.module, (*target.path, name)))
        digest = self._digester.of(value, str(target), self.slots.get(target))
        self.digests[target] = digest
        for name in sorted(digest.definitions):
            self._want_global(name)
        for name in sorted(digest.modules):
            self._want_module(name)
        for function in digest.functions:
            self._open_code(function)
        binder = self._steps.binder(str(target), self._steps.now)
        if binder and binder.is_definition:
            self._open_text_of(binder.own.strings, binder.deferred if digest.opaque else set())

    def _open_text_of(self, strings: set[str], deferred: set[str]) -> None:
        """Add the definitions that annotations name in quotes, and what a compiled wrapper uses."""
        for word in sorted({word for text in strings for word in re.findall(r"\w+", text)}):
            if issubclass(type(self.scope.get(word)), type):
                self._want_global(word)
        for name in sorted(deferred):
            self._want_global(name)

    def _open_code(self, function: types.FunctionType) -> None:
        """Want the modules and globals that a function names, also inside its strings."""
        found = _core.Mentions(function.__code__)
        self.words.update(found.attributes, found.globals, found.words)
        for module in sorted(found.imports):
            self._want_module(module)
        if function.__globals__.get("__name__") != "__main__":
            return
        names = set(found.globals)
        strings = list(_strings_in(function.__code__))
        names.update(word for text in strings for word in re.findall(r"(?<!\w)@(\w+)", text))
        if _EVALUATING & (found.attributes | found.globals):
            # The words of a docstring or a message are no names.
            expressions = [text for text in strings if not re.search(r"\w \w|: *$", text)]
            is_query = "sql" in found.attributes
            for text in strings if is_query else expressions:
                names.update(re.findall(r"\w+", text))
        if found.any_global:
            names.update(name for name in self.scope if self._steps.binder(name, self._steps.now))
        for name in sorted(names):
            self._want_global(name)

    def import_for(self, name: str) -> Import | None:
        """Return the import that gives a global's very value, if any does.

        A local module's data never counts as imported, since the notebook may have changed it.
        """
        value = self.scope[name]
        is_module = issubclass(type(value), types.ModuleType)
        is_code = is_module or issubclass(type(value), type) or callable(value)
        if written := self._steps.import_of(name, self._steps.now):
            module = sys.modules.get(written.module)
            given = getattr(module, written.member, None) if written.member else module
            # xspawn replaces some functions of multiprocessing once they are first used.
            is_replaced = callable(value) and type(given) is type(value)
            is_replaced &= not imports.is_users_module(digests.home_of(value))
            if given is value or (is_replaced and not is_local(written.module)):
                return written if is_code or not is_local(written.module) else None
        if digests.imported_name(value) and value.__spec__:
            return Import(value.__name__, "", name)
        if self._steps.binder(name, self._steps.now) or digests.home_of(value) == "__main__":
            return None
        # No statement shows it, so it has come from `import *` or from a magic.
        members = [name, getattr(value, "__name__", name) if is_code else name]
        for home in [getattr(value, "__module__", "") if is_code else "", *self._notebook.imports]:
            if home == "__main__" or home not in sys.modules or (is_local(home) and not is_code):
                continue
            for member in members:
                if vars(sys.modules[home]).get(member, self) is value:
                    return Import(home, member, name)
        return None

    def groups(self) -> dict[Target, frozenset[Target]]:
        """Return, for each value that shares an object with others, all of them."""
        found: dict[Target, frozenset[Target]] = {}
        for target, shared in digests.sharing(self.digests).items():
            for other in {owner for _, owner, _ in shared}:
                joined = found.get(target, frozenset([target])) | found.get(other, {other})
                found.update(dict.fromkeys(joined, joined))
        return found
