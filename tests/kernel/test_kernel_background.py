"""What goes on beside a cell: threads, asyncio tasks, GUI toolkits and forks."""

import os
import re
import signal

from harness import wait_until


def test_a_thread_prints_and_displays_in_the_cell_that_started_it(notebook):
    first = notebook.run("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        go, pool = threading.Event(), ThreadPoolExecutor(1)
        pool.submit(int).result()
        def work():
            go.wait()
            print("a", end=""); print("b", file=sys.stderr); display(1)
            inner = threading.Thread(target=print, args=("inner",)); inner.start(); inner.join()
            for n in range(20_000): print(n, file=[sys.stdout, sys.stderr][n % 2])
        thread = threading.Thread(target=work); thread.start()
    """)
    second = notebook.run(
        "go.set(); thread.join(); pool.submit(print, 'pool').result(); pool.shutdown()"
    )
    assert second.text == "pool\n"
    assert first.text.startswith("ab\n1\ninner\n")
    for name, start in (("stdout", 0), ("stderr", 1)):
        text = "".join(each["text"] for each in first.contents("stream") if each["name"] == name)
        assert text.split()[1:] == [str(n) for n in range(start, 20_000, 2)]
    assert len(first.messages) < 4000


def test_a_subprocess_keeps_its_cell_past_requests_that_nobody_sees(notebook):
    out = notebook.run("os.system('(until test -e go; do sleep 0.02; done; echo late) &');")
    notebook.run("", silent=True)
    notebook.client.complete("o", reply=True, timeout=30)
    (notebook.folder / "go").touch()
    notebook.pump_until(lambda: out.text == "late\n", 20)


def test_tasks_run_while_idle_and_print_in_their_cell(notebook):
    first = notebook.run("""
        import asyncio
        async def watch(name):
            while not os.path.exists("go"):
                await asyncio.sleep(0.01)
            print(name)
        async def leave(): sys.exit(1)
        assert asyncio.run(asyncio.sleep(0, "as in a script")) == "as in a script"
        tasks = [asyncio.create_task(watch("one")), asyncio.ensure_future(watch("two")), asyncio.create_task(leave())]
    """)
    second = notebook.run("await asyncio.sleep(0)")
    notebook.manager.interrupt_kernel()
    (notebook.folder / "go").touch()
    notebook.pump_until(lambda: sorted(first.text.split()) == ["one", "two"], 20)
    assert second.text == ""
    assert notebook.value("type(tasks[2].exception()).__name__") == "SystemExit"


def test_tasks_get_as_far_between_queued_cells_as_on_ipykernel(start_kernel):
    def steps_seen(name):
        kernel = start_kernel(prelude="import asyncio, os, time", name=name)
        kernel.start("""
            steps = []
            async def count():
                for _ in range(1000):
                    steps.append(None)
                    await asyncio.sleep(0)
            task = asyncio.ensure_future(count())
            time.sleep(1)  # The next cell arrives meanwhile.
        """)
        return int(kernel.run("print(len(steps))").text)

    assert steps_seen("xspawn") >= steps_seen("python3") > 0


def test_a_cell_can_run_loops_although_the_kernels_counts_as_running(notebook):
    notebook.run("""
        import asyncio
        kernels = asyncio.get_running_loop()
        async def which(): return asyncio.get_running_loop()
        assert kernels.run_until_complete(which()) is kernels
        assert asyncio.run(which()) is not kernels
        with asyncio.Runner() as runner:
            assert runner.run(which()) is runner.get_loop()
        other = asyncio.new_event_loop()
        assert other.run_until_complete(which()) is other
        other.close()
        assert asyncio.get_running_loop() is kernels and kernels.is_running()
        def in_fork():
            assert asyncio.run(asyncio.sleep(0, 1)) and asyncio._get_running_loop() is None
        child = mp.get_context("fork").Process(target=in_fork); child.start(); child.join()
        assert child.exitcode == 0
    """)
    nested = "async def outer(): asyncio.run(which())\nawait outer()"
    assert "cannot be called from a running event loop" in notebook.attempt(nested).text


def test_context_variables_outlast_a_cell_that_awaits(kernel):
    kernel.run(
        "import asyncio, decimal\nawait asyncio.sleep(0)\ndecimal.setcontext(decimal.Context(prec=3))"
    )
    assert kernel.value("str(decimal.Decimal(1) / 3)") == "0.333"


def test_a_cell_may_close_the_loop_or_give_it_to_a_thread(kernel):
    kernel.run("import asyncio, threading\nasyncio.get_event_loop().close()")
    assert kernel.run("await asyncio.sleep(0, 1)").text == "1\n"
    kernel.run("""
        loop, running = asyncio.get_event_loop(), threading.Event()
        loop.call_soon(running.set)
        threading.Thread(target=loop.run_forever, daemon=True).start(); running.wait()
    """)
    assert kernel.run("await asyncio.sleep(0, 2)").text == "2\n"
    assert kernel.value("asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 3), loop).result()") == 3


def test_stop_ends_a_cell_that_awaits_and_spares_earlier_tasks(notebook):
    notebook.run("""
        import asyncio
        earlier = asyncio.create_task(asyncio.sleep(600))
        async def waits():
            try:
                print("go"); await asyncio.sleep(600)
            finally:
                print("cleaned")
        async def blocks():
            print("go"); time.sleep(600)
    """)
    for code in ("await waits()", "await blocks()", "await asyncio.gather(blocks())"):
        out = notebook.interrupt_when(code, lambda out: "go" in out.text)
        assert out.error == "KeyboardInterrupt", code
        assert ("cleaned" in out.streams) == ("waits" in code)
    assert notebook.value(
        "asyncio.all_tasks(earlier.get_loop()) == {earlier}, earlier.cancel()"
    ) == (True, True)


def test_pressing_stop_again_frees_a_kernel_that_a_task_blocks(kernel):
    out = kernel.run("""
        import asyncio
        async def hog():
            print("go")
            while True: pass
        task = asyncio.create_task(hog())
    """)
    kernel.pump_until(lambda: "go" in out.text)

    def press():
        os.kill(kernel.pid, signal.SIGINT)
        return kernel.pump(0.1) and freed.messages

    freed = kernel.start("", silent=True)
    wait_until(press)
    kernel.finish(freed)
    assert kernel.value("type(task.exception()).__name__") == "KeyboardInterrupt"


def test_a_gui_toolkit_gets_its_turn_while_idle(kernel):
    kernel.run("""
        from IPython.terminal import pt_inputhooks
        def toolkit(context):
            while not context.input_is_ready():
                if os.path.exists("click"): os.rename("click", "handled")
                time.sleep(0.01)
        pt_inputhooks.register("toolkit", toolkit)
        %gui toolkit
    """)
    (kernel.folder / "click").touch()
    wait_until((kernel.folder / "handled").exists)
    assert kernel.run("import asyncio; await asyncio.sleep(0.01, 1)").text == "1\n"
    assert "No event loop integration" in kernel.attempt("%gui nonsense").text


def test_a_fork_prints_and_displays_into_the_cell(notebook):
    notebook.run("""
        from IPython.display import HTML
        def show():
            print("out"); print("err", file=sys.stderr); display(HTML("<b>rich</b>"))
    """)
    for code in (
        "child = mp.get_context('fork').Process(target=show); child.start(); child.join()",
        "if (pid := os.fork()) == 0:\n    show(); sys.exit(3)\nassert os.waitpid(pid, 0)[1] == 3 << 8",
    ):
        out = notebook.run(code)
        # Python's warning about forking with threads may come at any place among these.
        assert re.sub(r"/\S+ DeprecationWarning: .*\n.*\n", "", out.streams) == "out\nerr\n"
        assert [data["text/html"] for data in out.displays] == ["<b>rich</b>"]
    out = notebook.run("if (pid := os.fork()) == 0:\n    1 / 0\nos.waitpid(pid, 0)[1] >> 8")
    assert "ZeroDivisionError" in out.streams
    assert out.displays == [{"text/plain": "1"}]


def test_a_forks_progress_bar_is_drawn_as_text(kernel):
    out = kernel.run("""
        from tqdm.auto import tqdm
        def work():
            for _ in tqdm(range(3), desc="forked"): pass
        child = mp.get_context('fork').Process(target=work); child.start(); child.join()
    """)
    assert "forked: 100%" in out.text
