"""The check's process. It runs a script a statement at a time, and reports on each.

It reads a pickled `Request` from its input, and writes pickled events to its output: a line number
before each statement, a `Report` after it, and at last the `Findings`.
"""

import ast
import importlib
import linecache
import operator
import os
import pickle
import sys
import types
from dataclasses import dataclass, field
from typing import IO

from xspawn import _core
from xspawn._notebook.scripts import guard, module_state
from xspawn._transfer import digests
from xspawn._transfer.digests import Digest, Digester, Target


@dataclass
class Request:
    """A script to check, and what to report about it."""

    text: str
    path: str  # The script will be written to this path.
    folder_constant: str  # This global of the script names the folder of its saved files.
    draft_folder: str  # The saved files are in this folder during the check.
    # The values to compare. A definition has the names of its data attributes.
    targets: dict[Target, frozenset[str] | None]
    named: list[str]  # These globals hold definitions.
    words: frozenset[str]  # The digests need all the words in the notebook's cells.
    places: list[module_state.PlacePath]
    setting_lines: set[int]  # The check tells whether these statements change a library's state.
    first_own_line: int  # The lines before this one only import installed libraries.
    # The script's last `calls` statements start the work, so the check does not run them.
    calls: int
    hash_seed: str | None  # The notebook's PYTHONHASHSEED, for code that copies the environment.
    uses_cuda: bool


@dataclass
class Report:
    """What happened in one statement."""

    error: str = ""  # The statement raised this exception.
    effect: str = ""  # The statement tried to have this side effect.
    chance: str = ""  # This says why the statement may give another result when it runs again.
    has_set_something: bool = False
    files_read: list[str] = field(default_factory=list)


@dataclass
class Findings:
    """The state of the check's process after the script's last statement."""

    contents: dict[Target, str]  # The digest of each value that the script has made.
    sharing: dict[Target, list[tuple[int, Target, int]]]
    settings: dict[str, str]
    # This has a literal for each of the request's places, or None where there is none.
    places: list[str | None]
    generators: dict[str, object]


def _run(node: ast.stmt, flags: int, request: Request, scope: dict[str, object]) -> str:
    """Run one statement, and return a description of its exception, or ""."""
    try:
        code = compile(ast.Module([node], []), request.path, "exec", flags, dont_inherit=True)
        exec(code, scope)
    except BaseException as error:  # The statement may call sys.exit.
        return f"{type(error).__name__}: {error}"[:300]
    return ""


def _findings(request: Request, scope: dict[str, object]) -> Findings:
    named = {id(scope[name]): name for name in request.named if digests.home_of(scope.get(name))}
    digester = Digester(named, request.words)
    found: dict[Target, Digest] = {}
    for target, slots in request.targets.items():
        try:
            found[target] = digester.of(target.read(scope), str(target), slots)
        except Exception:  # The statements have not made this value.
            continue
    return Findings(
        {target: digest.content for target, digest in found.items()},
        digests.sharing(found),
        module_state.settings(),
        [place.literal() for place in request.places],
        guard.generator_states(),
    )


def _check_script(request: Request, events: IO[bytes]) -> None:
    def tell(event: object) -> None:
        pickle.dump(event, events)
        events.flush()

    script = sys.modules["__main__"] = types.ModuleType("__main__")
    scope = vars(script)
    scope["__file__"] = request.path
    sys.argv = [request.path]
    sys.path.insert(0, os.path.dirname(request.path))
    linecache.cache[request.path] = 0, None, request.text.splitlines(True), request.path
    flags, is_confined = 0, False
    watcher = guard.Guard()
    for node in ast.parse(request.text).body[: -request.calls]:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            features = importlib.import_module("__future__")
            flags |= sum({getattr(features, each.name).compiler_flag for each in node.names})
        if node.lineno >= request.first_own_line and not is_confined:
            if request.uses_cuda:  # The driver cannot start once the process is confined.
                _core.count_cuda_devices()
            _core.confine()
            is_confined = True
        tell(node.lineno)
        is_setting = node.lineno in request.setting_lines
        settings = module_state.settings() if is_setting else {}
        before = module_state.glance(request.places) if is_setting else []
        watcher.begin()
        error = _run(node, flags, request, scope)
        watcher.end()
        report = Report(error, watcher.effect, watcher.chance, files_read=watcher.files_read)
        if is_setting:
            after = module_state.glance(request.places)
            is_same = len(before) == len(after) and all(map(operator.is_, before, after))
            report.has_set_something = not is_same or settings != module_state.settings()
        if request.folder_constant in scope:
            scope[request.folder_constant] = type(scope[request.folder_constant])(
                request.draft_folder
            )
        tell(report)
    watcher.begin()  # Comparing runs the values' hooks for pickle, and may import local modules.
    tell(_findings(request, scope))


def main() -> None:
    """Run the check. The script's own output and input go to the null device."""
    request = pickle.load(sys.stdin.buffer)
    events = os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    if request.hash_seed is None:
        del os.environ["PYTHONHASHSEED"]
    else:
        os.environ["PYTHONHASHSEED"] = request.hash_seed
    _check_script(request, events)
    os._exit(0)  # The script's exit handlers and threads are not to run.
