"""The %xspawn and %ranks magics."""

import glob
import os
import re
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from xspawn import _config, _core, _prompts
from xspawn._context import here
from xspawn._notebook.tables import Picture, Table
from xspawn._workers import owner, probes

_USAGE = """\
%xspawn ps                   the live workers and templates
%xspawn stacks               where the busy workers are
%xspawn explain NAME         what a worker that runs NAME would be sent
%xspawn log [N]              where the full output of cell N's workers is; by default, the latest
%xspawn debug [WORKER]       a failed worker's frames and variables, or a waiting breakpoint
%xspawn timeline             when each worker of the last run started, loaded, worked and idled
%xspawn config [NAME VALUE]  show the options, or set one"""
_RANKS_USAGE = """\
%ranks start N   start N ranks that keep their state between cells; N may be gpu
%ranks restart   start as many afresh
%ranks stop      end them
%%ranks [0,2-3]  run the cell on all ranks, or on these"""


def _label(cell: int) -> str:
    return here.require_notebook().labels.get(cell, "")


def _ps(shell: Any, words: str) -> object:
    rows = [
        [
            *(row["pid"], row["label"], row["role"], _label(row["cell"]), row["state"]),
            f"{row['cpu_seconds']:.1f} s",
            _core.byte_size(row["memory"]),
            f"cold: {row['why_cold']}" if row["why_cold"] else "warm",
        ]
        for row in here.ask("list")
    ]
    notes = [] if rows else ["No worker is running."]
    if own := owner.existing():
        warming = own.starter.describe()
        for each in warming["templates"]:
            state, memory = (
                "ready" if each["ready"] else "importing",
                _core.byte_size(each["memory"]),
            )
            rows.append(
                [each["pid"], "", "template", "", state, f"{each['cpu_seconds']:.1f} s", memory, ""]
            )
        notes += [
            f"Templates leave out {name}: it {why}." for name, why in warming["left_out"].items()
        ]
        if sum(each["ready"] for each in warming["templates"]) > 1:
            notes.append("Ranks, and workers with other variables, have a template of their own.")
        if own.last_why_cold:
            notes.append(f"The latest worker started cold: {own.last_why_cold}.")
    return Table(["pid", "name", "role", "cell", "state", "CPU", "memory", "start"], rows, notes)


def _stacks(shell: Any, words: str) -> None:
    busy = [row["id"] for row in here.ask("list") if row["busy"]]
    print(probes.stacks(busy) if busy else "No worker is busy.")


def _explain(shell: Any, words: str) -> object:
    from xspawn._notebook.explain import Explanation

    if not words:
        raise UsageError("%xspawn explain needs the name of a function")
    return Explanation(shell.ev(words))


def _log(shell: Any, words: str) -> None:
    folder = here.opened["folder"] if here.opened else os.devnull
    paths = glob.glob(os.path.join(glob.escape(folder), "cell-*.log"))
    logs = sorted((int(re.findall(r"\d+", path)[-1]), path) for path in paths)
    label = f"In[{words}]" if words else logs and _label(logs[-1][0])
    chosen = [path for cell, path in logs if _label(cell) == label]
    for path in chosen:
        print(f"{label}'s worker output ({_core.byte_size(os.path.getsize(path))}) is in {path}")
    print(
        "It is kept until the kernel ends." if chosen else "No worker has written anything there."
    )


def _debug(shell: Any, words: str) -> None:
    if words or not _prompts.converse():
        worker = f"rank {words}" if words.isdecimal() else words
        text = here.ask("post_mortem", worker=worker)
        print(
            text or f"No {words or 'worker'} has raised an exception. A crash leaves no variables."
        )


def _timeline(shell: Any, words: str) -> object:
    if not (found := here.ask("timeline")):
        return Table([], [], ["No worker has run yet."])
    return Picture(f"The workers of {_label(found['cell'])}", found["text"], found["html"])


def _configure(shell: Any, words: str) -> object:
    if words:
        name, _, value = words.replace("=", " ").partition(" ")
        try:
            _config.choose(name, value.strip())
        except ValueError as error:
            raise UsageError(str(error)) from None
        here.tell("configure", **_config.current())
        return None
    rows: list[list[object]] = [
        [name, *_config.find(name), meaning] for name, (_, meaning) in _config.OPTIONS.items()
    ]
    return Table(["option", "value", "from", "meaning"], rows, _core.unknown_variables())


_COMMANDS: dict[str, Callable[[Any, str], object]] = {
    "ps": _ps,
    "stacks": _stacks,
    "explain": _explain,
    "log": _log,
    "debug": _debug,
    "timeline": _timeline,
    "config": _configure,
}


def _ranks(shell: Any, line: str, cell: str | None) -> None:
    from xspawn._launch import persistent, request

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
        persistent.running().run_cell(shell, chosen, cell)
    elif number:
        persistent.start(number)
        print(f"{number} rank{'s are' if number > 1 else ' is'} ready for %%ranks cells.")
    else:
        persistent.stop()


def register(shell: Any) -> None:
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


def unregister(shell: Any) -> None:
    for table in shell.magics_manager.magics.values():
        for name in ("xspawn", "ranks"):
            table.pop(name, None)
