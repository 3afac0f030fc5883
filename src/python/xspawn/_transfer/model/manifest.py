"""The format of a snapshot. It is stored in kept modules: change it only with a new FORMAT."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# Formats 1 to 3 are read by the same code. They have fewer kinds, names and ways to set a place.
FORMAT = 5

Key = tuple[str, str]  # A binding: the uid of what holds it, and its name.
Address = tuple[int, int]  # The address of an object, and that of its type.


class Landmark(NamedTuple):
    """The facts by which a fork finds a definition that it has inherited."""

    address: Address
    signature: int
    kind: str
    name: str


class Inherited(NamedTuple):
    """The objects that a snapshot for forks refers to without sending. No kept module has any."""

    definitions: dict[str, Landmark | None]  # By uid. The landmark is None if forks know the uid.
    addresses: list[Address]


class Definition(NamedTuple):
    """The entry of one function, class or namespace in a manifest."""

    kind: str
    name: str
    skeleton: bytes  # A pickle of the function that makes the empty object.
    rooted: bool
    names: tuple[str, ...] | None  # All its bindings, or None for a namespace.
    place: tuple[str, int] | None  # Its file and line.
    shift: int | None  # Add this to that line to get the line in the manifest's `source`.


class Binding(NamedTuple):
    """The entry of one binding in a manifest."""

    version: Any  # It differs from the last one if the notebook has changed the binding.
    form: str  # "absent", "atom", "definition", "pickle" or SEALED, which no kept module has.
    content: Any  # An atom, a uid, a pickle, or the file that holds the pickle.
    buffers: list[str]  # The files of the pickle's out-of-band buffers.
    needs: list[Key]  # The bindings that hold objects which this one refers to.
    subject: str  # The binding's title, for a message.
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
    late: list[Key]  # These run the notebook's code as they load, so they are applied last.
    made_first: list[str]  # The uids of the skeletons to make before the others.
    wanted: list[Key]  # The receiver fetches these from its owner if it lacks them.
    main: str  # The uid of the notebook's globals.
    source: str  # The file with the definitions' text.
    submodules: list[str]  # The code reaches these as attributes of their packages.
    local_files: dict[str, str]  # The file of each local module, by its name.
    for_templates: Sequence[Key] = ()  # A template may load these once for all its workers.
    inherited: Inherited | None = None
    sources: str = ""  # The file with the versions of local modules. No kept module has this.
    variables: Sequence[str] = ()  # The environment variables that the code may set.
    calls_initialize: bool = False  # See values/jax_arrays.py.
