"""The format of a snapshot. It is stored in kept modules: change it only with a new FORMAT."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# Formats 1 and 2 are read by the same code. They have fewer kinds, names and ways to set a place.
FORMAT = 3

Key = tuple[str, str]  # A binding: the uid of what holds it, and its name.
Address = tuple[int, int]  # Of an object and of its type.


class Landmark(NamedTuple):
    """How a fork finds a definition that it inherited."""

    address: Address
    signature: int
    kind: str
    name: str


class Inherited(NamedTuple):
    """What a snapshot for forks refers to without sending it. No kept module has this."""

    definitions: dict[str, Landmark | None]  # By uid. Forks know those without a landmark.
    addresses: list[Address]


class Definition(NamedTuple):
    kind: str
    name: str
    skeleton: bytes  # A pickle of the function that makes the empty object.
    rooted: bool
    names: tuple[str, ...] | None  # All its bindings, unless it is a namespace.
    place: tuple[str, int] | None  # Its file and line.
    shift: int | None  # Added to that line, the line in the manifest's `source`.


class Binding(NamedTuple):
    version: Any  # Differs from the last one if the notebook has changed the binding.
    form: str
    content: Any  # An atom, a uid, a pickle, or the file that holds the pickle.
    buffers: list[str]  # Files.
    needs: list[Key]
    subject: str
    type_name: str


class Manifest(NamedTuple):
    definitions: dict[str, tuple[Any, ...]]
    bindings: dict[Key, tuple[Any, ...]]
    late: list[Key]
    made_first: list[str]
    wanted: list[Key]
    main: str
    source: str
    submodules: list[str]
    local_files: dict[str, str]
    for_templates: Sequence[Key] = ()
    inherited: Inherited | None = None
    sources: str = ""  # The file with the versions of local modules. No kept module has this.
    variables: Sequence[str] = ()  # Those of the environment that its code may set.
    calls_initialize: bool = False  # See values/jax_arrays.py.
