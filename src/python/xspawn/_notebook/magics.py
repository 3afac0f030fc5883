"""The %xspawn and %ranks magics."""

import ast
import glob
import html
import itertools
import os
import re
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from IPython.core.error import TryNext, UsageError

from xspawn import _core
from xspawn._base import options, roles
from xspawn._notebook import history, post_mortem, tracebacks
from xspawn._notebook.tables import Picture, Table
from xspawn._workers import frozen, probes, prompts, spawner

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from xspawn._ranks.group import Member
    from xspawn._ranks.persistent import PersistentRanks

_USAGE = """\
%xspawn ps                   the live workers and templates
%xspawn jobs [PATTERN]       the running and past jobs
%xspawn stacks               where the busy workers are
%xspawn explain NAME         what a worker that runs NAME would be sent
%xspawn log [N]              where the full output of cell N's workers is; by default, the latest
%xspawn debug [WORKER]       a failed worker's frames and variables, or a waiting breakpoint
%xspawn timeline [JOB]       when each worker of the last run worked and waited, and for whom
%xspawn config [NAME VALUE]  show the options, or set one"""
_RANKS_USAGE = """\
%ranks start N   start N ranks that keep their state between cells; N may be gpu
%ranks restart   start as many afresh
%ranks stop      end them
%%ranks [0,2-3]  run the cell on all ranks, or on these"""
_rank_files = (f"<ranks {number}>" for number in itertools.count(1))


def _label(cell: int) -> str:
    return history.require().label_of(cell)


def _jobs_here() -> list[_core.JobFolder]:
    """Return the running jobs that have ranks on this host other than this kernel's workers."""
    own = {row["identity"]["pid"] for row in roles.current.relay.list()}
    running = (job for job in _core.all_jobs()[0] if job.outcome()["state"] == "running")
    return [job for job in running if {r["identity"]["pid"] for r in job.ranks_here()} - own]


def _name_of(job: _core.JobFolder) -> str:
    return job.plan["name"] or job.plan["id"]


def _jobs(shell: "InteractiveShell", words: str) -> object:
    return sys.modules["xspawn"].jobs(words.strip() or None)


def _start_of(who: "_core.WorkerIdentity") -> str:
    """Say which kind of worker this is, and why."""
    if who["is_fork"]:
        return f"fork: {who['why_kind']}"
    warmth = f"cold: {who['why_cold']}" if who["why_cold"] else "warm"
    return f"clean: {who['why_kind'] or 'ranks are always clean'}; {warmth}"


def _ps(shell: "InteractiveShell", words: str) -> object:
    found = [(row, _label(row["cell"])) for row in roles.current.relay.list()]
    found += [(row, f"job {_name_of(job)}") for job in _jobs_here() for row in job.ranks_here()]
    rows: list[list[object]] = []
    for row, origin in found:
        who, state = row["identity"], row["state"]
        cpu, memory = f"{row['cpu_seconds']:.1f} s", _core.byte_size(row["memory"])
        rows.append(
            [who["pid"], who["label"], who["role"], origin, state, cpu, memory, _start_of(who)]
        )
    notes = [] if rows else ["No worker is running."]
    rows += [[each.pid, "", "frozen fork", "", "ready", "", "", ""] for each in frozen.living()]
    if own := spawner.existing():
        warming = own.starter.describe()
        for each in warming["templates"]:
            state = "ready" if each["ready"] else "importing"
            cpu, memory = f"{each['cpu_seconds']:.1f} s", _core.byte_size(each["memory"])
            rows.append([each["pid"], "", "template", "", state, cpu, memory, ""])
        notes += [
            f"Templates leave out {name}: it {why}." for name, why in warming["left_out"].items()
        ]
        if sum(each["ready"] for each in warming["templates"]) > 1:
            notes.append("Ranks, and workers with other variables, have a template of their own.")
        if own.last_why_cold:
            notes.append(f"The latest worker started cold: {own.last_why_cold}.")
    return Table(["pid", "name", "role", "cell", "state", "CPU", "memory", "start"], rows, notes)


def _stacks(shell: "InteractiveShell", words: str) -> None:
    busy = [row["id"] for row in roles.current.relay.list() if row["busy"]]
    texts = [probes.stacks(busy)] if busy else []
    texts += [f"Job {_name_of(job)}:\n{job.stacks()}" for job in _jobs_here()]
    print("\n".join(texts) or "No worker is busy.")


def _explain(shell: "InteractiveShell", words: str) -> object:
    from xspawn._notebook.explain import Explanation

    if not words:
        raise UsageError("%xspawn explain needs the name of a function")
    try:
        function = shell.ev(words)
    except NameError as error:
        raise UsageError(f"no such name in this notebook: {error.name or words}") from None
    except (AttributeError, SyntaxError) as error:
        raise UsageError(f"no such name in this notebook: {words} ({error})") from None
    return Explanation(function)


def _log(shell: "InteractiveShell", words: str) -> None:
    workspace = roles.current.opened_workspace
    folder = workspace["folder"] if workspace else os.devnull
    paths = glob.glob(os.path.join(glob.escape(folder), "cell-*.log"))
    logs = sorted((int(re.findall(r"\d+", path)[-1]), path) for path in paths)
    label = ""
    if words:
        label = f"In[{words}]"
    elif logs:
        latest_cell, _ = logs[-1]
        label = _label(latest_cell)
    chosen = [path for cell, path in logs if _label(cell) == label]
    for path in chosen:
        print(f"{label}'s worker output ({_core.byte_size(os.path.getsize(path))}) is in {path}")
    print(
        "It is kept until the kernel ends." if chosen else "No worker has written anything there."
    )


def _debug(shell: "InteractiveShell", words: str) -> None:
    if words or not prompts.converse():
        worker = f"rank {words}" if words.isdecimal() else words
        from xspawn._notebook.scripts import secret_texts

        text = secret_texts.mask_for(history.require())(post_mortem.describe(worker))
        print(
            text or f"No {words or 'worker'} has raised an exception. A crash leaves no variables."
        )


def _timeline(shell: "InteractiveShell", words: str) -> object:
    if words:
        try:
            text = _core.JobFolder(words).timeline()
        except ValueError as error:
            raise UsageError(str(error)) from None
        return Picture(f"The ranks of job {words}", text, f"<pre>{html.escape(text)}</pre>")
    if not (found := roles.current.relay.timeline()):
        return Table([], [], ["No worker has run yet."])
    cell, text, markup = found
    return Picture(f"The workers of {_label(cell)}", text, markup)


def _configure(shell: "InteractiveShell", words: str) -> object:
    if words:
        name, _, value = words.replace("=", " ").partition(" ")
        try:
            options.choose(name, value.strip())
        except ValueError as error:
            raise UsageError(str(error)) from None
        options.tell(roles.current.relay)
        return None
    rows: list[list[object]] = [
        [name, *options.find(name), meaning] for name, (_, meaning) in options.OPTIONS.items()
    ]
    return Table(["option", "value", "from", "meaning"], rows, _core.unknown_variables())


_COMMANDS: dict[str, Callable[["InteractiveShell", str], object]] = {
    "ps": _ps,
    "jobs": _jobs,
    "stacks": _stacks,
    "explain": _explain,
    "log": _log,
    "debug": _debug,
    "timeline": _timeline,
    "config": _configure,
}


def run_cell(
    shell: "InteractiveShell", ranks: "PersistentRanks", chosen: list["Member"], cell: str
) -> None:
    """Compile a %%ranks cell in the notebook, and run it on the chosen ranks."""
    file = next(_rank_files)
    # The `pass` keeps IPython from stripping leading blank lines, which would shift line numbers.
    source = shell.transform_cell("pass\n" + cell).partition("\n")[2]
    if cell.lstrip().startswith("%%"):
        source = shell.transform_cell(cell)
    history.require().add_whole(file, source, lines_above=1)
    try:
        codes = _compile(source, file, shell.compile.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError as error:
        error.filename = history.require().files.get(history.require().label, file)
        # The cell's first line is the magic's.
        if error.lineno:
            error.lineno += 1
        if error.end_lineno:
            error.end_lineno += 1
        vars(error)[tracebacks.IN_CELL] = True
        raise
    ranks.run_cell(chosen, [types.FunctionType(code, shell.user_ns) for code in codes])


def _compile(source: str, file: str, flags: int) -> list[types.CodeType]:
    """Compile a cell, with its last expression apart so that the value can be shown."""
    tree = ast.parse(source, file)
    last = tree.body[-1] if tree.body else None
    parts: list[tuple[ast.Module | ast.Expression, str]] = [(tree, "exec")]
    if isinstance(last, ast.Expr) and not source.rstrip().endswith(";"):
        del tree.body[-1]
        parts.append((ast.Expression(last.value), "eval"))
    return [compile(part, file, mode, flags, True) for part, mode in parts]


def _ranks(shell: "InteractiveShell", line: str, cell: str | None) -> None:
    from xspawn._ranks import persistent, request

    try:
        match line.partition("#")[0].split():
            case words if cell is not None:
                chosen = persistent.running().select(" ".join(words))
            case ["start", count]:
                number = request.count_ranks(int(count) if count.isdecimal() else count, {})
            case ["restart"]:
                number = len(persistent.running().group.ranks)
            case ["stop"]:
                number = 0
            case _:
                raise ValueError(f"use one of\n{_RANKS_USAGE}")
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    if cell is not None:
        run_cell(shell, persistent.running(), chosen, cell)
    elif number:
        if line.split()[0] == "start":
            print(persistent.describe_replaced(), end="")
        persistent.start(number)
        print(f"{number} rank{'s are' if number > 1 else ' is'} ready for %%ranks cells.")
    else:
        persistent.stop()


class _CompletionEvent(Protocol):
    """The part of IPython's event for a completer hook that is used here."""

    text_until_cursor: str
    symbol: str


def _complete(shell: "InteractiveShell", event: _CompletionEvent) -> list[str]:
    words = event.text_until_cursor.removesuffix(event.symbol).split()
    match words:
        case ["%ranks"]:
            return ["start", "restart", "stop"]
        case ["%xspawn"]:
            return list(_COMMANDS)
        case ["%xspawn", "config"]:
            return list(options.OPTIONS)
        case ["%xspawn", "timeline"]:
            return [_name_of(job) for job in _core.all_jobs()[0]]
    raise TryNext


def register(shell: "InteractiveShell") -> None:
    def xspawn(line: str) -> object:
        command, _, words = line.strip().partition(" ")
        if command not in _COMMANDS:
            raise UsageError(f"use one of\n{_USAGE}")
        return _COMMANDS[command](shell, words.strip())

    def ranks(line: str, cell: str | None = None) -> None:
        _ranks(shell, line, cell)

    xspawn.__doc__, ranks.__doc__ = _USAGE, _RANKS_USAGE
    shell.register_magic_function(xspawn)
    shell.register_magic_function(ranks, "line_cell")
    for name in ("%xspawn", "%ranks"):
        shell.set_hook("complete_command", _complete, str_key=name)


def unregister(shell: "InteractiveShell") -> None:
    for table in shell.magics_manager.magics.values():
        for name in ("xspawn", "ranks"):
            table.pop(name, None)
            shell.strdispatchers["complete_command"].strs.pop(f"%{name}", None)
