"""The identity of an item, by which a map that resumes finds its earlier result.

src/python/item_values.cpp handles plain items, and this module all others.
"""

import gc
import os
import pickle
import types
from typing import Any

from xspawn import _core
from xspawn._maps import items, recipe
from xspawn._maps.reach import OPAQUE, ExactDigester, Reach
from xspawn._transfer import call_pickles
from xspawn._transfer.digests import Digest
from xspawn._transfer.model import unsendable
from xspawn._transfer.model.registry import Kind

_LONGEST_PATH = 4096
_MOST_NOTED = 200
_NUMPY = frozenset(["numpy"])


class _Nowhere:
    """A file object that discards what is written to it."""

    def write(self, data: object) -> None:
        pass


class _ItemDigester(ExactDigester):
    """A digester for one item, which also collects each string in it as a possible file path.

    A function or class in the item is digested together with all that it reaches.
    """

    def __init__(self, identifier: "ItemIdentifier") -> None:
        super().__init__()
        self._identifier = identifier
        self.paths: set[bytes] = set()

    def name_definition(self, obj: object, kind: Kind) -> str:
        if type(obj) is types.FunctionType:
            self._note_paths([*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values()])
            self._note_paths(gc.get_referents(*(obj.__closure__ or ())))
        return self._identifier.of_definition(obj)

    def _note_paths(self, values: list[object]) -> None:
        for value in values:
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if isinstance(value, str | bytes) and len(value) < _LONGEST_PATH:
                text = value.encode(errors="surrogateescape") if isinstance(value, str) else value
                self.paths.add(bytes(text))

    def _parts(self, obj: Any, digest: Digest) -> list[object]:
        parts = super()._parts(obj, digest)
        self._note_paths([obj, *parts[1:]])
        if type(obj) in (set, frozenset):
            self._note_paths(list(obj))
        elif type(obj).__name__ == "ndarray" and obj.dtype.kind == "U":
            self._note_paths(obj.ravel().tolist())
        return parts


class ItemIdentifier:
    """A callable that returns an item's identity as bytes.

    The bytes are equal in two processes only if the items are, with all that they reach. The
    entries that the items' functions and classes reach are added to `noted`, so that a change in
    them can be named to the user.
    """

    def __init__(self, libraries: recipe.Libraries, noted: dict[str, str]) -> None:
        self._libraries, self._noted = libraries, noted
        self._definitions: dict[int, tuple[object, str]] = {}  # The keys are ids.
        self._modules: dict[frozenset[str], str] = {}

    def of_definition(self, obj: object) -> str:
        """Return one digest of all that a function or class reaches."""
        if id(obj) not in self._definitions:
            reached = Reach(obj, "the definition")
            found = recipe.of_reach(reached, self._libraries)
            if reached.generators:
                # Workers watch only the random generators that the map's function reaches, so this
                # item must never count as unchanged.
                found.entries["the code of an item"] = f"{OPAQUE}random generator in use"
            self._definitions[id(obj)] = obj, recipe.digest_of({**reached.guesses, **found.entries})
            if len(self._noted) < _MOST_NOTED:
                # Several lambdas would all have one title.
                entries = found.entries.items()
                self._noted.update(each for each in entries if "<lambda>" not in each[0])
                self._noted.pop("the definition", None)
        return self._definitions[id(obj)][1]

    def _of_modules(self, modules: frozenset[str]) -> str:
        if modules not in self._modules:
            self._modules[modules] = recipe.digest_of(self._libraries.recipe_for(modules).entries)
        return self._modules[modules]

    def _of_simple(self, item: Any) -> str:
        """Return the identity of a path, with its file's stamp, or of a numpy number."""
        if isinstance(item, os.PathLike):
            path = os.fsencode(item)
            return f"{type(item).__name__} {path!r} {_core.file_stamp(path)}"
        return f"{item.dtype.str} {item.tobytes().hex()} {self._of_modules(_NUMPY)}"

    def __call__(self, index: int, item: object) -> bytes:
        if items.is_simple(item):
            return self._of_simple(item).encode()
        digester = _ItemDigester(self)
        try:
            call_pickles.ByValue(_Nowhere(), 5, buffer_callback=lambda _: False).dump(item)
            digest = digester.of([item])
            if digest.opaque:
                raise pickle.PicklingError(f"the {digest.opaque} in it cannot be compared")
        except Exception as error:
            raise TypeError(
                f"the item at index {index}, a {unsendable.type_name(item)}, cannot be stored "
                f"under a name: {error}. Give a number, a path or other data, and open or make the "
                "rest inside the function."
            ) from None
        stamps = [
            (path, stamp) for path in sorted(digester.paths) if (stamp := _core.file_stamp(path))
        ]
        return f"#{digest.content} {stamps} {self._of_modules(frozenset(digest.modules))}".encode()
