"""The base of the kinds whose bindings are entries of an object's `__dict__`."""

from typing import Any

from xspawn._transfer.model.registry import ABSENT, Kind


def store(mapping: dict[str, object], name: str, value: object) -> None:
    """Set an entry of a dict, or remove it if the value is ABSENT."""
    if value is ABSENT:
        mapping.pop(name, None)
    else:
        mapping[name] = value


class WithAttributes(Kind):
    """A kind whose bindings are the object's attributes, except those that its recipe makes."""

    made_anew: tuple[str, ...] = ()

    def names(self, obj: Any) -> list[str]:
        return [name for name in getattr(obj, "__dict__", ()) if name not in self.made_anew]

    def read(self, obj: Any, name: str) -> object:
        return vars(obj).get(name, ABSENT)

    def write(self, obj: Any, name: str, value: object) -> None:
        store(vars(obj), name, value)
