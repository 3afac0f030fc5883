"""Libraries' documented set-up calls, against fork.

In set_ups/, an entry's first line imports, its last is an expression, and the rest sets up. An
entry whose name is followed by "stays" need not follow, but then the cell has to say so. One
followed by "native" leaves no trace outside native code, and has to follow through an initializer.
"""

import re
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.clean_workers]

ASK = """
def ask(method):
    with __import__("multiprocessing").get_context(method).Pool(1) as pool:
        return pool.apply(probe)
def ask_through_a_worker():
    with __import__("concurrent.futures").futures.ProcessPoolExecutor(1) as pool:
        return pool.submit(ask, None).result()
def probe():
    try:
        return repr(({}))
    except Exception as error:
        return f"raised {{error!r}}"
"""

MAINSTREAM = {"pandas-options", "polars-config", "transformers-verbosity"}


def entries():
    for path in sorted((Path(__file__).parent / "set_ups").glob("*.txt")):
        for block in re.split(r"(?m)^# %% ", path.read_text())[1:]:
            title, imports, *set_up, probe = block.splitlines()
            name, _, outcome = title.partition(" ")
            if name == "urllib-opener" and sys.version_info < (3, 12):
                outcome = ""  # It holds no SSL context there, and so has to follow.
            marks = [pytest.mark.libraries] * (path.stem == "libraries")
            if name in MAINSTREAM:
                marks.append(pytest.mark.mainstream)
            yield pytest.param(imports, "\n".join(set_up), probe, outcome, id=name, marks=marks)


ENTRIES = list(entries())
assert MAINSTREAM.issubset(entry.id for entry in ENTRIES)


@pytest.mark.parametrize(("imports", "set_up", "probe", "outcome"), ENTRIES)
def test_a_set_up_gives_forks_answer(start_kernel, imports, set_up, probe, outcome):
    kernel = start_kernel(prelude="")
    kernel.run(imports + ASK.format(probe))
    kernel.run("before = ask('fork')")
    kernel.run(set_up)
    kernel.run("expected = ask('fork')")
    before, expected = kernel.value("before, expected")
    assert expected != before and not expected.startswith("raised")
    if outcome == "native":
        kernel.run(
            f"@__import__('xspawn').initializer\ndef set_up():\n{textwrap.indent(set_up, ' ')}"
        )
    said = kernel.run("first = ask(None)").text
    kernel.await_template()
    kernel.run("second = ask('spawn')")
    if outcome == "stays":
        assert re.search(r"xspawn: cell In\[\d\], line \d .* stays behind", said)
    else:
        said += kernel.run("third = ask_through_a_worker()").text
        assert kernel.value("[first, second, third]") == [expected] * 3 and not said, said
