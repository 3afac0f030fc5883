"""What a named map's workers have really used, beyond what its recipe could foresee.

The job's folder has `uses/own.jsonl`, to which workers append a line for each use before they hand
in the result that depends on it (inside/witness.py). A line has the fields of `Use`. A map that
resumes has hard links to the earlier maps' files beside its own, as it has to their results.

A job's ranks may have only a copy of its folder. Their workers therefore append to a file of the
rank's, whose lines go to the supervisor with the results (inside/rank.py).
"""

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Literal

from xspawn._maps import recipe
from xspawn._maps.reach import Reach, own_names
from xspawn._ranks import fixed

# src/jobs/item_dealer.cpp spells this path too, so the two must change together.
FOLDER, OWN_FILE = "uses", "own.jsonl"
EVERY_NAME = "__dict__"
# The C library reads these variables, so no worker sees that happen.
_READ_BY_C = ("TZ", "TZDIR")


@dataclasses.dataclass
class Use:
    """One thing that an item has used.

    It is a look-up of a name in a module, the import of a local module, the reading of an
    environment variable, or a draw from a random generator that a worker keeps between items.
    """

    kind: Literal["lookup", "import", "variable", "draw"]
    name: str
    place: str = ""  # This is the module of a look-up, or the file of an import.
    # These entries have the same form as those of a Recipe.
    entries: dict[str, str] = dataclasses.field(default_factory=dict)
    # The settings of these packages also count as a part of the use.
    packages: list[str] = dataclasses.field(default_factory=list)


def _packages_of(modules: set[str]) -> list[str]:
    return sorted({name.partition(".")[0] for name in modules} - {"", "__main__", "xspawn"})


def reach_of_lookup(module: str, name: str) -> Reach:
    """Search from a module's attribute, or from all of them if the name is `EVERY_NAME`."""
    scope = getattr(sys.modules.get(module), "__dict__", {})
    names = own_names(scope) if name == EVERY_NAME else [name]
    title = name if module == "__main__" else f"{module}.{name}"
    return Reach({each: scope[each] for each in names if each in scope}, f"`{title}`")


def of_lookup(module: str, name: str, reached: Reach) -> Use:
    found = recipe.of_reach(reached, recipe.Libraries(with_state=False))
    entries = {**found.guesses, **found.entries}
    return Use("lookup", name, module, entries, _packages_of(reached.modules))


def of_import(name: str, path: str, source: bytes) -> Use:
    packages = _packages_of({name, *fixed.imported_by(source)})
    entries = {f"the module `{name}`": recipe.digest_of_source(source)}
    return Use("import", name, path, {**entries, **recipe.installations(packages)}, packages)


def own_file(folder: str) -> str:
    return os.path.join(folder, FOLDER, OWN_FILE)


def begin(path: str) -> None:
    """Make the empty file of uses, which a later map may link while this one runs."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).touch()


def append(path: str, use: Use) -> None:
    """Record a use. If the write fails, remove the file, so that no later map reuses results."""
    line = json.dumps(dataclasses.asdict(use)).encode() + b"\n"
    try:
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
            is_written = file.write(line) == len(line)
    except OSError:
        is_written = False
    if not is_written:
        with contextlib.suppress(OSError):
            os.remove(path)


def lines_from(path: str, offset: int) -> bytes | None:
    """Return the whole lines that a file has past an offset, or None if it has been removed."""
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            rest = file.read()
    except OSError:
        return None
    return rest[: rest.rfind(b"\n") + 1]


def files_to_hand_on(folder: str) -> dict[str, Path]:
    """Return a map's files of uses, by the names that they have in a map that resumes it."""
    found = {path.name: path for path in Path(folder, FOLDER).glob("*.jsonl")}
    if OWN_FILE in found:
        found[f"{os.path.basename(folder)}.jsonl"] = found.pop(OWN_FILE)
    return found


def read(folder: str) -> list[Use] | None:
    """Return each distinct use once, or None if the record is damaged."""
    if Path(folder, FOLDER).exists() and not os.path.exists(own_file(folder)):
        return None
    try:
        files = files_to_hand_on(folder).values()
        lines = {line for path in files for line in path.read_bytes().splitlines()}
        return [Use(**json.loads(line)) for line in sorted(lines)]
    except (OSError, ValueError, TypeError):
        return None


def _sources_now(name: str, path: str) -> list[bytes]:
    """Return the versions of a module that a worker might run now. A missing file is empty."""
    version = fixed.local_modules([name], may_import_any=False)[0].get(name)
    found = [bytes(version.source)] if version else []
    if not version or (version.path != path and os.path.exists(path)):
        try:
            found.append(Path(path).read_bytes())
        except OSError:
            found.append(b"")
    return found


class Checker:
    """A comparison of earlier maps' uses with the present state of this process."""

    def __init__(self, own: recipe.Recipe, libraries: recipe.Libraries) -> None:
        self._own, self._libraries = own, libraries
        self._known: dict[tuple[str, str, str], list[Use]] = {}

    def _now(self, use: Use) -> list[Use]:
        """Return what an earlier look-up or import would record if it happened now."""
        key = use.kind, use.name, use.place
        if key not in self._known:
            if use.kind == "lookup":
                reached = reach_of_lookup(use.place, use.name)
                self._known[key] = [of_lookup(use.place, use.name, reached)]
            else:
                sources = _sources_now(use.name, use.place)
                self._known[key] = [of_import(use.name, use.place, each) for each in sources]
        return self._known[key]

    def changes_since(self, earlier: recipe.Recipe, used: list[Use]) -> list[str]:
        """Return a phrase for each difference."""
        found: list[str] = []
        for use in used:
            if use.kind in ("lookup", "import"):
                for now in self._now(use):
                    found += recipe.changes_between(use.entries, now.entries)
        variables = {use.name for use in used if use.kind == "variable"}
        if earlier.variables:
            variables.update(_READ_BY_C)
        for name in sorted(variables):
            if earlier.variables.get(name) != self._own.variables.get(name):
                found.append(f"the environment variable {name} has changed")
        packages = {package for use in used for package in use.packages}
        for package in sorted(self._libraries.with_dependencies(packages)):
            before, after = (each.settings.get(package, {}) for each in (earlier, self._own))
            found += recipe.changes_between(before, after)
        return list(dict.fromkeys(found))
