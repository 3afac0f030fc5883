"""What an owner sends a new worker. _programs/worker.py or inside/forked.py receives it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import signal

    from xspawn._base.roles import Role
    from xspawn._core import Workspace
    from xspawn._transfer.model.origin import Watched
    from xspawn._transfer.values.sharing import Name
    from xspawn._workers.inherited_files import Files
    from xspawn._workers.process_type import Process
    from xspawn._workers.redirects import Spool


class Order(NamedTuple):
    """All that a clean worker needs in order to start, sent to it as one pickle."""

    fixed: list[str]  # These are the names of the FixedDescriptors that come with the order.
    label: str
    marker: str
    workspace: "Workspace"
    shows_in_notebook: bool
    options: dict[str, int]
    variables: dict[str, str]
    preparation: dict[str, object]
    main: str  # This is the uid of the namespace that is `__main__`.
    # This is the snapshot's path.
    snapshot: str
    # The process object is usually a binding in the snapshot, with the attributes in which this
    # process differs from it. If the snapshot was taken for another purpose, it is a pickle.
    process: tuple[tuple[str, str], dict[str, object]] | bytes
    descriptors: "list[Name]"  # These descriptors come in further packets.
    may_nest: bool
    wants_template: bool  # Forking a template for a worker costs as much as the worker's own start.
    runs_tasks: bool
    has_launchers_default: bool  # See choice.Default.
    is_loader_worker: bool
    replaces_fork: bool  # See Sender.
    watched: list["Watched"]  # See inside/changes.py.
    spool: "Spool | None"


class FixedDescriptors(NamedTuple):
    """The descriptors that come in the same packet as the order."""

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

    process: "Process"
    parent: "Role"
    baseline: int  # This is the number of the owner's Baseline.
    service: int  # This is the socket to the owner's service for fetches.
    files: "Files"
    on_interrupt: "signal._HANDLER"  # This is the handler of SIGINT.
    runs_tasks: bool
    adapt: Callable[[], None]  # This applies the adapters that workers have.


class ForkOrder(NamedTuple):
    """What differs between the forks of one pool."""

    label: str
    name: str
    identity: tuple[int, ...]
    watched: list["Watched"]
    spool: "Spool | None"
