"""Running a script's statements in a clean process (trial.py), with a limit on their time."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

from xspawn._errors import NotExported
from xspawn._notebook.scripts.trial import Findings, Report, Request

_PROGRAM = "from xspawn._notebook.scripts import trial; trial.main()"
# An import, the loading of a saved file, or the comparison may take this many seconds.
LONG_LIMIT = 600


@dataclass
class Outcome:
    """All that one check has reported."""

    # Each statement's report is under its line, in the order of the run.
    reports: dict[int, Report] = field(default_factory=dict)
    findings: Findings | None = None  # A statement that ends the process leaves no findings.


def _read_events(stream: IO[bytes], events: queue.SimpleQueue[object]) -> None:
    with contextlib.suppress(Exception):  # The process has ended.
        while True:
            events.put(pickle.load(stream))
    events.put(None)


def _environment(variables: dict[str, str]) -> dict[str, str]:
    """Return the check's variables. Its hash seed differs, to expose a reliance on sets' order."""
    seed = "2718" if os.environ.get("PYTHONHASHSEED") != "2718" else "3141"
    # A figure must not open a window. The inline backend only prints where there is no notebook.
    is_inline = "matplotlib_inline" in os.environ.get("MPLBACKEND", "")
    backend = {} if is_inline else {"MPLBACKEND": "agg"}
    return {**os.environ, **variables, **backend, "PYTHONHASHSEED": seed}


def _follow(events: queue.SimpleQueue[object], limit_at: Callable[[int], float]) -> Outcome:
    """Collect the check's events until it ends, or until a statement takes too long."""
    outcome = Outcome()
    line = 0  # The line of the running statement, or 0 between statements.
    while True:
        limit = limit_at(line) if line else LONG_LIMIT
        try:
            event = events.get(timeout=limit)
        except queue.Empty:
            event = f"takes more than {limit:.0f} s"
        if isinstance(event, int):
            line = event
        elif isinstance(event, Report):
            outcome.reports[line] = event
            line = 0
        elif isinstance(event, Findings):
            outcome.findings = event
            return outcome
        else:
            effect = str(event or "ends the process")
            outcome.reports[line] = Report(effect=effect)
            return outcome


def run(request: Request, variables: dict[str, str], limit_at: Callable[[int], float]) -> Outcome:
    """Run the check. `limit_at` gives the seconds that the statement at a line may take."""
    events: queue.SimpleQueue[object] = queue.SimpleQueue()
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as errors:
        pickle.dump(request, given)
        given.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-B", "-c", _PROGRAM],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=_environment(variables),
        )
        reader = threading.Thread(target=_read_events, args=(process.stdout, events), daemon=True)
        with process:
            try:
                reader.start()
                outcome = _follow(events, limit_at)
            finally:
                process.kill()
                reader.join(5)
        if 0 in outcome.reports:
            errors.seek(0)
            text = errors.read()[-2000:].decode(errors="replace")
            raise NotExported(f"the check {outcome.reports[0].effect}; try check=False.\n{text}")
    return outcome
