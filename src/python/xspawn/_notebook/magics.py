"""The %xspawn magic."""

import glob
import os
import re
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from xspawn import _config, _core
from xspawn._context import here
from xspawn._notebook.tables import Table
from xspawn._workers import owner, probes

_USAGE = """\
%xspawn ps                   the live workers and templates
%xspawn stacks               where the busy workers are
%xspawn explain NAME         what a worker that runs NAME would be sent
%xspawn log [N]              where the full output of cell N's workers is; by default, the latest
%xspawn config [NAME VALUE]  show the options, or set one"""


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
        [name, int(_config.get(name)), option.meaning] for name, option in _config.OPTIONS.items()
    ]
    return Table(["option", "value", "meaning"], rows, [])


_COMMANDS: dict[str, Callable[[Any, str], object]] = {
    "ps": _ps,
    "stacks": _stacks,
    "explain": _explain,
    "log": _log,
    "config": _configure,
}


def register(shell: Any) -> None:
    def xspawn(line: str) -> object:
        command, _, words = line.strip().partition(" ")
        if command not in _COMMANDS:
            raise UsageError(f"use one of\n{_USAGE}")
        return _COMMANDS[command](shell, words.strip())

    xspawn.__doc__ = _USAGE
    shell.register_magic_function(xspawn)
