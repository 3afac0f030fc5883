"""The acceptance notebooks in cases/, each with warm start on and off, and in ipykernel.

A case is a text notebook: cells are separated by "# %%" lines. A cell passes when it raises nothing
and every "#: " directive in it holds.

    #: shows TEXT           the cell's output holds TEXT by the time the cell ends
    #: shows-times N TEXT   ... exactly N times
    #: matches REGEX        ... a match of REGEX (. matches newlines)
    #: hides TEXT           ... does not hold TEXT
    #: later TEXT           TEXT has reached this cell's output by the end of the notebook
    #: displays MIME        the cell displays a value of this type
    #: raises NAME          the cell ends in this exception (* for any)
    #: interrupt-after S    the stop button is pressed S seconds into the cell
    #: within S             the cell ends within S seconds (default 90)
    #: cold REGEX           with warm start on, its workers may start cold for such a reason
"""

import re
import time
from pathlib import Path

import pytest

CASES = sorted((Path(__file__).parent / "cases").rglob("*.case"))

# Keeps why each of the kernel's own workers started cold, or "" if it was warm.
NOTE_STARTS = """
def _note_starts():
    from xspawn._workers.popen import Enrolled
    enrol, Enrolled.starts = Enrolled._enrol, []
    def noting(self, channels, role, label, why_cold, is_awaited):
        if type(self).__name__ != "ForkPopen":
            Enrolled.starts.append(why_cold)
        enrol(self, channels, role, label, why_cold, is_awaited)
    Enrolled._enrol = noting
_note_starts()
del _note_starts
"""
TAKE_STARTS = "[(s := __import__('xspawn')._workers.popen.Enrolled.starts).copy(), s.clear()][0]"


def shows_times(out, want):
    count, _, text = want.partition(" ")
    return out.text.count(text) == int(count)


CHECKS = {
    "shows": lambda out, want: want in out.text,
    "shows-times": shows_times,
    "matches": lambda out, want: re.search(want, out.text, re.DOTALL),
    "hides": lambda out, want: want not in out.text,
    "displays": lambda out, want: any(want in data for data in out.displays),
    "raises": lambda out, want: out.error and (want == "*" or want in out.error),
}


def cells_of(path):
    for block in re.split(r"(?m)^# %%.*\n", path.read_text(encoding="utf-8"))[1:]:
        lines = block.splitlines()
        directives = [line[3:].partition(" ")[::2] for line in lines if line.startswith("#: ")]
        yield "\n".join(line for line in lines if not line.startswith("#: ")), directives


def run_cell(kernel, code, options):
    within = float(options.get("within", 90))
    if "interrupt-after" not in options:
        return kernel.attempt(code, within)
    delay = float(options["interrupt-after"])
    due = time.monotonic() + delay
    return kernel.interrupt_when(code, lambda _: time.monotonic() > due, within - delay)


def check_starts(kernel, start, excuse):
    reasons = kernel.value(f"(lambda: {TAKE_STARTS})()")
    if start == "cold":
        assert all(reasons)
    else:
        assert [why for why in reasons if why and not (excuse and re.search(excuse, why))] == []


def runs():
    for path in CASES:
        for start in ("warm", "cold", "extension"):
            if (path.stem, start) == ("string_sets_keep_their_order", "extension"):
                continue  # ipykernel's own hash seed cannot be known.
            # These are slow, and do not depend on the front end. ./dev extension runs them.
            is_long = start == "extension" and path.parent.name in ("fidelity", "ranks")
            # These have another library than the main ones, or wait long on purpose.
            is_rare = "# needs: ./dev libraries" in path.read_text(encoding="utf-8")
            marks = [pytest.mark.libraries] if is_rare else [pytest.mark.soak] * is_long
            yield pytest.param(
                path, start, id=f"{path.parent.name}/{path.stem}-{start}", marks=marks
            )


@pytest.mark.parametrize(("path", "start"), list(runs()))
def test_case(start_kernel, path, start):
    if start == "extension":
        kernel = start_kernel(prelude="%load_ext xspawn", name="python3")
    else:
        kernel = start_kernel(NOTE_STARTS, env={"XSPAWN_WARM": "1" if start == "warm" else "0"})
    play(kernel, path, start == "warm", "" if start == "extension" else start)


def play(kernel, path, awaits_templates, start=""):
    """With a `start`, all workers must start so."""
    later = []
    for code, directives in cells_of(path):
        if awaits_templates:
            kernel.await_template()
        out = run_cell(kernel, code, dict(directives))
        assert "raises" in dict(directives) or out.error is None, out.text
        for word, want in directives:
            if word == "later":
                later.append((out, want))
            elif word not in ("within", "interrupt-after", "cold"):
                assert CHECKS[word](out, want), f"{word} {want}\n{out.text}"
        if start:
            check_starts(kernel, start, dict(directives).get("cold"))
    kernel.pump_until(lambda: all(want in out.text for out, want in later), 2)
