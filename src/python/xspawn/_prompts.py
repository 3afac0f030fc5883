"""Asking the user on behalf of a worker's debugger. The relay signals the main thread for this."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._context import here


def _answer(prompt: dict[str, Any]) -> None:
    answer = {"refusal": "interrupted"}
    try:
        if here.hub:
            here.hub.drain()
        answer = {"line": input(f"(Pdb, {prompt['label']}) ")}
    except (EOFError, NotImplementedError, OSError):
        answer = {"refusal": "no input"}
    finally:
        here.tell("answer_prompt", answer=answer)


def converse() -> bool:
    """Answer prompts for as long as they keep coming. False if none was waiting."""
    quiet_from = None
    while (prompt := here.ask("waiting_prompt", taken=True)) or (
        quiet_from and time.monotonic() < quiet_from
    ):
        if prompt:
            _answer(prompt)
            quiet_from = time.monotonic() + 0.5
        time.sleep(0.01)
    return quiet_from is not None


def attend(can_ask: Callable[[int], bool]) -> None:
    """`can_ask(cell)` tells whether a prompt of a worker for that cell may be opened now."""

    def on_signal(signum: int, frame: object) -> None:
        if here.hub is None or not (prompt := here.ask("waiting_prompt", taken=False)):
            return
        if not can_ask(prompt["cell"]):
            text = f"{prompt['label']} waits at a breakpoint; `%xspawn debug` opens its prompt."
            here.warn_once(f"{text} {prompt['cell']}", text)
        elif prompt := here.ask("waiting_prompt", taken=True):
            _answer(prompt)

    if threading.current_thread() is threading.main_thread():
        signal.signal(_core.PROMPT_SIGNAL, on_signal)
        here.tell("attend", attends=True)


def leave() -> None:
    here.ask("attend", attends=False)
    signal.signal(_core.PROMPT_SIGNAL, signal.SIG_DFL)
