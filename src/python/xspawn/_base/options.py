"""The user's options. Values from `%xspawn config` override those of src/base/options.hpp."""

import functools
import sys

from xspawn import _core

# This maps each option's name to whether it is a flag, and to its description.
OPTIONS = _core.all_options()

chosen: dict[str, int] = {}


@functools.cache
def _configured() -> _core.Options:
    return _core.Options(sys.prefix)


def find(name: str) -> tuple[int, str]:
    """Return an option's value, and a description of where that value was set."""
    return (chosen[name], "%xspawn config") if name in chosen else _configured().find(name)


def get(name: str) -> int:
    value, _ = find(name)
    is_flag, _ = OPTIONS[name]
    return bool(value) if is_flag else value


def current() -> dict[str, int]:
    return {name: get(name) for name in OPTIONS}


def choose(name: str, text: str) -> None:
    """Set an option in this process, from the text that the user has typed."""
    chosen[name] = _core.parse_option(name, text, name)


def tell(relay: _core.RelayClient) -> None:
    """Pass on to the relay the options that it enforces."""
    relay.configure(bool(get("labels")), get("output_cap"), get("max_workers"))
