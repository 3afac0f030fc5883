"""The session in an IPython shell: the hooks that record cells, and the work around each cell.

A front end supplies the role and calls `interrupt`. Read against IPython 9.
"""

import ast
import itertools
import linecache
import sys
import types
from typing import TYPE_CHECKING

from xspawn import _adapters, _core
from xspawn._base import barrier, import_pace, imports, notices, patching, roles, sources
from xspawn._notebook import completion, magics, post_mortem, tracebacks
from xspawn._notebook.compaction import Compaction
from xspawn._notebook.history import History
from xspawn._notebook.warming import Warming
from xspawn._transfer.changes import retained
from xspawn._transfer.model import origin, registry
from xspawn._transfer.modules import jax_table, loads_by_path, loggers, native, watch
from xspawn._transfer.modules.tracking import Polled
from xspawn._transfer.send import sender
from xspawn._transfer.values import buffers
from xspawn._workers import fork_safety, gpus, interrupts, probes, prompts, spawner, streams

if TYPE_CHECKING:
    from IPython.core.compilerop import CachingCompiler
    from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

# These say what workers may be missing after a fault in each sort of bookkeeping.
_TEXT = "the text of a cell, so that a traceback or `inspect` lacks its lines"
_CHANGES = "what cells have set inside modules, or a name that was bound to an equal value"


def _watch_for_deadlocks(popen: types.ModuleType) -> None:
    from xspawn._notebook import deadlocks

    if deadlocks.start not in popen.on_start:
        popen.on_start.append(deadlocks.start)


def _map_watch() -> types.ModuleType | None:
    """Return the module that watches libraries' maps, if one of those has been imported."""
    return sys.modules.get("xspawn._adapters.map_watch")


class Session:
    """All of xspawn's hooks in one shell. The constructor installs them."""

    def __init__(
        self, shell: "InteractiveShell", role: roles.Notebook, breakpoints_file: str = ""
    ) -> None:
        self._role = role
        roles.current = role
        self._notebook = History(shell, breakpoints_file)
        origin.current = self._notebook
        self._shell = shell
        self._depth = 0  # Magics such as %%capture run cells inside cells.
        self._starts_with_magic = False
        # This holds what a magic has parsed without a file name, until %time compiles it.
        self._unnamed: tuple[str, ast.Module] | None = None
        self._timed_file, self._timed_numbers = "", itertools.count(1)
        self.warming = Warming(self._notebook)
        self._compaction = Compaction()
        self._record_compiling(shell.compile)
        self._began = 0.0
        self._events = {
            "pre_execute": self._begin_cell,
            "pre_run_cell": self._note_cell,
            "post_execute": self._end_cell,
            "post_run_cell": self._note_outcome,
        }
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        loggers.shells_loggers.update(each.log.name for each in (shell, shell.parent) if each)
        import_pace.install()
        magics.register(shell)
        tracebacks.install(shell)
        post_mortem.install(shell)
        interrupts.outlast_finalizers()
        completion.install(shell)
        imports.when_imported("xspawn._workers.popen", _watch_for_deadlocks)
        _adapters.install(_adapters.EVERYWHERE, _adapters.STARTING, _adapters.IN_NOTEBOOKS)
        sources.catch_up()  # The extension may be loaded after local modules have been.
        native.record_registrations()
        loads_by_path.watch()
        jax_table.watch()
        # Each process installs its own adapters, so their patches must not count as changes.
        self._notebook.watch.tracking.absorb(Polled(None))
        self._notebook.watch.tracking.note_variables_since(roles.VARIABLES_AT_START)
        prompts.attend(role.relay, self._can_ask)

    def close(self) -> None:
        """Put the shell and all libraries back as they were."""
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)
        prompts.leave(self._role.relay)
        magics.unregister(self._shell)
        self._notebook.rebindings.stop()
        watch.stop(free=True)
        patching.undo()
        imports.uninstall()
        spawner.release()
        origin.current, roles.current = origin.Origin(), roles.Script(self._role.loop)

    def _can_ask(self, cell: int) -> bool:
        """Tell whether a worker of this cell may prompt the user now."""
        # A later cell that takes a while may be waiting for that worker.
        return self._depth > 0 and (
            cell == roles.current.cell or _core.steady_time() - self._began > 1
        )

    def _record_compiling(self, compiler: "CachingCompiler") -> None:
        """Give IPython's compiler a subclass that reports each cell and each statement."""
        session = self

        class Recording(type(compiler)):  # type: ignore[misc]
            def cache(self, code: str, number: int = 0, raw_code: str | None = None) -> str:
                file = str(super().cache(code, number, raw_code))
                session._note_text(file, code, number, raw_code)
                return file

            def ast_parse(
                self, source: str, filename: str = "<unknown>", symbol: str = "exec"
            ) -> object:
                tree = super().ast_parse(source, filename, symbol)
                if symbol == "exec":
                    session._note_source(filename, source, tree)
                return tree

            def __call__(
                self,
                source: "str | ast.Module | ast.Interactive | ast.Expression",
                filename: str,
                symbol: str,
                **options: object,
            ) -> types.CodeType:
                # %time compiles all its code under one name, and keeps no source.
                if filename.startswith("<timed "):
                    session._name_timed_code()
                    filename = session._timed_file or filename
                code: types.CodeType = super().__call__(source, filename, symbol, **options)
                if isinstance(source, ast.AST):
                    session._begin_statement(source, code)
                return code

        patching.assign(compiler, "__class__", Recording)

    @barrier.guarded(_TEXT)
    def _note_text(self, file: str, code: str, number: int, raw_code: str | None) -> None:
        if self._depth <= 1:
            self._notebook.add_cell(number, file, raw_code or code)
            self._notebook.past.begin(self._notebook.label, file, code)

    @barrier.guarded(_TEXT)
    def _note_source(self, file: str, source: str, tree: ast.Module) -> None:
        if file == "<unknown>":
            self._unnamed = source, ast.Module(list(tree.body), [])
            return
        self._notebook.add_source(file, source, tree, 1 if self._depth > 1 else 0)
        self._warm_before_cell(source, tree)

    @barrier.guarded("")
    def _warm_before_cell(self, source: str, tree: ast.Module) -> None:
        self.warming.before_cell(source, tree)

    @barrier.guarded(_TEXT)
    def _name_timed_code(self) -> None:
        if self._unnamed:
            (text, tree), self._unnamed = self._unnamed, None
            self._timed_file = file = f"<timed exec {next(self._timed_numbers)}>"
            linecache.cache[file] = (len(text), None, text.splitlines(True), file)
            lines_above = 1 if self._starts_with_magic else 0
            self._notebook.add_source(file, text, tree, lines_above)

    @barrier.guarded(_CHANGES)
    def _begin_statement(
        self, tree: "ast.Module | ast.Interactive | ast.Expression", code: types.CodeType
    ) -> None:
        self._notebook.begin_statement(tree, code)

    def after_request(self) -> None:
        """Reset the depth of nested cells, since an interrupt can lose IPython's end event."""
        self._depth = 0

    @barrier.guarded("")
    def _begin_cell(self) -> None:
        self._depth += 1
        self._began = _core.steady_time()
        self._compaction.before_cell()
        fork_safety.watch()
        if self._depth == 1 and (map_watch := _map_watch()):
            map_watch.begin_cell()

    def join_running_cell(self) -> None:
        """Count the running cell as begun, for a session that is created inside a cell."""
        self._begin_cell()

    @barrier.guarded("")
    def _note_cell(self, info: "ExecutionInfo") -> None:
        self._starts_with_magic = info.raw_cell.startswith("%%")

    @barrier.guarded("")
    def _note_outcome(self, result: "ExecutionResult | None") -> None:
        if self._depth == 0 and result is not None:
            error = result.error_before_exec
            self._notebook.past.end(result.error_in_exec if error is None else error)
            if map_watch := _map_watch():
                map_watch.end_cell(result.error_in_exec)

    def _end_cell(self) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth > 0 or not roles.is_host():
            return
        self._unnamed = None
        self._note_changes()
        self._release_values()
        self._tend_workers()

    @barrier.guarded(_CHANGES)
    def _note_changes(self) -> None:
        try:
            self._notebook.end_statement()
        finally:
            self._notebook.watch.end_cell()

    @barrier.guarded("")
    def _release_values(self) -> None:
        sender.audit_all()
        with registry.lock:
            retained.release_unused(self._shell.user_ns)
        buffers.release_changed()

    @barrier.guarded("")
    def _tend_workers(self) -> None:
        if popen := sys.modules.get("xspawn._workers.popen"):
            popen.reap_ended()
            if not popen.has_running():
                self._notebook.rebindings.stop()
        gpus.tell_memory()
        self.warming.after_cell()
        self._compaction.after_cell()

    def interrupt(self) -> None:
        """Show where the running cell's workers are, and end their work."""
        if not roles.is_host() or roles.current.opened_workspace is None:
            return
        cell = self._role.loop.cell
        busy = [
            row["id"] for row in roles.current.relay.list() if row["busy"] and row["cell"] == cell
        ]
        map_watch = _map_watch()
        wait_for_results = map_watch and map_watch.before_interrupt(cell)
        try:
            if busy:
                text = probes.stacks(busy, brief=True)
                streams.flush()
                notices.warn_once(
                    f"interrupt {cell}", f"interrupted. The cell's workers were here:\n{text}"
                )
        finally:
            self._role.drain()
            self._role.interrupted.add(cell)
            self._notebook.labels[self._role.relay.interrupt()] = self._notebook.label
        if wait_for_results:
            wait_for_results()
