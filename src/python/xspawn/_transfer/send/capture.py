"""Capturing, at a hand-over, the definitions and values that some definitions reach."""

import builtins
import sys
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from xspawn import _core
from xspawn._transfer.definitions import cached_calls, kinds, wrappers
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.definitions.packing import pack_skeleton
from xspawn._transfer.model import annotations, moments, origin, paths, registry, unsendable
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.manifest import Key, Landmark
from xspawn._transfer.model.origin import subject_of
from xspawn._transfer.model.registry import Record
from xspawn._transfer.modules import reach, settings, watch
from xspawn._transfer.send import asked_classes
from xspawn._transfer.send.sender import Sender

_NEVER_SENT = ("__name__", "__builtins__", "__builtin__", "__spec__", "__loader__", "__package__")


class Mentions(NamedTuple):
    """The names that a function's code mentions, as an immutable copy of `_core.Mentions`."""

    globals: tuple[str, ...]
    words: tuple[str, ...]
    attributes: frozenset[str]
    any_global: bool
    computed_query: bool
    imports: frozenset[str]
    variables: frozenset[str]


def _variables(known: list[str], words: Iterable[str]) -> frozenset[str]:
    """Return the environment variables that some code may set.

    An empty name in `known` stands for a computed one, which is likely to be among the words.
    """
    guessed = [word for word in words if word.isupper()] if "" in known else []
    return frozenset([*filter(None, known), *guessed] if guessed else known)


def _mentions(record: Record, function: types.FunctionType) -> Mentions:
    if record.sent.mentions is None:
        found = _core.Mentions(code := function.__code__)
        words = annotations.words_in_code(code) if annotations.is_their_code(code) else found.words
        record.sent.mentions = Mentions(
            tuple(sorted(found.globals)),
            tuple(words),
            frozenset(found.attributes),
            found.any_global,
            found.computed_query,
            frozenset(found.imports),
            _variables(found.variables, words),
        )
    return record.sent.mentions


class Capture:
    """One search for the definitions and bindings that some roots reach.

    A `portable` search stops at the notebook's globals and at rooted definitions, which the
    receiver has or can fetch.
    """

    def __init__(self, sender: Sender, portable: bool = False, modules: Iterable[str] = ()) -> None:
        self.graph = _core.ReachGraph()
        self.main = kinds.namespace_record(vars(sys.modules["__main__"]))
        self.records: dict[str, Record] = {}
        self.objects: list[object] = []
        self.names: dict[str, tuple[str, ...]] = {}
        self.bindings: dict[Key, PackedValue] = {}
        self.nodes: dict[Key | str, int] = {}
        # The index is the graph's node.
        self.items: list[tuple[Record, str | None]] = [(self.main, None)]
        self.modules = set(modules)
        # These leave out the modules that only settings lead to.
        self.own_modules: set[str] = set()
        self.attributes: set[str] = set()
        self.named: set[str] = set()  # The code names these globals outright.
        self.words: set[str] = set()
        self.imports: set[str] = set()  # The code imports these modules inside functions.
        # The code may set these environment variables. An empty name means any variable.
        self.variables: set[str] = set()
        self.wanted: list[Key] = []  # These bindings were left out because the search is portable.
        self.made_first: list[str] = []  # These definitions must be made first, in this order.
        # These are the definitions that forks have, by uid.
        self.inherited: dict[str, Landmark | None] = {}
        self.is_for_forks = sender.inheritance is not None
        self.asks_for_subclasses = False  # Whether the work may call `__subclasses__`.
        self._sender = sender
        self._portable = portable
        self._opened: set[str] = set()

    def run(self, roots: Iterable[Record | Key], exact: bool, with_settings: bool) -> bool:
        """Search from the roots. Return False if the search must be repeated by a new Capture."""
        self._sender.begin(exact)
        try:
            for root in roots:
                if isinstance(root, Record):
                    self._reach(0, root)
                else:
                    uid, name = root
                    self._reach(0, registry.by_uid[uid], name)
            self._search()
            self.own_modules = set(self.modules)
            if with_settings:
                self._reach_settings()
            self._search()
            while self._reach_subclasses():
                self._search()
        finally:
            settled = self._sender.end()
        return settled

    def _reach_settings(self) -> None:
        sender = self._sender
        records = settings.sent_records(
            self.own_modules, sender.replaces_fork, self.is_for_forks, sender.is_for_start
        )
        for record in records:
            self._reach(0, record)

    def _mentions_subclasses(self) -> bool:
        """Tell whether the code, or a local module that it uses, mentions `__subclasses__`."""
        if "__subclasses__" in self.attributes:
            return True
        spellers = reach.spelling_outright("__subclasses__")
        return bool(spellers) and not spellers.isdisjoint(watch.modules_behind(self.own_modules))

    @property
    def has_whole_scopes(self) -> bool:
        return bool(self._opened)

    def is_torn(self) -> bool:
        """Tell whether a container changed, in another thread, while it was being pickled."""
        return any(
            unsendable.is_torn(why) for each in self.bindings.values() for _, why in each.problems
        )

    def differing(self, other: "Capture") -> list[str]:
        """Name the bindings of another capture that this one lacks or has packed otherwise."""
        return [
            subject_of(registry.by_uid[uid], name)
            for (uid, name), packed in other.bindings.items()
            if (uid, name) not in self.bindings or self.bindings[uid, name].digest != packed.digest
        ]

    def uses(self, modules: Iterable[str] = ()) -> Callable[[str], bool]:
        """Return a function that tells whether the code uses a module."""
        reached = {*modules, *self.imports, *self.own_modules}
        return settings.uses(reached, self.attributes)

    def possible_imports(self) -> set[str]:
        """Name the modules that the code uses or imports, and the words that it might import."""
        parts = {f"{module}.{name}" for module in self.imports for name in self.attributes}
        return {*self.modules, *self.imports, *self.words, *parts}

    def _search(self) -> None:
        while (node := self.graph.next()) is not None:
            record, name = self.items[node]
            if name is None:
                self._open_definition(node, record)
            else:
                self._open_binding(node, record, name)

    def _reach(self, source: int, record: Record, name: str | None = None) -> None:
        """Add an edge to a definition, or to its binding `name`, and queue the node if new."""
        key = record.uid if name is None else (record.uid, name)
        if key in self.nodes:
            self.graph.link(source, self.nodes[key])
        else:
            self.nodes[key] = self.graph.add(source)
            self.items.append((record, name))

    def _open_binding(self, node: int, record: Record, name: str) -> None:
        if record.uid not in self.nodes:
            self._reach(node, record)
        packed = self.bindings[record.uid, name] = self._sender.pack(record, name)
        self._follow(node, packed)
        for uid, other in packed.needs:
            self._reach(node, registry.by_uid[uid], other)

    def _follow(self, node: int, packed: PackedValue) -> None:
        for record in packed.records:
            self._reach(node, record)
        self.modules |= packed.modules
        if "__main__" in packed.modules:
            self._reach_all(node, self.main)
        for scope in packed.whole_scopes:
            self._reach_all(node, scope)

    def _open_definition(self, node: int, record: Record) -> None:
        """Reach what a definition needs: its skeleton, its bindings and the globals of its code."""
        obj = record.target()
        if self._portable and record.rooted:
            self.wanted.append((record.uid, ""))
            return
        self.records[record.uid] = record
        self.objects.append(obj)
        inheritance, names = self._sender.inheritance, record.kind.names(obj)
        if inheritance and inheritance.has_definition(record):
            self.inherited[record.uid] = inheritance.landmark_of(record)
            names = None if names is None else inheritance.names(record, names)
        if record.kind is kinds.CACHED and self._sender.replaces_fork:
            statement = watch.current.run if watch.current else 0
            if cached_calls.take(obj, statement, self._sender.is_exact):
                names = [*(names or ()), wrappers.ENTRIES]
        self._follow(node, pack_skeleton(record))
        if names is not None:
            self.names[record.uid] = tuple(names)
            for name in self.names[record.uid]:
                self._reach(node, record, name)
        scope = self.main
        if record.kind is kinds.FUNCTION:
            if module := kinds.module_of(obj.__globals__):
                self.modules.add(module)
                return
            scope = kinds.namespace_record(obj.__globals__)
            self._open_code(node, scope, _mentions(record, obj))
            self._reach_words(node, scope, annotations.words_in_values(obj))
        elif record.kind is CLASS:
            self._reach_words(node, scope, annotations.words_in_values(obj))
        # Plain pickle, in the worker, looks a definition up by its name.
        if scope.target().get(record.name) is obj:
            self._reach_global(node, scope, record.name)

    def _open_code(self, node: int, scope: Record, mentions: Mentions) -> None:
        self.attributes |= mentions.attributes
        self.words.update(mentions.words)
        self.variables |= mentions.variables
        self.imports |= mentions.imports
        self.named.update(mentions.globals)
        values = scope.target()
        for name in mentions.globals:
            # A name that is unbound today counts too: binding it later is a change.
            if name in values or name in scope.sent.addresses or not hasattr(builtins, name):
                self._reach_global(node, scope, name)
        self._reach_words(node, scope, mentions.words)
        queries = mentions.computed_query and ("pandas" in sys.modules or "numexpr" in sys.modules)
        if mentions.any_global or queries:
            self._reach_all(node, scope)

    def _reach_all(self, node: int, scope: Record) -> None:
        """Reach every global of a namespace, including those that have been deleted."""
        if scope.uid not in self._opened:
            self._opened.add(scope.uid)
            values = scope.target()
            # In a named map's worker, some keys belong to a subclass of str.
            names = [str.__str__(name) for name in list(values) if issubclass(type(name), str)]
            self._reach_words(node, scope, names)
            for name in [name for name in scope.sent.addresses if name not in values]:
                self._reach_global(node, scope, name)

    def _reach_words(self, node: int, scope: Record, words: Iterable[str]) -> None:
        values = scope.target()
        for word in words:
            if word in values and not origin.AUTOMATIC_NAME.fullmatch(word):
                self._reach_global(node, scope, word)

    def _reach_global(self, node: int, scope: Record, name: str) -> None:
        if name in _NEVER_SENT or origin.current.is_shells_own(scope, name):
            return
        if self._portable and scope.target().get("__name__") == "__main__":
            self.wanted.append((scope.uid, name))
        else:
            self._reach(node, scope, name)

    def _asked_bases(self) -> list[tuple[int, type]]:
        """List the classes whose subclasses the work may ask for, each with its node."""
        is_mentioned = self._mentions_subclasses()
        installed = list(asked_classes.installed(is_mentioned))
        modules = watch.modules_behind(self.own_modules) if is_mentioned or installed else []
        packages = set(map(paths.package_of, modules))
        bases = [(0, cls) for package, cls in installed if package in packages]
        self.asks_for_subclasses = is_mentioned or bool(bases)
        if is_mentioned:
            bases += [(0, cls) for cls in asked_classes.local(modules)]
            for uid, record in self.records.items():
                if record.kind is CLASS:
                    bases.append((self.nodes[uid], record.target()))
        return bases

    def _reach_subclasses(self) -> bool:
        """Reach the subclasses that the work may ask for, and tell if any was new."""
        count = len(self.nodes)
        self.made_first = []
        bases = self._asked_bases()
        for node, base in bases:
            found: list[type] = type.__subclasses__(base)
            is_base_imported = node == 0  # A module's class has no node of its own.
            for cls in filter(kinds.kind_of, found):
                # A worker's own imports make the subclasses that no cell has defined.
                if not is_base_imported or cls.__module__ == "__main__":
                    child = kinds.record_of(cls, CLASS)
                    self.made_first.append(child.uid)
                    self._reach(node, child)
        return len(self.nodes) > count


def capture(
    sender: Sender,
    roots: Sequence[Record | Key],
    exact: bool = True,
    with_settings: bool = True,
    portable: bool = False,
    modules: Collection[str] = (),
) -> Capture:
    """Capture all that the roots reach, as it is at one moment.

    `modules` are those that the call itself names. The caller holds `registry.lock`.
    """

    takes = 0

    def take() -> Capture:
        nonlocal takes
        takes += 1
        if takes > 1:
            sender.forget()
        if with_settings and watch.current:
            watch.current.hand_over(exact)
        while True:
            search = Capture(sender, portable, modules)
            is_settled = search.run(roots, exact, with_settings)
            if is_settled:
                return search

    found = moments.at_one_moment(take, Capture.is_torn, Capture.differing)
    if takes > 1 and found.is_torn():
        sender.forget()
    return found
