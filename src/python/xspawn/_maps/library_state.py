"""The state that the notebook has set in the libraries that a map uses; see _transfer/modules/."""

import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

from xspawn._transfer.model import paths, registry
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import table, watch
from xspawn._transfer.modules.places import Place, is_equal
from xspawn._transfer.values.generators import Seeding

# These settings decide what is logged or shown, or how a process runs, but no result.
_WITHOUT_EFFECT = frozenset(
    [
        *("logging.disable", "logging.captureWarnings", "logging level names"),
        *("libraries' log levels", "inline figures", "dead definitions", "sys.modules"),
        *("recursion limit", "socket timeout", "torch sharing strategy"),
        *("matplotlib back end", "traceback limit"),
    ]
)
_FILTERS = "warning filters"
# Any code depends on these, whether or not it names their modules.
_USED_BY_ALL = frozenset(["builtins", "sys", "locale", "codecs"])
# The tracker reads a getter only from its setter's first call on, so the entry could never return
# to what it was before that call. These getters are left to the table, which has the same settings
# with their defaults.
_IN_TABLE = frozenset(["numpy.geterr()", "numpy.get_printoptions()", "torch.get_default_dtype()"])
# A library fills these places on their first use, from what it has anyway.
_FILLED_ON_FIRST_USE = re.compile(
    r"matplotlib\.colors\._colors_full_map\.cache\b.*"
    r"|matplotlib\.path\.Path\._unit_(rectangle|circle|circle_righthalf|regular_\w+)\b.*"
    r"|PIL\.Image\._initialized"
    # traitlets replaces the name of a trait's class by the class.
    r"|.*\._traits\['log'\]\.klass"
)
_USUAL_PRINT_OPTIONS = {
    **{"edgeitems": 3, "threshold": 1000, "floatmode": "maxprec", "precision": 8, "sign": "-"},
    **{"suppress": False, "linewidth": 75, "nanstr": "nan", "infstr": "inf"},
    **{"formatter": None, "legacy": False},
}


class LibraryChange(NamedTuple):
    """One setting or place in a library that differs from what a new process has."""

    package: str
    title: str
    value: object
    is_setting: bool  # This is true for an entry of the table of settings.
    is_certain: bool = True  # An uncertain change may be a mere effect of importing some module.


def _differing_value(name: str) -> object:
    """Return a setting's value, or ABSENT if it is what a new process has."""
    value, default = table.read(name), table.TABLE[name].default
    if value is ABSENT:
        return ABSENT
    if name == "numpy print options":
        default = _USUAL_PRINT_OPTIONS
    elif isinstance(value, Seeding):
        return value.state
    return ABSENT if is_equal(value, default) else value


def _raising_filters() -> Iterator[LibraryChange]:
    """Yield the warning filters that raise, each under the package of its category.

    Only a filter that raises can change a result, and only where its category is in use.
    """
    filters = table.read(_FILTERS)
    if filters is ABSENT:
        return
    for each in filters:
        action, _, category, *_ = each
        if action == "error":
            module = category[0] if isinstance(category, tuple) else "builtins"
            yield LibraryChange(paths.package_of(module), f"the setting '{_FILTERS}'", each, True)


def _settings() -> Iterator[LibraryChange]:
    yield from _raising_filters()
    for name in sorted(table.TABLE.keys() - _WITHOUT_EFFECT - {_FILTERS}):
        if (value := _differing_value(name)) is not ABSENT:
            yield LibraryChange(table.package_of(name), f"the setting '{name}'", value, True)


def _is_derived(place: Place) -> bool:
    """Tell whether a place holds only what a worker would work out for itself."""
    # By caching its results, a function declares that they can be computed again.
    if place.how in ("cached", "count") or place.is_undone:
        return True
    if _FILLED_ON_FIRST_USE.fullmatch(place.title):
        return True
    # scikit-learn marks the constraints on a class's parameters when it first checks them.
    return paths.package_of(place.module) == "sklearn" and "._parameter_constraints[" in place.title


def _is_certain(place: Place) -> bool:
    """Tell whether a place surely holds a change that the notebook has made.

    The tracker cannot tell whether an opaque object has changed, and so always lists it. A library
    that has stored only modules has merely imported them late, as pandas does with matplotlib.
    """
    if place.how in ("weak", "frozen"):  # These depend on which objects happen to be alive.
        return False
    if not place.is_tracked:
        if place.how != "whole":
            return place.how == "accessors"
        # A value without a length is a random generator, which is listed only once it is seeded.
        [copy] = place.content
        return not hasattr(type(copy), "__len__")
    if place.how != "items":
        return True
    removed_count, *keys_and_values = place.content
    if removed_count != 0:
        return True
    values = keys_and_values[1::2]
    return not values or not all(isinstance(value, types.ModuleType) for value in values)


def _places() -> Iterator[LibraryChange]:
    if watch.current is None:
        return
    with registry.lock:
        watch.current.hand_over(exact=True)
        places = [place for _, place in watch.current.ledger.named_places()]
    for place in places:
        if not _is_derived(place) and place.title not in _IN_TABLE:
            package, value = paths.package_of(place.module), (place.how, place.content)
            yield LibraryChange(package, f"`{place.title}`", value, False, _is_certain(place))


def _packages_used_by(package: str) -> set[str]:
    """Return the packages whose names the imported modules of this one hold."""
    return {
        paths.package_of(paths.home_of(value))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
        for value in list(getattr(module, "__dict__", {}).values())
    }


class LibraryState:
    """The changes in all libraries, which are read once, when they are first needed."""

    def __init__(self) -> None:
        self._used_by = functools.cache(_packages_used_by)

    @functools.cached_property
    def changes(self) -> list[LibraryChange]:
        return [*_settings(), *_places()]

    def with_dependencies(self, packages: set[str]) -> set[str]:
        """Return these packages and all that they use, directly or indirectly."""
        found, pending = set(packages), sorted(packages)
        while pending:
            package = pending.pop()
            if package not in sys.stdlib_module_names:
                new = self._used_by(package) - found - {"", "__main__", "xspawn"}
                found |= new
                pending += new
        return found

    def concerning(self, packages: set[str]) -> Iterator[LibraryChange]:
        """Yield the changes in these packages or those that they use."""
        direct = packages | _USED_BY_ALL
        dependencies = functools.cache(lambda: self.with_dependencies(packages))
        for change in self.changes:
            # Every library adds to the standard library's registries, for its own use.
            may_be_indirect = change.is_setting or change.package not in sys.stdlib_module_names
            if change.package in direct or (may_be_indirect and change.package in dependencies()):
                yield change
