"""The prompts of workers' debuggers and `input()`, for which the relay signals the main thread."""

import contextlib
import getpass
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from xspawn import _core
from xspawn._base import notices, roles


def _answer(question: str, is_secret: bool) -> None:
    """Ask the user, and give the relay what was typed, or None if nobody can type here."""
    # This is the answer if the user interrupts the prompt.
    typed: str | None = "continue" if question.startswith("(Pdb") else None
    try:
        roles.current.drain()
        with contextlib.suppress(EOFError, NotImplementedError, OSError):
            typed = getpass.getpass(question) if is_secret else input(question)
            return
        typed = None
    finally:
        roles.current.relay.answer_prompt(typed)


def is_asking(frame: FrameType | None) -> bool:
    """Tell whether this frame is inside a prompt, and so waits for the user."""
    return any(each.f_code is _answer.__code__ for each, _ in traceback.walk_stack(frame))


def converse() -> bool:
    """Answer prompts for as long as they keep coming, and tell whether there was any."""
    quiet_from = None
    while (prompt := roles.current.relay.waiting_prompt(True)) or (
        quiet_from and time.monotonic() < quiet_from
    ):
        if prompt:
            _worker, _cell, question, is_secret = prompt
            _answer(question, is_secret)
            quiet_from = time.monotonic() + 0.5
        time.sleep(0.01)
    return quiet_from is not None


def attend(relay: _core.RelayClient, can_ask: Callable[[int], bool]) -> None:
    """Start to answer workers' prompts, if this is the main thread.

    `can_ask(cell)` tells whether the prompt of a worker for that cell may be opened now.
    """

    def on_signal(signum: int, frame: object) -> None:
        if not roles.is_host() or not (prompt := relay.waiting_prompt(False)):
            return
        worker, cell, _, _ = prompt
        if not can_ask(cell):
            text = f"{worker} waits at a breakpoint; `%xspawn debug` opens its prompt."
            notices.warn_once(f"{text} {cell}", text)
        elif prompt := relay.waiting_prompt(True):
            _worker, _cell, question, is_secret = prompt
            _answer(question, is_secret)

    if threading.current_thread() is threading.main_thread():
        signal.signal(_core.PROMPT_SIGNAL, on_signal)
        _core.note_main_thread()
        relay.attend(True)


def leave(relay: _core.RelayClient) -> None:
    relay.attend(False)
    signal.signal(_core.PROMPT_SIGNAL, signal.SIG_DFL)
