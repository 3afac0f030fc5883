"""Asking workers where they are."""

import time

from xspawn._base import roles

_PATIENCE = 0.5


def probe(ids: list[int]) -> None:
    """Return when the relay has the workers' answers, or has waited long enough for them."""
    relay = roles.current.relay
    relay.probe(ids, False)
    deadline = time.monotonic() + _PATIENCE
    while not relay.answered(ids):
        if time.monotonic() > deadline:
            relay.probe(ids, True)
            time.sleep(0.1)
            return
        time.sleep(0.005)


def stacks(ids: list[int], brief: bool = False) -> str:
    """Return the workers' stacks. With `brief`, a rank that makes progress gets one frame."""
    probe(ids)
    return roles.current.relay.stacks(ids, brief)
