"""The format of a snapshot. It is stored in kept modules: change it only with a new FORMAT."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# Formats 1 to 4 are read by the same code. They have fewer kinds, names and ways to set a place.
FORMAT = 5

Key = tuple[str, str]  # A binding's key is the uid of the definition that holds it, and its name.
Address = tuple[int, int]  # This is the address of an object, and the address of its type.


class Landmark(NamedTuple):
    """The facts by which a fork finds a definition that it has inherited."""

    address: Address
    signature: int
    kind: str
    name: str


class Inherited(NamedTuple):
    """The objects that a snapshot for forks refers to without sending. No kept module has any."""

    # This maps each definition's uid to its landmark, or to None if forks already know the uid.
    definitions: dict[str, Landmark | None]
    addresses: list[Address]


class Definition(NamedTuple):
    """The entry of one function, class or namespace in a manifest."""

    kind: str
    name: str
    skeleton: bytes  # This is a pickle of the function that makes the empty object.
    rooted: bool
    # These are the names of all the definition's bindings. A namespace has None.
    names: tuple[str, ...] | None
    place: tuple[str, int] | None  # The definition stands in this file, at this line.
    # Adding this to the line in `place` gives the line in the manifest's `source`.
    shift: int | None


class Binding(NamedTuple):
    """The entry of one binding in a manifest."""

    version: Any  # The version changes whenever the notebook has changed the binding.
    # The form is "absent", "atom", "definition", "pickle" or SEALED. No kept module has SEALED.
    form: str
    content: Any  # The content is an atom, a uid, a pickle, or the file that holds the pickle.
    buffers: list[str]  # The files of the pickle's out-of-band buffers.
    needs: list[Key]  # This binding's value refers to objects that those bindings hold.
    subject: str  # Messages name the binding by this title.
    type_name: str


class SealedPickle(NamedTuple):
    """A pickle that needs nothing of its sender's, so that a worker can hand it on unloaded."""

    content: bytes
    type_name: str


SEALED = "sealed"


class LazyValue(NamedTuple):
    """The value of a binding that is loaded only when its module has been imported."""

    load: Callable[[], Any]
    sealed: SealedPickle | None = None

    def to_hand_on(self) -> object:
        """Return what to send to this process's own workers. Loading would import the module."""
        return self.sealed or self.load()


class Manifest(NamedTuple):
    """A snapshot's table of contents. It is stored as a plain tuple, and so are its entries."""

    definitions: dict[str, tuple[Any, ...]]
    bindings: dict[Key, tuple[Any, ...]]
    # These bindings run the notebook's code as they load, so they are applied last.
    late: list[Key]
    made_first: list[str]  # The skeletons with these uids are made before the others.
    wanted: list[Key]  # The receiver fetches these bindings from its owner if it lacks them.
    main: str  # The uid of the notebook's globals.
    source: str  # The file with the definitions' text.
    submodules: list[str]  # The code reaches these modules as attributes of their packages.
    local_files: dict[str, str]  # The file of each local module, by its name.
    # A template may load these bindings once for all its workers.
    for_templates: Sequence[Key] = ()
    inherited: Inherited | None = None
    sources: str = ""  # This file has the versions of local modules. A kept module has none.
    variables: Sequence[str] = ()  # The environment variables that the code may set.
    calls_initialize: bool = False  # See values/jax_arrays.py.
