"""The user's options. Each comes from `%xspawn config`, else XSPAWN_<NAME>, else its default."""

import os
from typing import NamedTuple


class Option(NamedTuple):
    default: int
    meaning: str


OPTIONS = {
    "warm": Option(True, "fork workers from a clean template that has imported your libraries"),
    "warm_idle": Option(300, "seconds after which an unused template is released"),
    "labels": Option(True, "label each line where several workers speak"),
    "output_cap": Option(2_500_000, "bytes of worker output that a cell shows"),
    "max_workers": Option(max(256, 4 * (os.cpu_count() or 1)), "live workers, at any depth"),
}
_SWITCH = {"1": True, "on": True, "true": True, "0": False, "off": False, "false": False}

chosen: dict[str, int] = {}


def _parse(name: str, text: str, source: str) -> int:
    if isinstance(OPTIONS[name].default, bool):
        if text.lower() not in _SWITCH:
            raise ValueError(f"{source} must be 0 or 1, not {text!r}")
        return _SWITCH[text.lower()]
    if not text.isdecimal() or not 0 < int(text) < 2**40:
        raise ValueError(f"{source} must be a positive whole number, not {text!r}")
    return int(text)


def get(name: str) -> int:
    if name in chosen:
        return chosen[name]
    variable = f"XSPAWN_{name.upper()}"
    text = os.environ.get(variable)
    return _parse(name, text, variable) if text else OPTIONS[name].default


def current() -> dict[str, int]:
    return {name: get(name) for name in OPTIONS}


def choose(name: str, text: str) -> None:
    if name not in OPTIONS:
        raise ValueError(f"there is no option {name!r}; there are {', '.join(OPTIONS)}")
    chosen[name] = _parse(name, text, name)
