"""What a process keeps for its clean workers: its starter, and the modules to warm."""

import atexit
import functools
import importlib.util
import os
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

from xspawn import _core
from xspawn._base import imports, loading, options, roles
from xspawn._os.this import system
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.modules import staging, watch
from xspawn._transfer.send.snapshot import Snapshot
from xspawn._workers import learned

_BOOT = "__import__('importlib').import_module('xspawn._programs.worker').main()"
# A package whose import takes more than so many seconds is worth a template.
_WORTH_A_TEMPLATE = 0.3
# Importing these modules has an effect: they start a runtime, open a window or belong to a
# terminal.
_NEVER_WARM = ("mpi4py.MPI", "antigravity", "this", "readline", "rlcompleter", "__main__")
_IN_EVERY_RANK = (
    "xspawn._ranks.group",
    "xspawn._ranks.inside.rank",
    "xspawn._adapters.inside.optimizers",
)
# Native code reads variables with these prefixes as it is loaded.
READ_AT_IMPORT = (
    *("OMP_", "MKL_", "OPENBLAS_", "GOTO_", "KMP_", "NUMEXPR_", "NUMBA_", "NPY_", "POLARS_"),
    *("TORCH_", "PYTORCH_", "TF_", "JAX_", "XLA_", "KERAS_", "HF_", "TQDM_", "MPLBACKEND"),
)


def _hash_seed() -> str:
    """Return this process's hash seed if it is known, or else a random one for all its workers."""
    given = str(sys._xoptions.get("xspawn_hash_seed") or os.environ.get("PYTHONHASHSEED"))
    return given if given.isdigit() else str(int.from_bytes(os.urandom(4)) or 1)


HASH_SEED = {"PYTHONHASHSEED": _hash_seed()}


def program() -> str:
    """Return the path of the interpreter that workers run."""
    spawn = sys.modules.get("multiprocessing.spawn")
    return os.fsdecode(spawn.get_executable() if spawn else sys.executable)


def _stages_variable(environment: dict[str, str], replaces_fork: bool) -> dict[str, str]:
    """Return the variable that tells a worker what the notebook's imports saw; see stages.py."""
    if watch.current is None:
        return staging.to_hand_on()
    tracking = watch.current.tracking
    set_by_imports = tracking.variables_from_imports.items()
    ignored = {name for name, value in set_by_imports if environment.get(name) == value}
    ignored.update(_core.thread_variables(options.get("threads")))
    folder, present = roles.current.workspace["folder"], environment if replaces_fork else None
    return tracking.stages.variables(folder, present, ignored) or staging.to_hand_on()


class Conditions(TypedDict):
    """What a worker and its template must share."""

    command: list[str]
    variables: dict[str, str]
    varying: list[str]  # A worker may differ from its template in these variables.
    search_path: list[str]


class Birth(NamedTuple):
    """The state in which a worker began, and in which the template that it forked still is."""

    variables: dict[str, str]
    packages: set[str]


class Spawner:
    """The starter of one process's clean workers, and the plan for its templates."""

    def __init__(self) -> None:
        self.starter = _core.Starter()
        self._modules: dict[str, None] = {}
        self._learned = 0
        self._recalled: set[str] = set()
        self._offered: dict[str, list[weakref.ref[PackedValue]]] = {}
        self.last_why_cold = ""
        self._cold_since: float | None = None
        self._wants_warming = False
        self._warmed_for: Conditions | None = None
        # Ranks have variables that libraries read at import, and so a template of their own.
        self._rank_variables: dict[str, str] = {}
        # These are the sorts of template that were used since the last warming. A template that
        # nobody has used is not worth a processor.
        self._used: set[str] = set()
        # Whether the next worker that is not a rank is expected to take the place of a fork.
        self.replaces_forks = False
        self._birth: Birth | None = None
        self._starts_as_at_birth = False

    def note_birth(self, packages: set[str]) -> None:
        """Record the state of a worker that has forked a template, before any user code runs.

        `packages` are those that the template has imported.
        """
        self._birth = Birth(_core.environment(), packages)

    def in_place_of_fork(self, wanted: Conditions, packages: set[str]) -> Conditions:
        """Return the conditions for a worker that would be a fork, if a fork were safe.

        A fork has the modules as its owner imported them, whatever variables the owner has set
        since. So has the owner's first template, and the worker gets those variables afterwards.
        """
        self._starts_as_at_birth = False
        if self._birth is None or is_slow_to_import(packages - self._birth.packages):
            return wanted
        at_birth = self.conditions(inherited=self._birth.variables)
        names = at_birth["variables"].keys() | wanted["variables"].keys()
        self._starts_as_at_birth = any(
            at_birth["variables"].get(name) != wanted["variables"].get(name)
            for name in names
            if not _core.is_read_late(name)
        )
        if not self._starts_as_at_birth:
            return wanted
        return {**wanted, "variables": at_birth["variables"]}

    def offer(self, taken: Snapshot) -> tuple[str, str]:
        """Return the key and path of a snapshot's values for a template, or two empty strings."""
        if not taken.for_templates:
            return "", ""
        digests = [(key, packed.digest) for key, packed in taken.for_templates.items()]
        key = _core.digest(repr(digests).encode())
        self._offered[key] = [weakref.ref(packed) for packed in taken.for_templates.values()]
        self.release_values()
        return key, taken.path

    def release_values(self) -> None:
        """End the templates whose values this process no longer has."""
        if gone := [key for key, each in self._offered.items() if not all(r() for r in each)]:
            self._offered = {key: each for key, each in self._offered.items() if key not in gone}
            self.starter.keep_values(set(self._offered))

    def note_rank_variables(self, variables: dict[str, str]) -> None:
        """Note the variables of a launch's ranks, so that they get a template of their own."""
        alike = {name: "" if _core.is_read_late(name) else v for name, v in variables.items()}
        self._wants_warming |= alike != self._rank_variables
        self._rank_variables = alike

    @property
    def expects_ranks(self) -> bool:
        return bool(self._rank_variables)

    def assume_first_launch(self) -> None:
        """Prepare for a first launch, assuming several ranks and no variables of its own."""
        if not self._rank_variables:
            self.warm_unimported(_IN_EVERY_RANK)
            inherited = {**_core.thread_variables(options.get("threads")), **_core.environment()}
            self.note_rank_variables(_core.rank_variables(0, 2, 0, "", 0, 0, inherited))

    def conditions(
        self, further: dict[str, str] | None = None, inherited: dict[str, str] | None = None
    ) -> Conditions:
        """Return the command, variables and search path that a worker and its template must share.

        `further` adds a rank's variables, and `inherited` takes the place of this process's
        environment.
        """
        python, for_start = system.interpreter(program())
        flags = [flag for flag in subprocess._args_from_interpreter_flags() if flag != "-P"]  # type: ignore[attr-defined]
        if roles.FOR_NOTEBOOK in flags:  # Python 3.14 hands on every -X option.
            at = flags.index(roles.FOR_NOTEBOOK)
            del flags[at - 1 : at + 1]
        if roles.is_for_notebook():
            flags += ["-X", roles.FOR_NOTEBOOK]
        environment = _core.environment() if inherited is None else inherited
        variables = {
            **_core.thread_variables(options.get("threads")),
            **environment,
            **_stages_variable(environment, self.replaces_forks and not further),
            **HASH_SEED,
            **for_start,
            **(further or {}),
            _core.SESSION_VARIABLE: roles.current.workspace["id"],
        }
        return {
            "command": [python, *flags, "-P", "-c", _BOOT],
            "variables": variables,
            "varying": [name for name in further or () if _core.is_read_late(name)],
            "search_path": [
                os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)
            ],
        }

    def warm_imported(self, modules: Iterable[str]) -> None:
        """Have templates import these modules, if they are installed libraries."""
        for name in modules:
            if name not in self._modules and imports.is_installed(name):
                self._add(name)

    def warm_unimported(self, modules: Iterable[str]) -> None:
        """Have templates import these installed modules, which this process has yet to import."""
        is_installed = functools.cache(_is_installed)
        for name in modules:
            if is_installed(name.partition(".")[0]):
                self._add(name)

    def await_template(self, conditions: Conditions, packages: set[str]) -> None:
        """Wait for a template, while that is likely to be quicker than importing in each worker."""
        if is_slow_to_import(packages):
            deadline = time.monotonic() + 2 * max(loading.seconds.get(p, 0) for p in packages)
            while (
                self.starter.is_worth_awaiting(conditions, packages) and time.monotonic() < deadline
            ):
                time.sleep(0.005)

    def coming_packages(self, conditions: Conditions) -> set[str]:
        """Return the slow packages that a template lacks now, but will have for a later worker."""
        slow = (package for package in list(loading.seconds) if is_slow_to_import({package}))
        return {each for each in slow if self.starter.is_worth_awaiting(conditions, {each})}

    def _add(self, name: str) -> None:
        if not name.endswith(".__main__") and name not in _NEVER_WARM and name not in self._modules:
            self._modules[name] = None
            self._wants_warming = True

    def want_remembered(self, packages: Iterable[str]) -> None:
        """Have templates import what earlier kernels' workers needed from these packages."""
        for package in {*packages} - self._recalled:
            self._recalled.add(package)
            self.warm_unimported(learned.recall(package))

    def note_start(self, why_cold: str, is_rank: bool = False) -> None:
        """Note a worker's start, and warm a template if starts have been cold for two seconds.

        A template is not started beside the first cold workers, which it would slow down.
        """
        self._wants_warming = True
        self._used.add("ranks" if is_rank else "plain")
        self.last_why_cold = why_cold
        # The template from birth has gone, or does not fit.
        if why_cold and self._starts_as_at_birth:
            self._birth, self._starts_as_at_birth = None, False
        if not why_cold:
            self._cold_since = None
        elif self._cold_since is None:
            self._cold_since = time.monotonic()
        elif time.monotonic() - self._cold_since > 2:
            self.warm()

    def warm(self, is_early: bool = False) -> None:
        """Bring the templates up to date in the background, if there has been any use for one.

        An early template competes with the notebook for processors, so no more than one is made.
        """
        # Where each template yields only one worker, only the host keeps templates, which bounds
        # their memory.
        if not options.get("warm") or not (_core.can_adopt() or roles.is_host()):
            self.starter.release()
            return
        # The template from birth must import nothing under its old variables.
        if self._starts_as_at_birth:
            return
        known = self._learned  # Any thread that reaps a worker may be here too.
        new = roles.current.relay.learned(known)
        self._learned = known + len(new)
        for name in new:
            self._add(name)
        if new and roles.is_host():
            learned.remember(new)
        conditions = self.conditions()
        has_template = bool(self.starter.describe()["templates"])
        if self._wants_warming or (has_template and conditions != self._warmed_for):
            limits = options.get("warm_idle"), options.get("warm_memory")
            sorts = self._used  # If no sort of worker has been used yet, both sorts are warmed.
            if not sorts and is_early and self._rank_variables:
                sorts = {"ranks"}
            for sort, further in (("plain", {}), ("ranks", self._rank_variables)):
                if not sorts or sort in sorts:
                    wanted = self.conditions(further) if further else conditions
                    for name in wanted["varying"]:
                        del wanted["variables"][name]
                    self.starter.warm(wanted, list(self._modules), *limits)
            self._used.clear()
        self._wants_warming, self._warmed_for = is_early and self.expects_ranks, conditions
        if not all(each["ready"] for each in self.starter.describe()["templates"]):
            self._warmed_for = None  # Only a ready template shows what it was made for.


def _is_installed(package: str) -> bool:
    """Tell whether a package is an installed library, without importing it."""
    if package in sys.modules:
        return imports.is_installed(package)
    origin = getattr(importlib.util.find_spec(package), "origin", None)
    return origin is not None and not imports.is_local_file(origin)


def is_slow_to_import(packages: set[str]) -> bool:
    return any(loading.seconds.get(package, 0) > _WORTH_A_TEMPLATE for package in packages)


def why_cold(taken: Snapshot) -> str:
    """Return why a snapshot's code must not run in a template's worker, or an empty string."""
    for name in sorted(name for name in taken.variables if not _core.is_read_late(name)):
        if name.startswith(READ_AT_IMPORT):
            return f"its code sets {name}, which libraries read when they are imported"
        if taken.late_imports:
            return f"its code sets {name or 'a variable'} and imports {taken.late_imports[0]}"
    return ""


# This is a list so that two threads which both make a spawner still agree on the first.
_current: list[Spawner] = []
system.after_fork(_current.clear)


def current() -> Spawner:
    if not _current:
        _current.append(Spawner())
    return _current[0]


def existing() -> Spawner | None:
    return _current[0] if _current else None


@atexit.register
def release() -> None:
    if _current:
        _current[0].starter.release()
