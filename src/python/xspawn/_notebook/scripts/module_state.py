"""Reading the state of libraries, in the notebook and in the check alike."""

import re
import sys
from typing import Any, NamedTuple

from xspawn._base import imports
from xspawn._notebook.scripts import values
from xspawn._transfer.model import paths, registry
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import binding_names, table
from xspawn._transfer.modules.watch import Watch

# Of the table's settings, a script must have these as the notebook does. The others differ between
# a kernel and a plain process, or are compared in another way.
_COMPARED = ("numpy", "pandas", "torch", "decimal", "csv", "digits of an int")
_NOT_COMPARED = ("seed", "operators", "callback", "sharing strategy")


class PlacePath(NamedTuple):
    """The path to a place: something inside a module that has changed since its import."""

    module: str
    steps: paths.Steps

    def read(self) -> Any:
        """Return the value that this process has there, or ABSENT."""
        obj: object = sys.modules.get(self.module, ABSENT)
        try:
            for step in self.steps:
                if obj is ABSENT:
                    break
                obj = paths.read(obj, *step)
        except Exception:  # A property may raise anything.
            return ABSENT
        return obj

    def literal(self) -> str | None:
        found = values.literal(self.read(), None)
        return found.text if found else None


def settings() -> dict[str, str]:
    """Return the compared settings of the libraries that are imported, each as text."""
    found = {}
    for name in table.TABLE:
        if name.startswith(_COMPARED) and not any(word in name for word in _NOT_COMPARED):
            value = table.read(name)
            if name == "pandas options" and value is not ABSENT:
                value = {key: each for key, each in value.items() if not callable(each)}
            if name == "numpy print options" and value is not ABSENT:
                value = {**value, "formatter": sorted(value["formatter"] or ())}
            if value is not ABSENT:
                found[name] = repr(value)
    return found


def glance(places: list[PlacePath]) -> list[object]:
    """Return objects that stay the very same for as long as nothing changes in these places."""
    seen: list[object] = []
    for value in (place.read() for place in places):
        seen.append(value)
        if issubclass(type(value), dict):
            seen += [*dict.keys(value), *dict.values(value)]
        elif type(value) in (list, set):
            seen += value
    return seen


class ChangedPlaces:
    """What the notebook's cells have changed inside modules, according to its ledger."""

    def __init__(self, watch: Watch) -> None:
        with registry.lock:
            watch.hand_over(exact=True)
            bindings = watch.ledger.bindings()
            listing = [
                (title, getattr(site, "cell", site)) for title, site in watch.ledger.listing()
            ]
            watch.ledger.release()
        self.titles = [title for title, _ in listing]
        # The places that look like a library's caches are left out.
        self.places: list[PlacePath] = []
        # This maps each package to the cells that have changed its places.
        self.cells: dict[str, set[str]] = {}
        for name, payload in bindings.items():
            parsed = binding_names.parse(name)
            if parsed.sort is not binding_names.Sort.PLACE or type(payload) is not tuple:
                continue
            module = parsed.module
            steps, _how, _content, _serial = payload
            if not values.is_plain(steps):
                continue
            title = paths.title(module, steps)
            if imports.is_local(sys.modules.get(module)) or not re.search("(?i)cach|memo", title):
                self.places.append(PlacePath(module, steps))
                cells = self.cells.setdefault(module.partition(".")[0], set())
                cells.update(str(cell) for each, cell in listing if each.startswith(title))

    def differing(self, theirs: list[str | None], packages: set[str]) -> list[str]:
        """Return the public, plain places of these installed packages that the script leaves unset.

        `theirs` has the check's literal for each place.
        """
        found = []
        for place, literal in zip(self.places, theirs, strict=True):
            title = paths.title(*place)
            if place.module.partition(".")[0] not in packages or "._" in title:
                continue
            is_installed = not imports.is_local(sys.modules.get(place.module))
            if is_installed and literal is not None and place.literal() not in (None, literal):
                found.append(title)
        return found
