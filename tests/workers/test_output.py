"""Workers' output in the cell."""

import re

import pytest

from conftest import with_both_kinds


def test_output_arrives_while_the_worker_runs(notebook):
    out = notebook.start("""
        def talk():
            print("early")
            print("no newline", end="", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.01)
        run_process(talk);
    """)
    notebook.pump_until(lambda: out.text == "early\nno newline")
    (notebook.folder / "go").touch()
    notebook.finish(out)


@pytest.mark.parametrize("end", ["os._exit(0)", "os.kill(os.getpid(), 9)", "ctypes.string_at(8)"])
def test_last_words_survive_a_sudden_end(notebook, end):
    out = notebook.run(f"""
        import ctypes
        def talk():
            ctypes.CDLL(None).printf(b"native\\n")
            print("whole")
            print("half", end="")
            {end}
        run_process(talk);
    """)
    assert out.text.startswith("native\nwhole\nhalf")


@pytest.mark.cross_section
def test_both_streams_keep_their_order_and_split_characters_are_joined(notebook):
    out = notebook.run("""
        def talk():
            for n in range(50):
                print(n, file=sys.stderr if n % 2 else sys.stdout)
            os.write(1, b"\\xe2\\x82"); time.sleep(0.4); os.write(1, b"\\xac \\xff\\0\\n")
        run_process(talk);
    """)
    assert out.text == "".join(f"{n}\n" for n in range(50)) + "€ \ufffd\0\n"


def test_a_busy_workers_prints_keep_their_order_with_its_native_writes(notebook):
    out = notebook.run("""
        def talk():
            for n in range(60_000):
                print(n, end=" ")
                os.write(1, b"native\\n") if n % 997 == 0 else print()
        run_process(talk);
    """)
    assert out.text.splitlines() == [f"{n} {'' if n % 997 else 'native'}" for n in range(60_000)]


def test_labels_show_where_several_speak_and_can_be_turned_off(kernel):
    kernel.run("""
        meeting = mp.Barrier(2)
        def talk(n):
            meeting.wait(); print("hello"); meeting.wait()
        def both():
            with mp.Pool(2) as pool:
                pool.map(talk, range(2), 1)
    """)
    assert sorted(kernel.run("both()").text.splitlines()) == [
        "[worker 1] hello",
        "[worker 2] hello",
    ]
    assert kernel.run("%xspawn config labels off\nboth()").text == "hello\nhello\n"


def test_output_of_nested_workers_and_late_grandchildren_reaches_the_first_cell(notebook):
    first = notebook.run("""
        import subprocess
        def outer():
            in_worker(print, "nested")
            subprocess.Popen("while [ ! -e go ]; do sleep 0.02; done; echo late", shell=True)
        run_process(outer);
    """)
    assert "nested\n" in first.text
    assert notebook.run("open('go', 'w').close(); time.sleep(0.3)").text == ""
    notebook.pump_until(lambda: "late\n" in first.text)


@pytest.mark.cross_section
def test_displays_updates_and_clearing(notebook):
    out = notebook.run("""
        from IPython.display import HTML, clear_output, display
        def show():
            print("before")
            handle = display(HTML("<i>one</i>"), display_id=True)
            time.sleep(0.2)
            handle.update("two")
            time.sleep(0.2)
            clear_output(wait=True)
            print("after")
        in_worker(show)
    """)
    kinds = [m["msg_type"] for m in out.messages][2:-1]
    assert kinds == ["stream", "display_data", "update_display_data", "clear_output", "stream"]
    first, second = out.contents("display_data", "update_display_data")
    assert first["data"]["text/html"] == "<i>one</i>"
    assert first["transient"] == second["transient"] != {}


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_bars_update_in_place_one_line_each(notebook, module):
    out = notebook.run(f"""
        from {module} import tqdm
        meeting = mp.Barrier(2)
        def grind(n):
            for _ in tqdm(range(3), desc=f"job{{n}}", position=n, mininterval=0):
                meeting.wait(); time.sleep(0.15)
        with mp.Pool(2) as pool:
            pool.map(grind, range(2), 1)
    """)
    assert len(out.contents("display_data")) == 1
    panels = [data.get("text/plain", "") for data in out.displays]
    assert any(re.fullmatch(r"(\[worker \d\] job\d: +33%.*\n){2}", panel) for panel in panels), (
        panels
    )
    assert panels[-1] == ""
    assert re.fullmatch(r"(\[worker \d\] job\d: 100%.*\n){2}", out.streams), out.streams


def test_a_flood_shows_head_and_tail_and_is_all_in_the_log(kernel):
    before = kernel.processes()[0].memory_info().rss
    out = kernel.run("""
        def flood():
            for n in range(200_000):
                print(f"{n:06}", "x" * 500)
        run_process(flood);
    """)
    assert out.streams.startswith("000000 ")
    assert "\n199999 " in out.streams
    assert len(out.streams) < 2_700_000
    assert len(out.messages) < 1000
    assert kernel.processes()[0].memory_info().rss - before < 50_000_000
    path = re.search(r"is in (\S+)", kernel.run("%xspawn log").text)[1]
    assert path in out.streams
    with open(path) as log:
        assert [int(line[:6]) for line in log] == list(range(200_000))


def test_a_flood_of_displays_stays_under_jupyters_rate_limit(notebook):
    out = notebook.run("in_worker(lambda: [display(n) for n in range(6000)] and None)")
    assert len(out.messages) < 1600 + 400 * out.seconds
    dropped = re.search(r"(\d+) displays came too quickly", out.text)
    assert len(out.displays) + (int(dropped[1]) if dropped else 0) == 6000


@with_both_kinds
def test_warnings_and_printed_tracebacks_name_cells(notebook):
    out = notebook.run("""
        import traceback, warnings
        def talk():
            warnings.warn("careful")
            try:
                1 / 0
            except ZeroDivisionError:
                traceback.print_exc()
        in_worker(talk)
    """)
    assert re.search(r"Cell In\[\d+\], line 3: UserWarning: careful", out.text)
    assert re.search(r"Cell In\[\d+\], line 5, in talk\n +1 / 0", out.text)


def test_a_workers_name_stays_text_in_html(notebook):
    notebook.run(
        "child = mp.Process(target=time.sleep, args=(60,), name='<img src=x>'); child.start()"
    )
    [table] = notebook.run("%xspawn ps").displays
    notebook.run("child.terminate(); child.join()")
    assert "<img src=x>" in table["text/plain"]
    assert "<img" not in table["text/html"]


@pytest.mark.parametrize(
    "call",
    [
        "joblib.Parallel(2, 'loky')([joblib.delayed(print)('from', 'loky')]);",
        "loky.get_reusable_executor(1).submit(print, 'from', 'loky').result()",
    ],
)
def test_lines_of_lokys_own_workers_show_in_their_cell(kernel, call):
    assert kernel.run(f"import joblib, loky\n{call}").text == "from loky\n"


def test_a_figures_own_show_works_in_a_worker(notebook):
    out = notebook.run("""
        def draw():
            import matplotlib.pyplot as plt
            figure, axes = plt.subplots()
            axes.plot([1, 2]); figure.show()
        in_worker(draw)
    """)
    assert ["image/png" in data for data in out.displays] == [True]
    assert out.streams == ""


def test_a_worker_displays_any_integer(notebook):
    out = notebook.run(
        "in_worker(lambda: display({'application/json': {'n': 2**70}}, raw=True) or display(2**70))"
    )
    assert out.displays[0]["application/json"]["n"] == 2**70 and str(2**70) in out.text


@with_both_kinds
def test_what_a_task_prints_comes_before_what_the_cell_prints_of_its_result(either):
    out = either.run("""
        with mp.Pool(1) as pool:
            for n in range(200):
                print("asking", n)
                pool.apply(print, ["working", n])
                print("answered", n)
    """)
    steps = "asking", "working", "answered"
    assert out.text.splitlines() == [f"{step} {n}" for n in range(200) for step in steps]


def test_an_idle_workers_unfinished_line_comes_before_the_cells_next(kernel):
    out = kernel.run("""
        with mp.Pool(1) as pool:
            pool.apply(lambda: print("Loading...", end=" "))
            time.sleep(0.05)
            print("done")
    """)
    assert out.text.split() == ["Loading...", "done"]
