"""A cell on the persistent ranks can do what a cell can."""

import re

import pytest

from notebook_hooks.test_debugging import converse

pytestmark = pytest.mark.slow


@pytest.fixture
def ranks(either):
    either.run("%ranks start 2")
    either.run("%%ranks\nrank = int(os.environ['RANK'])\nshard_sizes = [rank]")
    return either


def reply(kernel, request):
    while (message := kernel.client.get_shell_msg(timeout=30))["parent_header"][
        "msg_id"
    ] != request:
        pass
    return message["content"]


def matches(kernel, code):
    return reply(kernel, kernel.client.complete(code))["matches"]


def test_magics_commands_help_and_await(ranks):
    assert "[rank 0] first\n" in ranks.run("%%ranks\ntime.sleep(rank / 2); print('first')").text
    assert ranks.run("%%ranks\n%time timed = rank + 5").text.count("Wall time") == 2
    ranks.run("FACTOR = 3")
    assert ranks.run("%%ranks\n%%time\ntimed *= FACTOR").text.count("Wall time") == 2
    assert ranks.value("xspawn.ranks['timed']") == [15, 18]
    assert "[rank 1] number 1" in ranks.run("%%ranks\n!echo number {rank}").text
    assert re.search(r"Type: +list", ranks.run("%%ranks 0\nshard_sizes?").text)
    out = ranks.run(
        "%%ranks\nimport asyncio\nlate = await asyncio.sleep(0, rank)\nawait asyncio.sleep(0, late + 7)"
    )
    assert "[rank 1] 8" in out.text
    assert ranks.attempt("%%ranks\n%time 1 / 0").error == "ZeroDivisionError"


def test_tab_and_shift_tab_know_the_ranks_names_also_while_they_are_busy(ranks):
    assert "shard_sizes" in matches(ranks, "%%ranks\nprint(shard_s")
    assert any(each.endswith("append") for each in matches(ranks, "%%ranks 1\nshard_sizes.app"))
    assert "shard_sizes" not in matches(ranks, "shard_s")
    told = reply(ranks, ranks.client.inspect("%%ranks 1\nshard_sizes"))
    assert "[1]" in told["data"]["text/plain"]
    assert "timeline" in matches(ranks, "%xspawn tim") and "hints" in matches(
        ranks, "%xspawn config hi"
    )
    stuck = "%%ranks\nsignal.signal(signal.SIGINT, signal.SIG_IGN); print('up'); time.sleep(600)"
    ranks.interrupt_when(stuck, lambda out: out.streams.count("up") == 2)
    assert "shard_sizes" in matches(ranks, "%%ranks\nshard_s")
    assert "cannot tell more" in str(reply(ranks, ranks.client.inspect("%%ranks\nshard_sizes")))


def test_completion_equals_an_ordinary_cells(ranks):
    set_up = """import pandas as pd
table, frame, items = {"alpha": 1}, pd.DataFrame({"price": [1]}), [pd.Series([1])]
def fit(steps, learning_rate=0.1): pass"""
    typed = {
        "table['al": "alpha",
        "frame['pr": "price",
        "frame.pri": "price",
        "fit(3, learn": "learning_rate=",
        "items[0].he": "head",
        "fresh_name = 'a'\nfresh_n": "fresh_name",
        "fresh_name = 'a'\nfresh_name.upp": "upper",
        "run_proc": "run_process",
    }

    def completed(code):
        found = reply(ranks, ranks.client.complete(code))
        kept = code[: found["cursor_start"]]
        return {(kept + each).removeprefix("%%ranks\n") for each in found["matches"]}

    ranks.run(f"%%ranks\n{set_up}")
    on_ranks = {code: completed(f"%%ranks\n{code}") for code in typed}
    assert [code for code, end in typed.items() if end not in " ".join(on_ranks[code])] == []
    ranks.run(set_up)
    assert on_ranks == {code: completed(code) for code in typed}


def test_errors_input_and_the_values_of_the_others(ranks):
    out = ranks.attempt("%%ranks\nx = 1\n\nif x\n    pass")
    assert re.search(r"Cell In\[3\], line 4\s+if x", out.text), out.text
    assert "xspawn" not in out.text and "Traceback" not in out.text
    out, prompts = converse(ranks, "%%ranks\nname = input('Who? ')", ["a", "b"])
    assert sorted(prompts) == ["[rank 0] Who? ", "[rank 1] Who? "]
    assert sorted(ranks.value("xspawn.ranks['name']")) == ["a", "b"]
    out = ranks.attempt("%%ranks\n84 // rank")
    assert out.error == "ZeroDivisionError" and "[rank 1] 84" in out.text


def test_expressions_dealing_and_loop_variables(ranks):
    ranks.run("class Part:\n    def __init__(self, n): self.n = n\nOFFSET = 100")
    ranks.run("xspawn.ranks['part'] = [Part(3), Part(4)]")
    assert ranks.value("xspawn.ranks['part.n * 2 + rank + OFFSET']") == [106, 109]
    assert "2 ranks, and the list has 3" in ranks.attempt("xspawn.ranks['x'] = [1, 2, 3]").text
    assert ranks.attempt("xspawn.ranks['1 / rank']").error == "ZeroDivisionError"
    ranks.run("for rank, part in enumerate('abc'): pass")
    assert ranks.run("%%ranks\nsame = rank, part.n").text == ""
    assert ranks.value("xspawn.ranks['same']") == [(0, 3), (1, 4)]
