"""When a notebook gets a template, and what that imports."""

import ast
import sys
import time
from collections.abc import Iterable

from xspawn._base import notices, roles
from xspawn._notebook.history import History
from xspawn._workers import spawner

# A notebook that imports one of these is likely to start workers.
_SIGNS = ("multiprocessing", "torch", "joblib", "sklearn", "concurrent.futures.ProcessPoolExecutor")
_CHANGES = ("environ", "run_line_magic", ".system(", "sys.path")


def _imported_by(tree: ast.Module) -> list[str]:
    names = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


def _heed_signs(modules: Iterable[str]) -> None:
    names = [f"{name}." for name in modules]
    if any(name.startswith(f"{sign}.") for name in names for sign in _SIGNS):
        spawner.current()
    packages = {name.partition(".")[0] for name in names}
    if "torch" in packages and {"xspawn", "accelerate"} & packages:
        spawner.current().expect_launch()


def _warm(own: spawner.Spawner, is_early: bool) -> None:
    try:
        own.warm(is_early)
    except (OSError, RuntimeError, ValueError) as error:
        notices.warn_once(f"warming {error}", f"workers will start cold: {error}")


class Warming:
    def __init__(self, notebook: History) -> None:
        self._notebook = notebook
        self._imports_seen = 0
        self._last_end, self._is_run_all = time.monotonic(), False

    def before_cell(self, source: str, tree: ast.Module) -> None:
        """Import beside the notebook, unless the cell may change what those imports would do."""
        self._is_run_all = time.monotonic() - self._last_end < 0.5
        names = _imported_by(tree)
        is_new = any(name.partition(".")[0] not in sys.modules for name in names)
        if not is_new or not roles.is_host() or any(word in source for word in _CHANGES):
            return
        _heed_signs([*self._notebook.imports, *names])
        if own := spawner.existing():
            own.expect(names)
            if own.expects_ranks:  # They go on to import much, and a clone would come too late.
                own.want_remembered(name.partition(".")[0] for name in names)
            _warm(own, is_early=True)

    def after_cell(self) -> None:
        imports = self._notebook.imports
        if len(imports) != self._imports_seen:
            self._imports_seen = len(imports)
            _heed_signs(imports)
        if own := spawner.existing():
            own.release_values()
            libraries = self._notebook.libraries()
            # torch imports the last when an optimizer is made, which takes seconds.
            own.want([*libraries, "torch._dynamo"])
            own.want_remembered(name.partition(".")[0] for name in libraries)
            _warm(own, is_early=self._is_run_all)
        self._last_end = time.monotonic()
