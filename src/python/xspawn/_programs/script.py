"""Giving a process a relay, when it first launches ranks or attaches a job."""

from xspawn import _adapters, _core
from xspawn._base import loading, roles
from xspawn._workers import prompts


def ensure_relay() -> None:
    """Give this process a relay, if it has none yet.

    IPython gets the extension. A plain script gets a relay that writes to the script's own streams,
    and its multiprocessing is left as it is.
    """
    roles.join_shell()
    if type(roles.current) is roles.Role:
        _core.remove_abandoned()
        script = roles.Script(_core.Relay())
        roles.current = script
        script.loop.begin_cell()
        loading.install()  # This hook notes the versions of local modules.
        _adapters.install(_adapters.EVERYWHERE)
        prompts.attend(script.relay, lambda cell: True)
