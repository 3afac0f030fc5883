"""The other modules that the import of a local module can get at.

Code gets at a module by spelling its name, in a statement or a string, or through another module
that does. A name that is spelled for another purpose only adds a module in vain. A module or
container that code is handed through a registry is not found, and so shows its present content.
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


@functools.lru_cache(maxsize=2)
def _among(versions: tuple[tuple[str, str], ...], modules: frozenset[str]) -> dict[str, list[str]]:
    names = {module: _names_of_version(module, digest) for module, digest in versions}

    @functools.cache
    def spellers(name: str) -> set[str]:
        return {module for module, spelled in names.items() if name in spelled}

    @functools.cache
    def reaching(name: str) -> set[str]:
        found, pending = set(spellers(name)), list(spellers(name))
        while pending:
            new = spellers(_last_name(pending.pop())) - found
            found |= new
            pending += new
        return found

    reach: dict[str, list[str]] = {}
    for module in sorted(modules):
        name = _last_name(module) if imports.is_users_module(module) else paths.package_of(module)
        for importer in sorted(names if module == "builtins" else reaching(name)):
            if importer != module:
                reach.setdefault(importer, []).append(module)
    return reach


def among(modules: Iterable[str]) -> dict[str, list[str]]:
    """Map each local module to those of these modules that its import can get at, if any."""
    versions = [(name, sources.running_version(name).digest) for name in sources.running_names()]
    return _among(tuple(versions), frozenset(modules)) if versions else {}


def spelling(name: object) -> list[str]:
    """List the local modules that spell a name themselves, or have a star import."""
    return [each for each in sources.running_names() if {name, "*"} & _names_of(each)]


def spelling_outright(name: str) -> frozenset[str]:
    """Return the local modules whose source has a name. It is quick if none has changed."""
    return _having_in_source(name.encode(), sources.generation)


@functools.lru_cache(maxsize=4)
def _having_in_source(name: bytes, generation: int) -> frozenset[str]:
    versions = ((each, sources.running_version(each)) for each in sources.running_names())
    return frozenset(each for each, version in versions if name in bytes(version.source))
