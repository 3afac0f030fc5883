"""All that a function reaches, as digests that are equal in any two processes if the values are.

The search takes the steps of a hand-over (_transfer/send/capture.py), and also follows the code of
local modules. Its entries have titles, by which the cell can name what has changed.
"""

import collections
import dis
import inspect
import random
import sys
import types
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer import digests
from xspawn._transfer.definitions import kinds, wrappers
from xspawn._transfer.digests import Digest, Digester
from xspawn._transfer.model import annotations, classes, origin, registry
from xspawn._transfer.model.registry import ABSENT, Kind
from xspawn._transfer.values import by_name, library_objects

# The entry of a value that cannot be compared is this mark, followed by the value's type.
OPAQUE = "?"
# These attributes of a class follow from its others, and hold addresses or line numbers.
_DERIVED = frozenset(
    [
        wrappers.CLEARINGS,
        *("__firstlineno__", "__annotate_func__", "__annotations_cache__", "_value2member_map_"),
        *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
        *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__signature__"),
    ]
)
_GENERATORS = frozenset(["Generator", "BitGenerator", "RandomState", "SeedSequence"])
# In the state of scikit-learn's search trees, these count trims, leaves, splits and calls.
_FIELDS_OF_A_TREE, _COUNTERS_OF_A_TREE = 13, range(7, 11)


def _code_parts(code: types.CodeType) -> list[object]:
    """Return all of a code object but its file and its line numbers."""
    parts: list[object] = [code.co_name, code.co_flags, code.co_exceptiontable, code.co_names]
    parts += [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount]
    parts += [code.co_varnames, code.co_freevars, code.co_cellvars]
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval == "__firstlineno__":
            del parts[-2:]  # Since Python 3.13, the body of a class begins by storing its line.
        is_constant = step.opcode in dis.hasconst and step.arg is not None
        parts += [step.opname, code.co_consts[step.arg or 0] if is_constant else step.arg]
    return parts


def _without_caches(state: object) -> object:
    """Remove from a pandas object's pickled state the properties that it has cached so far."""
    if type(state) is dict:
        return {name: value for name, value in state.items() if name != "_cache"} or None
    if type(state) is tuple and state and type(state[-1]) is dict:
        attributes = _without_caches(state[-1])
        return (*state[:-1], attributes) if attributes else state[:-1]
    return state


def _as_pandas_or_torch(obj: object, parts: list[object]) -> list[object]:
    """Amend the parts of these libraries' objects. Those of any other stay as they are."""
    cls = type(obj)
    package = str(cls.__module__).partition(".")[0]
    if package in ("pandas", "torch") and type(parts[0]) is str and parts[0] == cls.__name__:
        # A frame or a tensor is compared by its data, and may have attributes of the user's too.
        attributes = classes.own_attributes(obj).items()
        return [*parts, *(each for each in attributes if not each[0].startswith("_"))]
    return [*parts[:2], *map(_without_caches, parts[2:])] if package == "pandas" else parts


def _as_sklearn(obj: object, parts: list[Any]) -> list[object]:
    """Leave out the parts in which scikit-learn's objects record how they have been used."""
    cls = type(obj)
    if not str(cls.__module__).startswith("sklearn.") or len(parts) < 3:
        return parts
    state = parts[2]
    if type(state) is dict:
        # A vectorizer keeps the address of the stop words that it has checked.
        state = {name: value for name, value in state.items() if name != "_stop_words_id"}
    elif cls.__name__.startswith(("KDTree", "BallTree")) and len(state) == _FIELDS_OF_A_TREE:
        state = [value for at, value in enumerate(state) if at not in _COUNTERS_OF_A_TREE]
    return [*parts[:2], state, *parts[3:]]


def _is_generated_docstring(cls: type) -> bool:
    """Tell whether a class has the docstring that `dataclass` generates.

    That docstring shows the fields' defaults, whose order may depend on the hash seed.
    """
    if "__dataclass_fields__" not in vars(cls):
        return False
    try:
        signature = str(inspect.signature(cls)).replace(" -> None", "")
    except (TypeError, ValueError, NameError):
        return False
    return bool(cls.__doc__ == cls.__name__ + signature)


def is_generator(obj: object) -> bool:
    """Tell whether an object is a random generator with a state of its own."""
    if issubclass(type(obj), random.Random):
        return not issubclass(type(obj), random.SystemRandom)
    return any(
        base.__name__ in _GENERATORS and base.__module__.startswith(("numpy.random", "torch"))
        for base in type(obj).__mro__
    )


def _kind_of(obj: Any) -> Kind | None:
    """Return the kind of a definition that belongs to no installed library."""
    if kind := kinds.kind_of(obj):
        return kind
    if type(obj) is types.FunctionType and imports.is_users_module(str(obj.__module__)):
        return kinds.FUNCTION
    is_class = issubclass(type(obj), type) and classes.is_python_class(obj)
    return classes.CLASS if is_class and imports.is_users_module(str(obj.__module__)) else None


class ExactDigester(Digester):
    """A digester that never leaves anything out because the notebook's text does not name it.

    Export may take that short cut, since it checks its result. A map has no such check.
    """

    def __init__(self) -> None:
        super().__init__({}, frozenset())
        self.generators: list[object] = []  # The digester has met these random generators.

    def name_definition(self, obj: object, kind: Kind) -> str:
        """Return the text that stands for a function or class of the user's in a digest."""
        raise NotImplementedError

    def _name_of(self, obj: object, digest: Digest) -> str | None:
        cls = type(obj)
        if cls in (list, tuple, dict, set, frozenset):
            return None
        if issubclass(cls, type) and not isinstance(obj.__module__, str):
            return str(obj.__name__)  # Cython's own types belong to no module.
        if kind := _kind_of(obj):
            return self.name_definition(obj, kind)
        if (name := super()._name_of(obj, digest)) is not None:
            return name
        if imports.is_users_module(str(cls.__module__)):
            return None
        # An object that a library's import has made is each worker's own.
        if reduced := library_objects.reduce_singleton(obj) or by_name.in_library(obj):
            _, arguments, *_ = reduced
            module, *_ = arguments
            digest.modules.add(module)
            return repr(arguments)
        return None

    def _parts(self, obj: Any, digest: Digest) -> list[object]:
        cls = type(obj)
        if is_generator(obj):
            self.generators.append(obj)
        if cls is types.CodeType:
            return _code_parts(obj)
        if cls is types.BuiltinFunctionType and obj.__module__:
            digest.modules.add(obj.__module__)
            return ["native function", obj.__module__, *digests.reduced_parts(obj)]
        if (wrapped := digests.wrapped_by(obj)) is None or cls in (classmethod, staticmethod):
            parts = super()._parts(obj, digest)
            return _as_sklearn(obj, _as_pandas_or_torch(obj, parts))
        digest.modules.add(str(cls.__module__))
        if str(cls.__module__).startswith("numba."):  # A numba function's pickle has a random id.
            return [cls, wrapped, vars(obj).get("targetoptions"), vars(obj).get("locals")]
        try:
            return [cls, wrapped, *digests.reduced_parts(obj)]
        except Exception:  # An object's pickling hooks may raise anything.
            return [wrapped, *self._of_unpicklable(obj, digest)]


class Reach(ExactDigester):
    """The search for all that one value reaches. The constructor runs it.

    `entries` has what the code uses for certain. `guesses` has what it would use only if a library
    took one of its strings for a name, as pandas does in a query. With `defers_guesses`, such
    globals of the notebook's are only listed in `deferred`, for workers that will watch them.
    """

    def __init__(self, root: object, title: str, defers_guesses: bool = False) -> None:
        super().__init__()
        self.deferred: set[str] = set()
        # This has, for each module, the names whose values have been added.
        self.covered = collections.defaultdict[str, set[str]](set)
        self.entries: dict[str, str] = {}
        self.guesses: dict[str, str] = {}
        # The values belong to these modules, or the code imports them.
        self.modules: set[str] = set()
        self.names: set[str] = set()  # The code mentions these globals and attributes.
        self.words: set[str] = set()  # These words occur in the code's strings.
        self._into = self.entries
        self._labels: dict[int, str] = {}  # The keys are the ids of definitions and namespaces.
        self._label_counts = collections.Counter[str]()
        self._unopened = collections.deque[tuple[object, Kind]]()
        self._wanted = collections.deque[tuple[dict[str, object], str]]()
        self._guessed: list[tuple[dict[str, object], str]] = []
        self._classes: list[type] = []  # The subclasses of these classes have not been added yet.
        self._seen: set[tuple[int, str]] = set()
        # Some value is one of these modules, or refers into one.
        self._held_modules: set[str] = set()
        self._add(title, root)
        self._search()
        self._into, certain = self.guesses, set(self.modules)
        # Another kernel need not have imported the modules that only a function imports.
        self._held_modules |= self.modules
        self._search()
        while self._guessed:
            scope, name = self._guessed.pop(0)
            if not (defers_guesses and scope is vars(sys.modules["__main__"])):
                self._wanted.append((scope, name))
            elif name in scope:
                self.deferred.add(name)
            self._search(with_modules=not self._guessed)
        self.modules = certain

    def _label(self, obj: object, name: str) -> str:
        """Return an object's label, which is its name with a number if that name is taken."""
        if id(obj) not in self._labels:
            self._label_counts[name] += 1
            count = self._label_counts[name]
            self._labels[id(obj)] = name if count == 1 else f"{name} ({count})"
            self._alive.append(obj)
        return self._labels[id(obj)]

    def name_definition(self, obj: object, kind: Kind) -> str:
        if id(obj) not in self._labels:
            self._unopened.append((obj, kind))
        home = getattr(obj, "__module__", None)
        prefix = f"{home}." if home not in (None, "__main__") else ""
        return self._label(obj, prefix + kinds.name_of(obj))

    def _add(self, title: str, value: object) -> None:
        try:
            digest = self.of(value)
        except Exception:  # An object may raise anything when it is looked at.
            digest = Digest(opaque=type(value).__name__)
        self.modules |= digest.modules
        self._held_modules |= digest.modules
        self._into[title] = OPAQUE + digest.opaque if digest.opaque else digest.content

    def _search(self, with_modules: bool = True) -> None:
        """Work through the queues of definitions, globals and subclasses until all are empty."""
        while True:
            if self._unopened:
                self._open_definition(*self._unopened.popleft())
            elif self._wanted:
                self._open_global(*self._wanted.popleft())
            elif self._classes and "__subclasses__" in self.names:
                self._add_subclasses(self._classes.pop())
            elif not (with_modules and self._want_attributes_of_modules()):
                return

    def _add_subclasses(self, cls: type) -> None:
        found: list[type] = type.__subclasses__(cls)
        self._add(f"the subclasses of `{self._labels[id(cls)]}`", found)

    def _want_attributes_of_modules(self) -> bool:
        """Queue each attribute of the user's modules that any code mentions; tell if any is new."""
        for name in sorted(self._held_modules - {"__main__"}):
            if name in sys.modules and not imports.is_installed(name):
                scope = vars(sys.modules[name])
                # A module without a file has no source by which to compare the rest.
                mentioned = self.names | self.words if "__file__" in scope else scope.keys()
                for key in sorted(mentioned & scope.keys()):
                    if (id(scope), key) not in self._seen and not digests.is_dunder(key):
                        self._wanted.append((scope, key))
        return bool(self._wanted)

    def _open_global(self, scope: dict[str, object], name: str) -> None:
        if (id(scope), name) in self._seen:
            return
        self._seen.add((id(scope), name))
        record = registry.find(scope)
        if name not in scope or (record and origin.current.is_shells_own(record, name)):
            return
        if home := kinds.module_of(scope):
            self.covered[home].add(name)
        if scope is vars(sys.modules["__main__"]):
            self.covered["__main__"].add(name)
            self._add(f"`{name}`", scope[name])
        elif name != "__builtins__":
            self._add(f"`{self._label(scope, str(scope.get('__name__')))}.{name}`", scope[name])

    def _open_definition(self, obj: Any, kind: Kind) -> None:
        """Add the entries for a function or class, and queue what it refers to."""
        label = self._labels[id(obj)]
        if kind is kinds.FUNCTION:
            self._add(f"the code of `{label}`", [obj.__code__, obj.__doc__])
            for name, variable in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
                if name != "__classdict__":
                    self._add(f"`{name}` in `{label}`", variable)
            self._open_code(obj)
        else:
            self._add(f"the definition of `{label}`", kind.recipe(obj)[1])
        if kind is classes.CLASS:
            self._classes.append(obj)
            main = vars(sys.modules["__main__"])
            self._guessed += _own_among(main, list(annotations.words_in_values(obj)))
        for name in sorted(set(kind.names(obj) or ()) - _DERIVED):
            if name == "__doc__" and kind is classes.CLASS and _is_generated_docstring(obj):
                continue
            value = kind.read(obj, name)
            # A class gets empty annotations when somebody asks for them.
            if value is not ABSENT and (name != "__annotations__" or value):
                self._add(f"`{label}.{name}`", value)

    def _open_code(self, function: types.FunctionType) -> None:
        """Queue the globals that a function uses, and those that its strings may name."""
        scope, code = function.__globals__, function.__code__
        home = kinds.module_of(scope)
        if home:
            self.modules.add(home)
        if home and imports.is_installed(home):
            return
        found = _core.Mentions(code)
        self.names |= found.globals | found.attributes
        self.modules |= found.imports
        self._wanted.extend((scope, name) for name in sorted(found.globals))
        # The strings of a generated method, such as a dataclass's __repr__, name only its fields.
        words = [] if code.co_filename == "<string>" else list(found.words)
        words += annotations.words_in_values(function)
        self.words.update(words)
        every = own_names(scope)
        if found.any_global:
            self._wanted.extend(_own_among(scope, every))
        has_query = found.computed_query and ("pandas" in sys.modules or "numexpr" in sys.modules)
        self._guessed += _own_among(scope, every if has_query else words)


def own_names(scope: dict[str, object]) -> list[str]:
    """Return the names in a namespace, without those that the shell or Python has put there."""
    names = [str.__str__(name) for name in list(scope) if issubclass(type(name), str)]
    return [name for _, name in _own_among(scope, names)]


def _own_among(scope: dict[str, object], names: list[str]) -> list[tuple[dict[str, object], str]]:
    return [(scope, name) for name in sorted(names) if not origin.AUTOMATIC_NAME.fullmatch(name)]
