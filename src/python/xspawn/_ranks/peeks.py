"""Both sides of `Job.peek`. src/jobs/peeks.hpp describes the folder through which they talk."""

import contextlib
import os
import sys
import time
from pathlib import Path
from types import FrameType

from xspawn import _core
from xspawn._base import imports, roles
from xspawn._ranks import results

FOLDER = "peeks"
_LARGEST_ANSWER = 8 * 1024 * 1024
_SECONDS_BETWEEN_LOOKS = 0.05


def _replace(path: Path, data: bytes) -> None:
    """Write a file atomically, so that the other side never reads half of it."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(data)
    draft.replace(path)


def _callers_frame() -> FrameType:
    """Return the user's innermost frame: a trainer reports from a frame of its own."""
    frame, outside = sys._getframe(), []
    while frame.f_back:
        frame = frame.f_back
        if not frame.f_code.co_filename.startswith(roles.program("")):
            outside.append(frame)
    return next((each for each in outside if imports.is_users(each.f_globals)), outside[0])


class Answerer:
    """A rank's side of a peek. Each `report` and `stopping` calls it, to look for questions."""

    def __init__(self, folder: str, naming: results.Naming | None) -> None:
        self._folder, self._naming = folder, naming
        self._rank = int(os.environ.get("RANK", 0))
        self._answered: set[str] = set()
        self._due = 0.0

    def __call__(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        with contextlib.suppress(OSError):  # Nobody has asked yet, or the asker has given up.
            asked = {name for name in os.listdir(self._folder) if name.endswith(".ask")}
            new, self._answered = asked - self._answered, asked
            for question in (Path(self._folder, name) for name in sorted(new)):
                answer = self._evaluate(question.read_text(encoding="utf-8"))
                if question.exists():
                    _replace(question.with_suffix(f".{self._rank}"), answer)

    def _evaluate(self, expression: str) -> bytes:
        frame = _callers_frame()
        try:
            # With a single namespace a comprehension sees the locals, and `:=` changes nothing.
            value = eval(
                compile(expression, "<peek>", "eval"), {**frame.f_globals, **frame.f_locals}
            )
            data = results.dump_value(value, self._naming)
            if len(data) > _LARGEST_ANSWER:
                raise ValueError(
                    f"the value takes {_core.byte_size(len(data))}, and a peek brings at most "
                    f"{_core.byte_size(_LARGEST_ANSWER)}. Ask for a part or a summary."
                )
        except (Exception, SystemExit) as error:
            if isinstance(error, NameError):
                error.add_note("A peek sees only the names that the run's own code reaches.")
            return results.dump_error(error.with_traceback(None), self._naming)
        return data


def _await_answers(job: _core.JobFolder, files: list[Path], timeout: float) -> None:
    deadline, title = time.monotonic() + timeout, job.plan["name"] or job.plan["id"]
    while silent := [f"rank {rank}" for rank, file in enumerate(files) if not file.exists()]:
        if (state := job.outcome()["state"]) != "running":
            raise RuntimeError(
                f"job {title} is not running ({state}), so it has no frame to peek at"
            )
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"{_core.names_of(silent)} of job {title} did not call xspawn.report or "
                f"xspawn.stopping within {timeout:g} s, and a peek is answered only there. "
                "`%xspawn stacks` shows where the ranks are; `timeout=` waits longer."
            )
        time.sleep(0.01)


def ask(
    job: _core.JobFolder, expression: str, timeout: float, finding: results.Finding
) -> list[object]:
    """Put a question into the job's folder, and return the ranks' answers or raise an error."""
    if not isinstance(expression, str):
        raise TypeError(f'peek takes an expression as text, as in "loss", not {expression!r:.80}')
    expression = expression.strip()
    compile(expression, "<peek>", "eval")  # A SyntaxError need not wait for the ranks.
    question = Path(job.path, FOLDER, f"{os.urandom(8).hex()}.ask")
    files = [question.with_suffix(f".{n}") for n in range(job.plan["nprocs"] * job.plan["nnodes"])]
    try:
        if job.outcome()["state"] == "running":
            question.parent.mkdir(exist_ok=True)
            _replace(question, expression.encode())
        _await_answers(job, files, timeout)
        answers = [file.read_bytes() for file in files]
    finally:
        for file in (question, *files):
            file.unlink(missing_ok=True)
    for rank, data in enumerate(answers):
        if not results.is_value(data):
            error = results.load_error(data, finding)
            error.add_note(f"Raised by the peek in rank {rank}, which goes on.")
            raise error
    return [results.load_value(data, rank, finding) for rank, data in enumerate(answers)]
