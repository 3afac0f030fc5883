"""%ranks and %%ranks."""

import re

import pytest


@pytest.fixture
def ranks(notebook):
    notebook.run("%ranks start 3")
    notebook.run("%%ranks\nrank = int(os.environ['RANK'])")
    yield notebook
    notebook.run("%ranks stop")
    assert "No worker is running" in notebook.run("%xspawn ps").text


def test_ranks_keep_their_state_and_some_can_be_chosen(ranks):
    ranks.run("%%ranks\nseen = [rank]")
    ranks.run("%%ranks [0,2]\nseen.append('ends')")
    ranks.run("%%ranks 1-2\nseen.append('late')\nonly = 1")
    assert ranks.value("xspawn.ranks['seen']") == [[0, "ends"], [1, "late"], [2, "ends", "late"]]
    assert "'only' is not defined on rank 0" in ranks.attempt("xspawn.ranks['only']").text
    assert "names none of the ranks 0 to 2" in ranks.attempt("%%ranks 3\npass").text
    assert ranks.value("'seen' in globals()") is False


@pytest.mark.cross_section
def test_ranks_follow_the_notebooks_definitions(ranks):
    ranks.run(
        "SCALE = 2\nclass Box:\n    def size(self): return SCALE * rank\ndef double(x): return 2 * x"
    )
    ranks.run("%%ranks\nbox = Box()\ndef mine(): return double(SCALE)\nfirst = box.size()")
    ranks.run("SCALE = 10\ndef double(x): return 3 * x")
    ranks.run("%%ranks\nsecond = [mine() for _ in range(1)]")
    assert ranks.value("xspawn.ranks['first'], xspawn.ranks['second']") == ([0, 2, 4], [[30]] * 3)
    assert ranks.value("[type(box) is Box for box in xspawn.ranks['box']]") == [True] * 3


def test_gathering_into_the_same_name_leaves_the_ranks_theirs(ranks):
    ranks.run("%%ranks\nloss = rank / 2")
    ranks.run("loss = xspawn.ranks['loss']")
    ranks.run("%%ranks\nloss += 1")
    ranks.run("del loss")
    ranks.run("%%ranks\nloss += 1")
    assert ranks.value("xspawn.ranks['loss']") == [2, 2.5, 3]
    ranks.run("loss = 7")
    assert "has changed `loss`, which replaces" in ranks.run("%%ranks\nloss += 1").text
    assert ranks.value("xspawn.ranks['loss']") == [8, 8, 8]


def test_each_ranks_last_expression_and_rich_output_show(ranks):
    out = ranks.run("%%ranks\ntime.sleep(0.2 - rank / 10) or rank * 11")
    assert re.findall(r"\[rank \d\] \d+", out.text) == ["[rank 0] 0", "[rank 1] 11", "[rank 2] 22"]
    assert "2222" not in ranks.run("%%ranks 2\nrank * 1111;").text
    out = ranks.run("%%ranks 1\nfrom IPython.display import HTML\nHTML('<b>bold</b>')")
    assert any(data.get("text/html") == "<b>bold</b>" for data in out.displays)
    out = ranks.run("%%ranks 0\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert sum("image/png" in data for data in out.displays) == 1


def test_an_exception_names_its_line_and_rank_and_costs_no_state(ranks):
    out = ranks.attempt("%%ranks\n\nkept = rank\n1 / (rank and 0) if rank else 0")
    assert out.error == "ZeroDivisionError"
    assert re.search(r"Cell In\[\d+\], line 4.*rank [12]: the same failure", out.text, re.DOTALL)
    assert "run_cell_magic" not in out.text
    assert ranks.value("xspawn.ranks['kept']") == [0, 1, 2]
    assert ranks.attempt("%%ranks\nsys.exit(2)").error == "RuntimeError"
    assert ranks.attempt("%%ranks\nif").error == "SyntaxError"


def test_an_interrupt_costs_no_state(ranks):
    out = ranks.interrupt_when(
        "%%ranks\nprint('up')\ntime.sleep(600)", lambda out: out.streams.count("up") == 3
    )
    assert out.error == "KeyboardInterrupt"
    assert "cannot be freed" not in out.text
    assert ranks.value("xspawn.ranks['rank']") == [0, 1, 2]


def test_one_press_ends_a_prompt(ranks):
    out = ranks.start("%%ranks 0\ninput()")
    ranks.prompt()
    ranks.manager.interrupt_kernel()
    assert ranks.finish(out, 20).error == "KeyboardInterrupt"
    assert ranks.value("xspawn.ranks['rank']") == [0, 1, 2]


def test_a_dead_rank_is_reported_with_the_way_on(ranks):
    out = ranks.attempt("%%ranks 1\nos._exit(4)")
    assert out.error == "WorkerLost"
    assert "exited with code 4" in out.text
    assert "rank 1 ended earlier. `%ranks restart`" in ranks.attempt("%%ranks\npass").text
    ranks.run("%ranks restart")
    assert ranks.run("%%ranks\nprint('back')").streams.count("back") == 3


@pytest.mark.slow
def test_ranks_that_are_stuck_in_a_collective_say_so(kernel):
    kernel.run("%ranks start 2")
    kernel.run("%%ranks\nimport torch.distributed as dist\ndist.init_process_group('gloo')")
    out = kernel.attempt("%%ranks\nassert dist.get_rank() == 0, 'early'\ndist.barrier()")
    assert out.error == "AssertionError"
    assert re.search(r"The others wait for it:\s+rank 0 at In\[\d+\] line 3", out.text)
    assert "rank 0: still at an earlier cell" in kernel.attempt("%%ranks\npass").text
    kernel.run("%%ranks 1\ndist.barrier()")
    kernel.run("%%ranks\ndist.barrier()")
    out = kernel.interrupt_when(
        "%%ranks 0\ndist.barrier()", lambda out: "waiting in barrier" in out.text
    )
    assert re.search("rank 0 cannot be freed.*`%%ranks 1`.*%ranks restart", out.text)
    kernel.run("%ranks restart")
    kernel.run(
        "%%ranks\nimport torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()"
    )


def test_ranks_that_were_never_started_are_named(notebook):
    assert "%ranks start 2" in notebook.attempt("%%ranks\npass").text
    assert "%ranks start 2" in notebook.attempt("xspawn.ranks['x']").text
    assert "nprocs must be at least 1" in notebook.attempt("%ranks start 0").text
