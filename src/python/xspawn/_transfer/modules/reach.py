"""The other modules that the import of a local module can get at.

Code gets at a module by spelling its name, in a statement or a string, or through another module
that does. A name that is spelled for another purpose only adds a module in vain.
"""

import functools
import types
from collections.abc import Iterable

from xspawn._base import imports, sources
from xspawn._transfer.model import paths


def _names_in(code: types.CodeType) -> set[str]:
    names = {part for name in code.co_names for part in name.split(".")}
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            names |= _names_in(constant)
        for text in constant if type(constant) is tuple else [constant]:
            if type(text) is str and (text == "*" or text.replace(".", "_").isidentifier()):
                names.update(text.split("."))
    return names


@functools.lru_cache(maxsize=4096)
def _names_of_version(module: str, digest: str) -> frozenset[str]:
    """Return the names that a local module spells. `digest` is only the cache's key."""
    try:
        names = _names_in(sources.code_of(sources.running_version(module)))
    except (SyntaxError, ValueError):  # Only a module that an import hook transforms has these.
        names = set()
    # A relative import reaches the packages above without their names.
    return frozenset([*names, *module.split(".")[:-1]])


def _names_of(module: str) -> frozenset[str]:
    return _names_of_version(module, sources.running_version(module).digest)


def _last_name(module: str) -> str:
    return module.rpartition(".")[2]


@functools.lru_cache(maxsize=1)
def _reach_of_versions(versions: tuple[tuple[str, str], ...]) -> dict[str, frozenset[str]]:
    """Map each local module to itself and the local modules that it can get at."""
    by_last_name: dict[str, list[str]] = {}
    for module, _ in versions:
        by_last_name.setdefault(_last_name(module), []).append(module)
    named = {module: _names_of(module) & by_last_name.keys() for module, _ in versions}
    found = {}
    for module in named:
        reached, pending = {module}, [module]
        while pending:
            names = named[pending.pop()]
            new = {each for name in names for each in by_last_name[name]} - reached
            reached |= new
            pending += new
        found[module] = frozenset(reached)
    return found


def _local_reach() -> dict[str, frozenset[str]]:
    names = sources.running_names()
    return _reach_of_versions(tuple((n, sources.running_version(n).digest) for n in names))


def among(modules: Iterable[str]) -> dict[str, list[str]]:
    """Map each local module to those of these modules that its import can get at."""
    local_reach = _local_reach()
    found: dict[str, list[str]] = {importer: [] for importer in local_reach}
    names = {importer: _names_of(importer) for importer in local_reach}
    for module in sorted(modules) if local_reach else ():
        is_users = imports.is_users_module(module)
        name = _last_name(module) if is_users else paths.package_of(module)
        ways = {importer for importer, spelled in names.items() if name in spelled}
        for importer, reached in local_reach.items():
            if module != importer and (module == "builtins" or not ways.isdisjoint(reached)):
                found[importer].append(module)
    return found


def spelling(name: object) -> list[str]:
    """List the local modules that spell a name themselves, or have a star import."""
    return [each for each in sources.running_names() if {name, "*"} & _names_of(each)]
