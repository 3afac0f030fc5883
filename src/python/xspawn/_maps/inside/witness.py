"""The watch, in a worker of a named map, over what the items really use.

Code can compute the name of a module, a global or a variable, and so can a file that it unpickles.
No search of the code foresees that, so the worker watches the places where such names are resolved.
../uses.py describes the record that results.
"""

import contextlib
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

from xspawn._base import imports, loading, sources
from xspawn._base.patching import wraps
from xspawn._maps import recipe, uses
from xspawn._maps.inside.draws import Draws
from xspawn._maps.reach import OPAQUE, Reach
from xspawn._transfer import digests

# These variables tell one kernel from another. Code that copies the environment reads them too.
_OF_THE_SESSION = ("JPY_", "XSPAWN_")


class _WatchedKey(str):
    """A key of the notebook's globals that reports each look-up, even one by native code.

    A dict calls `__eq__` for a key that has the wanted hash and is not the very same object.
    """

    on_lookup: Callable[[str], None]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other)
        if is_equal is True:
            self.on_lookup(str(self))
        return is_equal

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)


class Witness:
    """The recorder of the look-ups, imports, variables and random draws of one process.

    `foreseen` is the map's recipe, whose names need no watching. `caller` is the code object in
    xspawn that calls the map's function, and a use from that frame is not taken for bookkeeping.
    """

    def __init__(self, uses_file: str, foreseen: recipe.Recipe, caller: types.CodeType) -> None:
        self._uses_file, self._foreseen, self._caller = uses_file, foreseen, caller
        self._seen: set[tuple[str, str, str]] = {
            ("lookup", module, name) for module, names in foreseen.covered.items() for name in names
        }
        self._unwatched = set(foreseen.covered)
        self._thread = threading.local()
        # These local modules have generators that are not yet watched.
        self._imported: list[str] = []
        self._draws = Draws()

    @contextlib.contextmanager
    def _looking_away(self) -> Iterator[None]:
        """Suspend recording in this thread, since the witness's own look-ups are not an item's."""
        was_busy, self._thread.is_busy = getattr(self._thread, "is_busy", False), True
        try:
            yield
        finally:
            self._thread.is_busy = was_busy

    def _note(self, key: tuple[str, str, str], describe: Callable[[], uses.Use]) -> None:
        """Append the use that `describe` returns to the file, once for each key."""
        if key in self._seen or getattr(self._thread, "is_busy", False):
            return
        with self._looking_away():
            try:
                use = describe()
            except Exception as error:  # A value may raise anything when it is looked at.
                _, module, name = key
                entries = {f"`{name}`": OPAQUE + type(error).__name__}
                use = uses.Use("lookup", name, module, entries)
            uses.append(self._uses_file, use)
        self._seen.add(key)

    def _note_lookup(self, module: str, name: str) -> None:
        def describe() -> uses.Use:
            reached = uses.reach_of_lookup(module, name)
            self._draws.watch(reached.generators)
            return uses.of_lookup(module, name, reached)

        self._note(("lookup", module, name), describe)

    def _is_bookkeeping(self, frame: types.FrameType | None) -> bool:
        if frame is None or frame.f_code is self._caller:
            return False
        return str(frame.f_globals.get("__name__")).startswith("xspawn.")

    def _watch_module(self, module_name: str, module: types.ModuleType) -> None:
        """Give a module a subclass that reports each attribute look-up, including pickle's."""
        witness, base = self, type(module)
        settled = set(self._foreseen.covered[module_name])

        class Watched(base):  # type: ignore[misc, valid-type]
            __slots__ = ()

            def __getattribute__(self, name: str) -> object:
                if name in settled or witness._is_bookkeeping(sys._getframe().f_back):
                    return base.__getattribute__(self, name)
                try:
                    return base.__getattribute__(self, name)
                except AttributeError:
                    # A clean worker's `__main__` fetches the name now, before it is described.
                    if hasattr(base, "__getattr__"):
                        return base.__getattr__(self, name)
                    raise
                finally:
                    if name == uses.EVERY_NAME or not digests.is_dunder(name):
                        witness._note_lookup(module_name, name)

            def __reduce__(self) -> tuple[object, ...]:
                return importlib.import_module, (module_name,)

        Watched.__name__ = base.__name__
        try:
            object.__setattr__(module, "__class__", Watched)
        except TypeError:
            self._note_lookup(module_name, uses.EVERY_NAME)

    def _watch_modules(self) -> None:
        """Watch the user's modules that have appeared. A clean worker may import one any time."""
        for name in self._unwatched & sys.modules.keys():
            self._unwatched.discard(name)
            self._watch_module(name, sys.modules[name])

    def _watch_guessed_globals(self) -> None:
        """Put a `_WatchedKey` in place of each global that a string in the code may name.

        Libraries such as pandas find the globals through a frame, and not through the module.
        """
        scope = vars(sys.modules["__main__"])
        with self._looking_away():
            for name in self._foreseen.guessed:
                if name in scope:
                    key = _WatchedKey(name)
                    key.on_lookup = lambda found: self._note_lookup("__main__", found)
                    scope[key] = scope.pop(name)

    def _note_import(self, name: str, loader: SourceFileLoader) -> None:
        path = os.path.abspath(loader.path)

        def describe() -> uses.Use:
            if isinstance(loader, sources.VersionLoader):
                return uses.of_import(name, path, bytes(loader.version.source))
            return uses.of_import(name, path, Path(path).read_bytes())

        if imports.is_local_file(path) and name.partition(".")[0] != "xspawn":
            self._note(("import", path, name), describe)
            self._imported.append(name)

    def _after_import(self, _: loading.Import) -> None:
        self._watch_modules()
        with self._looking_away():
            for name in self._imported:
                scope = getattr(sys.modules.get(name), "__dict__", {})
                self._draws.watch_seeded(list(scope.values()))
        if not loading.under_way():
            self._imported.clear()

    def _watch_imports(self) -> None:
        def get_code(
            original: Callable[..., object], loader: SourceFileLoader, fullname: str | None
        ) -> object:
            self._note_import(loader.name, loader)
            return original(loader, fullname)

        wraps(SourceFileLoader, "get_code")(get_code)
        wraps(sources.VersionLoader, "get_code")(get_code)
        loading.on_end.append(self._after_import)
        loading.install()

    def _note_variable(self, key: str | bytes) -> None:
        name = os.fsdecode(key).upper() if sys.platform == "win32" else os.fsdecode(key)
        if not name.startswith(_OF_THE_SESSION):
            self._note(("variable", "", name), lambda: uses.Use("variable", name))

    def _watch_variables(self) -> None:
        """Patch `os.environ.__getitem__`, in which all of Python's reads of a variable end."""

        @wraps(type(os.environ), "__getitem__")
        def _(original: Callable[..., object], environment: object, key: object) -> object:
            if isinstance(key, str | bytes) and not self._is_bookkeeping(_reader_of_variable()):
                self._note_variable(key)
            return original(environment, key)

    def start(self) -> None:
        self._watch_imports()
        self._watch_variables()
        self._watch_guessed_globals()
        self._watch_modules()

    def begin_draws(self) -> None:
        """Begin to watch the random generators. Call this once the initializers have run."""
        self._draws.begin()

    def look_for_draws(self) -> None:
        """Record a draw from a watched generator, if there has been one.

        A worker that runs several items calls this after each chunk.
        """
        key = "draw", "", ""
        if key not in self._seen and self._draws.have_happened():
            self._note(key, lambda: uses.Use("draw", ""))

    def noting_draws(self, function: Callable[[object], object]) -> Callable[[object], object]:
        """Return the function, wrapped to look for draws after each item if draws are likely."""
        if self._foreseen.has_generators:
            with self._looking_away():
                self._draws.watch(Reach(function, "the function", defers_guesses=True).generators)
        elif not self._foreseen.is_seeded:
            return function

        def run_item(item: object) -> object:
            try:
                return function(item)
            finally:
                self.look_for_draws()

        self._caller = run_item.__code__
        return run_item


def _reader_of_variable() -> types.FrameType | None:
    """Return the frame that has asked for a variable, past `getenv`, `get` and the patch."""
    frame: types.FrameType | None = sys._getframe(3)
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame


def start(folder: str, uses_file: str, caller: types.CodeType) -> Witness | None:
    """Begin to watch this process, if the job in that folder is a named map."""
    if not folder or (foreseen := recipe.read(folder)) is None:
        return None
    witness = Witness(uses_file, foreseen, caller)
    witness.start()
    return witness
