"""breakpoint() in workers, %xspawn debug and %xspawn timeline."""

import re
import urllib.parse

import pytest

from conftest import with_both_kinds

pytestmark = pytest.mark.slow

PAUSE = """
def pause(x):
    doubled = 2 * x
    breakpoint()
    return doubled
"""


def converse(kernel, code, answers):
    out, prompts = kernel.start(code, allow_stdin=True), []
    for answer in answers:
        prompts.append(kernel.prompt())
        kernel.client.input(answer)
    return kernel.finish(out), prompts


@pytest.mark.parametrize("name", ["xspawn", "python3"])
def test_a_breakpoint_opens_a_prompt_for_one_rank_at_a_time(start_kernel, name):
    kernel = start_kernel(prelude="%load_ext xspawn\nimport os, xspawn", name=name)
    kernel.run(PAUSE)
    code = "print(xspawn.launch(lambda: pause(int(os.environ['RANK']) + 20), nprocs=2))"
    out, prompts = converse(kernel, code, ["p doubled", "!doubled += 100", "c"] * 2)
    assert sorted({*prompts[:3]} | {*prompts[3:]}) == ["(Pdb, rank 0) ", "(Pdb, rank 1) "]
    assert len({*prompts[:3]}) == 1
    assert re.search(r"> Cell In\[1\], line [34], in pause", out.text)
    assert all(text in out.streams for text in ("40\n", "42\n", "[140, 142]"))


@pytest.mark.parametrize(
    "code",
    [
        "in_worker(pause, 4)",
        "in_worker(lambda: None); ProcessPoolExecutor(1).submit(run_process, pause, 4).result()",
        "child = mp.get_context('fork').Process(target=pause, args=[4]); child.start(); child.join()",
    ],
)
def test_any_worker_can_stop_at_a_breakpoint(kernel, code):
    kernel.run(PAUSE)
    out, _ = converse(kernel, code, ["p doubled * 111", "next", "continue"])
    assert "888" in out.streams
    assert out.error is None


def test_a_breakpoint_that_nobody_can_answer_is_passed(notebook):
    notebook.run(PAUSE)
    out = notebook.run("assert in_worker(pause, 4) == 8", allow_stdin=False)
    assert "this breakpoint is passed" in out.text


def test_a_breakpoint_after_its_cell_waits_for_the_magic(kernel):
    kernel.run(PAUSE)
    out = kernel.run(
        "child = mp.Process(target=lambda: (time.sleep(0.5), pause(4))); child.start()"
    )
    kernel.pump_until(lambda: "`%xspawn debug` opens its prompt" in out.text)
    converse(kernel, "%xspawn debug", ["p x", "c"])
    assert kernel.value("child.join() or child.exitcode") == 0


def test_the_stop_button_ends_a_prompt(kernel):
    kernel.run(PAUSE)
    out = kernel.start("xspawn.launch(pause, [1], nprocs=2)", allow_stdin=True)
    kernel.prompt()
    kernel.manager.interrupt_kernel()
    assert kernel.finish(out).error == "KeyboardInterrupt"
    assert "No worker is running" in kernel.run("%xspawn ps").text


@pytest.mark.parametrize(
    "call", ["pool.map(pause, range(40), 1)", "list(executor.map(pause, range(40)))"]
)
def test_quitting_at_one_breakpoint_ends_the_map(kernel, call):
    kernel.run(PAUSE + "pool, executor = mp.Pool(2), ProcessPoolExecutor(2)")
    code = f"import bdb\ntry: {call}\nexcept bdb.BdbQuit: print('it has ended')"
    assert "it has ended" in converse(kernel, code, ["q"])[0].text
    assert "246" in converse(kernel, "pool.apply(pause, [123])", ["c"])[0].text


def test_explain_says_that_there_is_no_such_name(notebook):
    for name in ("nope", "os.nope", "no such"):
        out = notebook.attempt(f"%xspawn explain {name}")
        assert "no such name" in out.text and "Traceback" not in out.text


@pytest.mark.parametrize("call", ["xspawn.launch(start, nprocs=1)", "run_process(start)"])
def test_an_exit_names_its_line(notebook, call):
    notebook.run("def start():\n    sys.exit('bad config')")
    text = notebook.attempt(call).text
    assert re.search(r"exited with code 1.*In\[\d+\], line 2, in start", text, re.DOTALL), text


def test_debug_shows_the_failed_workers_frames_and_variables(kernel):
    assert "No worker has raised" in kernel.run("%xspawn debug").text
    kernel.run("""
        import numpy as np
        class Hostile:
            def __init__(self): self.size = 3
            def __repr__(self): os._exit(9)
        def inner(batch, odd):
            weights, text = np.zeros((1000, 30)), "<b>" * 10_000
            return batch[7]
        def outer():
            step = 41 + int(os.environ["RANK"])
            time.sleep(600) if step == 41 else inner([1, 2], Hostile())
    """)
    assert kernel.attempt("xspawn.launch(outer, nprocs=2)").error == "IndexError"
    text = kernel.run("%xspawn debug").text
    wanted = r"rank 1 failed.*line 10, in outer.*step += +42.*line 7, in inner.*batch += +\[1, 2\].*Hostile\(size=3\).*ndarray \(1000, 30\) float64.*IndexError"
    assert re.search(wanted, text, re.DOTALL), text
    assert len(text) < 2000
    kernel.attempt("in_worker(inner, 'pool', 0)")
    assert "'pool'" in kernel.run("%xspawn debug").text
    assert "step" in kernel.run("%xspawn debug rank 1").text


def picture_in(shown):
    return urllib.parse.unquote(shown["text/html"])


def seconds_in(row):
    times = re.findall(r"([\d.]+) (m?s)\b", row)
    return [float(number) / (1000 if unit == "ms" else 1) for number, unit in times]


def test_the_timeline_shows_imbalance(kernel):
    assert "No worker has run yet" in kernel.run("%xspawn timeline").text
    kernel.run(
        "pool = mp.Pool(2)\nboth = mp.Barrier(2)\npool.map(lambda _: both.wait(), range(2), 1);"
    )
    kernel.run("pool.map(lambda t: (both.wait(), time.sleep(t)), [0, 1.5], 1);")
    kernel.run("pool.close(); pool.join()")
    shown = kernel.run("%xspawn timeline").displays[0]
    title, header, *rows = shown["text/plain"].splitlines()
    assert title == "The workers of In[3]"
    assert all(word in header for word in ("starting", "loading", "working", "idle"))
    quick, slow = sorted(rows, key=lambda row: row.count("#"))
    assert slow.count("#") > quick.count("#")
    assert seconds_in(slow)[2] >= 1.5
    assert seconds_in(quick)[3] > seconds_in(slow)[3]
    assert picture_in(shown).count("<text") > 10


def test_the_timeline_survives_many_tasks_and_escapes_names(kernel):
    kernel.run("""
        child = mp.Process(name="<i>"); child.start(); child.join()
        with mp.Pool(1) as pool:
            pool.map(time.sleep, [0] * 3000 + [1] + [0] * 3000, 1)
    """)
    shown = kernel.run("%xspawn timeline").displays[0]
    assert seconds_in(shown["text/plain"].splitlines()[-1])[2] >= 1
    assert "#" in shown["text/plain"].splitlines()[-1]
    assert "<i>" not in picture_in(shown)


@with_both_kinds
def test_pdb_counts_lines_as_the_cell_does_and_shows_no_frame_of_ours(kernel, forks):
    kernel.run("def unused(): pass\n\n\ndef outer():\n    return pause(4)")
    kernel.run("other = 1\n\ndef pause(x):\n    breakpoint()\n    x += 1\n    x += 2\n    return x")
    lacked = 9 if forks else 1  # A fork has all the lines of the cell.
    commands = ["w", "ll", "b 7", "c", "p x * 100", f"b {lacked}", "c"]
    out, _ = converse(kernel, "in_worker(outer)", commands)
    assert re.search(
        r"In\[1\], line 5, in outer.*In\[2\], line [45], in pause", out.text, re.DOTALL
    )
    assert re.search(r"\n  3 \s+def pause\(x\):\n", out.text), out.text
    assert re.search(
        rf"Breakpoint 1 at Cell In\[2\], line 7.*700.*line {lacked} of In\[2\] is not",
        out.text,
        re.DOTALL,
    )
    assert ".py" not in out.text


FAIL = """
import numpy as np
LIMIT = 3
def inner(row):
    table, held = np.arange(6).reshape(2, 3), open(os.devnull)
    return row[LIMIT]
def outer(n=0):
    return inner([n + 41])
"""


def test_a_global_that_refuses_every_question_does_not_hide_the_failure(kernel):
    kernel.run("""
        class Unbound:
            @property
            def __class__(self): raise RuntimeError("outside a request")
        def make(): global request; request = Unbound()
        def fail(n):
            make()
            return [request][n]
    """)
    assert kernel.attempt("in_worker(fail, 41)").error == "IndexError"
    assert "42" in converse(kernel, "%debug", ["p n + 1", "q"])[0].text


def test_debug_opens_in_the_workers_failing_frame(either):
    either.run(FAIL)
    for call in (
        "in_worker(outer)",
        "ProcessPoolExecutor(1).submit(outer).result()",
        "xspawn.launch(outer, nprocs=2)",
    ):
        assert either.attempt(call).error == "IndexError"
        typed = ["p row[0] * 1000 + int(table.sum()) + LIMIT", "p held", "up", "p n - 7", "q"]
        out, _ = converse(either, "%debug", typed)
        assert re.search(r"-> 5 +return row.*41018.*not kept.*-> 7 .*-7", out.text, re.DOTALL), (
            out.text
        )
        assert "xspawn/" not in out.text
    either.attempt("(lambda own: 1 / 0)(55)")
    assert "56" in converse(either, "%debug", ["p own + 1", "q"])[0].text


TRAINING = """
import pandas as pd, threading, torch
class Digits(torch.utils.data.Dataset):
    def __init__(self): self.lock, self.rows = threading.Lock(), [5, 6]
    def __len__(self): return 3
    def __getitem__(self, index): return self.rows[index]
def load(): return list(torch.utils.data.DataLoader(Digits(), num_workers=1))
def step():
    small, large = torch.nn.Linear(2, 1), torch.nn.Sequential(*[torch.nn.Linear(900, 900) for _ in "ab"])
    loss = small(torch.tensor([1.0, 2.0])).sum(); loss.backward()
    images, frame = torch.zeros(64, 3, 224, 224), pd.DataFrame({"a": range(10**6)})
    corner, elsewhere = images[0, 0, 0, :2] + 7, torch.zeros(5, 6, device="meta")
    raise ValueError
"""


def answers(kernel, *expressions):
    out, _ = converse(kernel, "%debug", [*(f"p 'is', {each}" for each in expressions), "q"])
    return re.findall(r"(?m)^\('is', (.*)\)$", out.text)


@with_both_kinds
def test_debug_has_tensors_and_models_and_follows_a_loader_into_its_dataset(kernel):
    kernel.run(TRAINING)
    kernel.attempt("in_worker(step)")
    wanted = {
        "small.weight.grad.tolist(), type(small.bias).__name__": "[[1.0, 2.0]], 'Parameter'",
        "corner.tolist(), loss.requires_grad": "[7.0, 7.0], True",
        "images.shape, images.dtype, images.size(1)": "torch.Size([64, 3, 224, 224]), torch.float32, 3",
        "large[1].weight.shape, elsewhere.device.type": "torch.Size([900, 900]), 'meta'",
        "frame.shape, list(frame.columns)": "(1000000, 1), ['a']",
    }
    assert answers(kernel, *wanted) == list(wanted.values())
    for call in ("load()", "xspawn.launch(load, nprocs=1)"):
        assert kernel.attempt(call).error == "IndexError"
        assert answers(kernel, "index, self.rows") == ["2, [5, 6]"]
    kernel.attempt(
        "list(torch.utils.data.DataLoader([torch.ones(2), torch.ones(3)], 2, num_workers=1))"
    )
    assert answers(kernel, "[len(each) for each in batch]") == ["[2, 3]"]


def test_debug_has_a_librarys_frames_earlier_exceptions_and_lengths(notebook):
    notebook.attempt("import json\nin_worker(json.loads, '[1,,]')")
    assert answers(notebook, "s") == ["'[1,,]'"]
    notebook.attempt("""
        def look_up(key): return {}[key]
        def load():
            text = "x" * 5_000_000
            try: look_up(41)
            except KeyError as error: raise ValueError from error
        in_worker(load)
    """)
    typed = ["p len(text)", "p text[0]", "exceptions", "exceptions 0", "p key + 1", "q"]
    text = converse(notebook, "%debug", typed)[0].text
    assert re.search(r"5000000\n.*too large to keep.*KeyError\('41'\).*\n42\n", text, re.DOTALL), (
        text
    )


def test_debug_opens_the_latest_failure_also_if_that_was_a_plain_process(either):
    either.run(FAIL)
    either.run("run_process(outer, 1)")
    assert answers(either, "row") == ["[42]"]
    either.attempt("in_worker(outer, 2)")
    assert answers(either, "row") == ["[43]"]
    either.run("run_process(outer, 3)")
    assert answers(either, "row") == ["[44]"]
    either.attempt("outer(4)")
    assert answers(either, "row") == ["[45]"]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("mp.Pool(2).map(invert, items)", "0"),
        ("mp.Pool(2).map(invert, items, 7)", "0"),
        ("mp.Pool(2).starmap(invert, zip(items))", "(0,)"),
        ("list(mp.Pool(2).imap(invert, iter(items)))", "0"),
        ("list(mp.Pool(2).imap_unordered(invert, items, 4))", "0"),
        ("list(ProcessPoolExecutor(2).map(invert, items, chunksize=5))", "0"),
    ],
)
def test_a_failed_map_names_its_item(kernel, call, named):
    out = kernel.attempt(f"items, invert = range(-23, 20), lambda n: 1 / n\n{call}")
    assert f"The item at index 23 failed: {named}\n" in out.text
    assert "The item" not in kernel.attempt("in_worker(invert, 0)").text


def test_a_map_whose_worker_dies_names_its_item(kernel):
    out = kernel.attempt("mp.Pool(2).map(lambda s: s == 'c' and os._exit(3), 'abcd', 1)")
    assert "The item at index 2 failed: 'c'" in out.text
