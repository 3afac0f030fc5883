"""What an owner sends a new worker. _programs/worker.py or inside/forked.py receives it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from xspawn._base.roles import Role
    from xspawn._core import Workspace
    from xspawn._transfer.model.origin import Watched
    from xspawn._transfer.values.sharing import Name
    from xspawn._workers.inherited_files import Files
    from xspawn._workers.redirects import Spool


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
    has_launchers_default: bool  # See choice.Default.
    is_loader_worker: bool
    watched: list["Watched"]  # See inside/changes.py.
    spool: "Spool | None"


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


class Heritage(NamedTuple):
    """What a fork finds in its memory. A frozen fork keeps it for the pool's replacements."""

    process: Any
    parent: "Role"
    baseline: int  # Its number.
    service: int  # The socket to the owner's.
    files: "Files"
    on_interrupt: Any  # The handler of SIGINT.
    runs_tasks: bool
    adapt: Callable[[], None]  # Applies the adapters that workers have.


class ForkOrder(NamedTuple):
    """What differs between the forks of one pool."""

    label: str
    name: str
    identity: tuple[int, ...]
    watched: list["Watched"]
    spool: "Spool | None"
