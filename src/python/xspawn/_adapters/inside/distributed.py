"""The torch.distributed adapter: a gloo deadlock, a launch's store, and more ranks than devices.

Read against torch 2.13.
"""

import _thread
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import assign, wraps
from xspawn._ranks.inside import stops
from xspawn._workers import interrupts

if TYPE_CHECKING:
    from torch.distributed import Store

# This holds the store of the group that is being made, if there is one.
_joining: "list[Store]" = []
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@needs(
    distributed_c10d="destroy_process_group init_process_group _new_process_group_helper "
    "_World.pg_map _world"
)
def adapt(distributed: ModuleType) -> None:
    """Keep destroyed process groups alive for a moment, to avoid a deadlock in gloo.

    If a DDP wrapper holds the last reference to a group, gloo's destructor runs with the GIL held
    while gloo's thread waits for the GIL. Scripts escape by luck of import order.
    """
    c10d = distributed.distributed_c10d
    held: list[list[object]] = []

    def hold(groups: list[object]) -> None:
        # The groups must go soon, since peers learn that this rank has left when its connections
        # close.
        time.sleep(0.5)
        groups.clear()

    @wraps(c10d, "destroy_process_group")
    def _(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        groups = list(c10d._world.pg_map)
        try:
            return original(*args, **kwargs)
        finally:
            held.append(groups)
            _thread.start_new_thread(hold, (groups,))

    # This has the clean-up of the `init_process_group` that is under way in a persistent rank.
    initialising: list[contextlib.ExitStack] = []

    @wraps(c10d, "_new_process_group_helper")
    def _(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        # No interrupt can end the native wait for the peers. It would land just after, and drop the
        # group while they are still connecting to it.
        if initialising:
            initialising.pop().enter_context(interrupts.postponed())
        return original(*args, **kwargs)

    @wraps(c10d, "init_process_group")
    def _(
        original: Callable[..., object], backend: object = None, *args: object, **kwargs: object
    ) -> None:
        _check_devices(backend)
        while held:
            held.pop().clear()  # An old group's store would keep its port.
        _joining.clear()
        try:
            with contextlib.ExitStack() as at_end:
                if stopper := stops.current():
                    initialising.append(at_end)
                original(backend, *args, **kwargs)
                if stopper:
                    stopper.page.has_group = True
        except BaseException:
            with contextlib.suppress(IndexError, RuntimeError):
                _joining[0].add("left", 1)
            raise
        finally:
            _joining.clear()
            initialising.clear()

    for name in ("destroy_process_group", "init_process_group"):
        assign(distributed, name, getattr(c10d, name))


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _check_devices(backend: object) -> None:
    """Raise RuntimeError if NCCL would have more ranks than GPUs on this host.

    The check applies only where all ranks see the same devices. An engine, or the rank's own code,
    may give each rank one.
    """
    rank = roles.current
    if not isinstance(rank, roles.Rank) or rank.engine != "local":
        return
    if any(os.environ.get(name) != rank.first_variables.get(name) for name in _VISIBLE):
        return
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    # If the backend also names one for the CPU, or names none, NCCL may never be used.
    if str(backend).lower() in ("nccl", "cuda:nccl"):
        devices = sys.modules["torch"].cuda.device_count()
        if ranks > devices:
            raise RuntimeError(
                f"NCCL needs a GPU for each rank, but this host has {_counted(ranks, 'rank')} "
                f"and {_counted(devices, 'visible GPU')}. "
                'Use nprocs="gpu", or the "gloo" backend, whose ranks need none.'
            )


@needs("TCPStore PrefixStore torch.distributed.rendezvous:_create_c10d_store")
def adapt_for_rank(distributed: ModuleType) -> None:
    """Serve the launch's store from rank 0, and give each process group a prefix in it.

    The launch's variables promise a store that is served already, as torchrun's agent does.
    """
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    rank = roles.current
    # With etcd, or if it is told so, torchrun's agent serves no store.
    is_served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "False"
    if isinstance(rank, roles.Rank) and rank.listener is not None:
        options = {"wait_for_workers": False, "multi_tenant": True}
        # torch's version string compares as a version.
        if sys.modules["torch"].__version__ < "2.10":
            options["use_libuv"] = False  # In 2.7 the libuv server cannot take over a socket.
        rank.store = distributed.TCPStore(
            address, port, None, True, master_listen_fd=rank.listener, **options
        )

    @wraps(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store")
    def _(
        original: Callable[..., object],
        host: str,
        wanted: int,
        number: int,
        world: int,
        *args: object,
        **kwargs: object,
    ) -> Any:
        # Code written for mp.spawn chooses its own port, which nobody serves.
        if wanted != port or not is_served:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
            return original(host, wanted, number, world, *args, **kwargs)
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        store = original(host, wanted, number, world, *args, **kwargs)
        # A second group must not find the first one's addresses, and torchrun keeps its store
        # for a restart. A rank joins the first meeting that lacks it, and that nobody has left.
        for count in itertools.count():
            meeting = distributed.PrefixStore(f"xspawn/{attempt}/{world}/{count}", store)
            if meeting.add(f"rank {number}", 1) == 1 and meeting.add("left", 0) == 0:
                _joining[:] = [meeting]
                return meeting
