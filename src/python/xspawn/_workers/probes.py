"""Asking workers where they are."""

import time

from xspawn._context import here

_PATIENCE = 0.5


def probe(ids: list[int]) -> None:
    """Return when the relay has the workers' answers, or has waited long enough for them."""
    here.tell("probe", ids=ids, by_signal=False)
    deadline = time.monotonic() + _PATIENCE
    while not here.ask("answered", ids=ids):
        if time.monotonic() > deadline:
            here.tell("probe", ids=ids, by_signal=True)
            time.sleep(0.1)
            return
        time.sleep(0.005)


def stacks(ids: list[int]) -> str:
    probe(ids)
    text: str = here.ask("sightings", ids=ids)
    return text
