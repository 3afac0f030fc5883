"""What an owner sends a new worker. _programs/worker.py receives it."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from xspawn._core import Workspace
    from xspawn._transfer.sharing import Name


class Order(NamedTuple):
    fixed: list[str]  # The names of the FixedDescriptors that come with it.
    label: str
    marker: str
    workspace: "Workspace"
    shows_in_notebook: bool
    options: dict[str, int]
    variables: dict[str, str]
    preparation: dict[str, Any]
    main: str  # The uid of the namespace that is `__main__`.
    snapshot: str
    # A binding in the snapshot, and the attributes in which this process differs from that. Or, if
    # the snapshot was taken for another purpose, a pickle.
    process: tuple[tuple[str, str], dict[str, Any]] | bytes
    descriptors: "list[Name]"  # These come in further packets.
    may_nest: bool
    wants_template: bool  # Forking one for it costs as much as its own start.
    runs_tasks: bool
    watched: list[str]  # See inside/changes.py.


class FixedDescriptors(NamedTuple):
    """They come with the order."""

    status: int
    ring: int
    probes: int
    relay: int
    owner: int
    tracker: int | None = None
    rank: int | None = None
    listener: int | None = None
