"""The kernel itself: signals, floods, replies and its end."""

import os
import random
import signal
import sys
import time

import pytest

from harness import wait_until


def replies(kernel, count):
    found = [kernel.client.get_shell_msg(timeout=30) for _ in range(count)]
    assert not kernel.client.shell_channel.msg_ready()
    return found


def forget_replies(kernel):
    request = kernel.client.kernel_info()
    while kernel.client.get_shell_msg(timeout=30)["parent_header"]["msg_id"] != request:
        pass


def test_workers_use_this_environments_python_whatever_is_on_path(start_kernel):
    kernel = start_kernel(env={"PATH": "/usr/bin:/bin"})
    programs = kernel.value("sys.executable, in_worker(lambda: sys.executable)")
    assert [os.path.realpath(program) for program in programs] == [
        os.path.realpath(sys.executable)
    ] * 2


def test_signals_while_idle_are_harmless(kernel):
    kernel.run("signal.signal(signal.SIGCHLD, lambda *_: None)")
    for _ in range(50):
        os.kill(kernel.pid, signal.SIGCHLD)
        kernel.manager.interrupt_kernel()
        time.sleep(0.002)
    time.sleep(0.1)
    assert kernel.value("6 * 7") == 42


def test_an_interrupt_by_message(kernel):
    out = kernel.start("print('go'); time.sleep(60)")
    kernel.pump_until(lambda: "go" in out.text)
    kernel.client.control_channel.send(kernel.client.session.msg("interrupt_request", {}))
    assert kernel.finish(out, 10).error == "KeyboardInterrupt"


def test_a_storm_of_interrupts_loses_no_reply(kernel):
    kernel.run("import asyncio")
    forget_replies(kernel)
    cells = [
        "for _ in range(20): print(1); display(2)",
        "await asyncio.sleep(0.005); print(1)",
        "input()",
    ]
    outs = [kernel.start(cells[n % 3]) for n in range(150)]
    rng = random.Random(0)
    while not outs[-1].idle:
        os.kill(kernel.pid, signal.SIGINT)
        deadline = time.monotonic() + rng.random() / 100
        while time.monotonic() < deadline:
            kernel.pump(0.001)
        assert kernel.manager.is_alive()
    assert [r["parent_header"]["msg_id"] for r in replies(kernel, 150)] == [
        out.request for out in outs
    ]
    assert all(out.idle for out in outs)
    assert {out.error for out in outs} <= {None, "KeyboardInterrupt"}
    assert kernel.run("await asyncio.sleep(0, 7)").displays == [{"text/plain": "7"}]
    assert kernel.run("print(in_worker(abs, -1))").text == "1\n"


def test_floods_lose_nothing(kernel):
    out = kernel.run("for n in range(100_000): print(n)")
    assert out.streams.split() == [str(n) for n in range(100_000)]
    assert len(out.messages) < 200
    out = kernel.start("for n in range(6000): display(n)")
    time.sleep(3)  # A front end that is slow to read.
    assert [data["text/plain"] for data in kernel.finish(out).displays] == [
        str(n) for n in range(6000)
    ]


def test_streams_are_real_text_files(notebook):
    out = notebook.run(r"""
        import subprocess
        sys.stdout.reconfigure(line_buffering=True)
        subprocess.run(["echo", sys.stdout.encoding], stdout=sys.stdout)
        print("\ud800")
        sys.stdout.buffer.write(b"\xe2\x82"); time.sleep(0.2); sys.stdout.buffer.write(b"\xac")
        display({"application/json": [float("nan"), "\ud800"]}, raw=True)
    """)
    assert out.streams == "utf-8\n\\ud800\n€"
    assert out.displays == [{"application/json": ["nan", "?"]}]


def test_a_broken_stdout_can_be_put_right(kernel):
    kernel.run("sys.stdout = None")
    assert kernel.run("sys.stdout = sys.__stdout__; print(1)").text == "1\n"


def test_an_interrupt_while_a_magic_loads_does_not_lose_it(kernel):
    kernel.run("""
        def interrupt_import(event, args):
            if event == "import" and args[0] == "timeit": signal.raise_signal(signal.SIGINT)
        sys.addaudithook(interrupt_import)
    """)
    assert kernel.attempt("%time time.sleep(600)", within=30).error == "KeyboardInterrupt"
    assert "Wall time" in kernel.run("%time 1").text


@pytest.mark.cross_section
def test_output_keeps_its_order(notebook):
    out = notebook.run(
        "print('a', end=''); print('b', file=sys.stderr); display(1); print('c', end=''); 2"
    )
    assert out.text == "ab\n1\nc2\n"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("{}['k']", "KeyError"),
        ("raise ValueError('\\ud800')", "ValueError"),
        ("raise ExceptionGroup('both', [KeyError(1), OSError(2)])", "ExceptionGroup"),
        ("try: raise ExceptionGroup('one', [KeyError()])\nfinally: [][0]", "IndexError"),
        ("class Odd:\n    def __repr__(self): raise OSError\nOdd()", "OSError"),
        ("%no_such_magic", "UsageError"),
        ("def broken(:", "SyntaxError"),
    ],
)
def test_an_error_gets_an_error_reply(notebook, code, name):
    forget_replies(notebook)
    notebook.attempt(code)
    [reply] = replies(notebook, 1)
    assert (reply["content"]["status"], reply["content"]["ename"]) == ("error", name)


def test_a_malformed_or_unknown_request_gets_a_reply(notebook):
    forget_replies(notebook)
    for kind, content in [
        ("execute_request", {"code": 5}),
        ("complete_request", {"code": []}),
        ("odd_request", {}),
    ]:
        message = notebook.client.session.msg(kind, content)
        notebook.client.shell_channel.send(message)
        notebook.finish(notebook.outputs[message["header"]["msg_id"]])
        [reply] = replies(notebook, 1)
        assert (reply["msg_type"], reply["content"]["status"]) == (
            kind.replace("request", "reply"),
            "error",
        )


def test_cells_behind_an_error_are_aborted_and_later_ones_run(notebook):
    forget_replies(notebook)
    outs = [
        notebook.start(code, stop_on_error=True) for code in ("time.sleep(0.5); 1 / 0", "ran = 1")
    ]
    assert [reply["content"]["status"] for reply in replies(notebook, 2)] == ["error", "aborted"]
    notebook.finish(outs[1])
    assert notebook.value("'ran' in globals()") is False


@pytest.mark.cross_section
def test_input_can_be_answered_or_interrupted(kernel):
    out = kernel.start("print(input('name? ').upper())", allow_stdin=True)
    assert kernel.client.get_stdin_msg(timeout=20)["content"]["prompt"] == "name? "
    kernel.client.input("ada")
    assert kernel.finish(out).text == "ADA\n"
    out = kernel.start("input()", allow_stdin=True)
    kernel.client.get_stdin_msg(timeout=20)
    time.sleep(0.1)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(out, 10).error == "KeyboardInterrupt"


def test_await_plots_and_completion(notebook):
    notebook.run("import asyncio\nawait asyncio.sleep(0)\n%load_ext xspawn")
    assert (
        "image/png" in notebook.run("import matplotlib.pyplot as plt\nplt.plot([1]);").displays[0]
    )
    assert (
        "in_worker"
        in notebook.client.complete("in_wor", reply=True, timeout=30)["content"]["matches"]
    )


def test_shutdown_runs_exit_handlers_and_flushes_files(kernel):
    kernel.run("""
        import atexit
        unflushed = open("data", "w"); unflushed.write("kept")
        pool = ProcessPoolExecutor(1); pool.submit(time.sleep, 60)
        atexit.register(lambda: open("handled", "w").close())
    """)
    process = kernel.manager.provisioner.process
    kernel.close()
    assert process.returncode == 0
    assert (kernel.folder / "data").read_text() == "kept"
    assert (kernel.folder / "handled").exists()


def test_a_crashed_kernels_last_words_reach_the_servers_log(start_kernel, tmp_path):
    with open(tmp_path / "server.log", "w") as log:
        kernel = start_kernel(log=log)
    kernel.start("def doomed():\n    os.write(2, b'assertion 42 failed\\n'); os.abort()\ndoomed()")
    wait_until(lambda: not kernel.manager.is_alive())
    text = (tmp_path / "server.log").read_text()
    assert "assertion 42 failed" in text
    assert "line 2 in doomed" in text
