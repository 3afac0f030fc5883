"""The result of packing a value, and the values that need no pickler."""

import sys
import types
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model.manifest import Address, Key, SealedPickle
from xspawn._transfer.model.registry import ABSENT, Record
from xspawn._transfer.values import handles, sharing

_ATOMS = (type(None), bool, int, float, str)


class PackedValue:
    """A packed value, with the definitions, modules and other values that it refers to."""

    def __init__(self, form: str, content: Any, digest: str) -> None:
        self.form = form  # "absent", "atom", "definition", "pickle" or "inherited"
        self.content = content
        self.digest = digest
        self.buffers: list[_core.StoredValue] = []
        self.size = 0  # This counts bytes, and includes the buffers.
        self.stream_size = 0  # This counts bytes, and leaves out the buffers.
        self.records: list[Record] = []
        self.modules: set[str] = set()
        # These packed values hold objects which this one refers to.
        self.needs: dict[Key, PackedValue] = {}
        self.addresses: list[Address] = []  # Forks have inherited these objects in the value.
        # For each object that could not be sent, this has the name of its type and the reason.
        self.problems: list[tuple[str, str]] = []
        # For the first three of those objects, this has a name that the user may know.
        self.unsent: list[str] = []
        self.is_unsent = False  # This is true if the whole value is a stand-in.
        # This says whether a template may load the value; see preloading.py.
        self.is_inert: bool | None = None
        self.whole_scopes: list[Record] = []  # Code may want any name of these namespaces.
        self.remarks: list[str] = []  # `explain` shows these remarks about the value.
        self.descriptors: list[sharing.Name] = []
        self.shared: list[object] = []  # Workers share these objects, so they must stay alive.
        self.runs_notebook_code = False  # This is true if loading may run the notebook's code.
        self.type_name = ""
        self.version: object = None

    @property
    def is_whole(self) -> bool:
        """Tell whether the value arrives without a stand-in, or a handle that is opened again."""
        return not self.problems and handles.OPENED_AGAIN not in self.remarks

    @property
    def holds_written_file(self) -> bool:
        """Tell whether a part of the value is a stand-in because it is open for writing."""
        return any(why == handles.WOULD_LOSE for _, why in self.problems)

    def is_sealed(self) -> bool:
        """Tell whether this is a small pickle that refers only to installed libraries."""
        ties = (self.buffers, self.records, self.needs, self.addresses, self.whole_scopes)
        return (
            self.form == "pickle"
            and type(self.content) is bytes
            and not (any(ties) or self.descriptors or self.shared)
            and all(map(imports.is_installed, self.modules))
        )


def is_atom(value: object) -> bool:
    """Tell whether a value is a small scalar, which a manifest can hold as it is."""
    return type(value) in _ATOMS and sys.getsizeof(value) < 1000


def pack_simply(value: object) -> PackedValue | None:
    """Pack a value that needs no pickler, as most do not. Return None for any other."""
    if value is ABSENT:
        return PackedValue("absent", None, "")
    if is_atom(value):
        packed = PackedValue("atom", value, repr(value))
        packed.size = sys.getsizeof(value)
        return packed
    if type(value) is SealedPickle:
        packed = PackedValue("pickle", value.content, _core.digest(value.content))
        packed.size = packed.stream_size = len(value.content)
        packed.type_name = value.type_name
        return packed
    if type(value) is types.FunctionType and (kind := kinds.kind_of(value)):
        record = kinds.record_of(value, kind)
        packed = PackedValue("definition", record.uid, record.uid)
        packed.type_name = "function"
        packed.records.append(record)
        return packed
    return None
