"""The user's options: what `%xspawn config` has set, over those of src/base/options.hpp."""

import functools
import sys

from xspawn import _core

OPTIONS = _core.all_options()  # By name: whether it is a flag, and its meaning.

chosen: dict[str, int] = {}


@functools.cache
def _configured() -> _core.Options:
    return _core.Options(sys.prefix)


def find(name: str) -> tuple[int, str]:
    """The value, and where it comes from."""
    return (chosen[name], "%xspawn config") if name in chosen else _configured().find(name)


def get(name: str) -> int:
    value = find(name)[0]
    return bool(value) if OPTIONS[name][0] else value


def current() -> dict[str, int]:
    return {name: get(name) for name in OPTIONS}


def choose(name: str, text: str) -> None:
    chosen[name] = _core.parse_option(name, text, name)


def tell(relay: _core.RelayClient) -> None:
    relay.configure(bool(get("labels")), get("output_cap"), get("max_workers"))
