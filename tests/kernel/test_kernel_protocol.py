"""The kernel as front ends meet it: the protocol, prompts, the debugger and batch runners."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import unittest.mock
from datetime import UTC, datetime
from pathlib import Path

import jupyter_kernel_test
import nbformat
import pytest
from jupyter_client.connect import port_names, write_connection_file
from jupyter_client.manager import KernelManager

from harness import reserved_ports


class TestConformance(jupyter_kernel_test.KernelTests):
    kernel_name = "xspawn"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello')", "def f(x):\n  return x * 2\n\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x * 2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError('oops')"
    code_execute_result = ({"code": "1 + 2 + 3", "result": "6"},)
    code_display_data = (
        {"code": "display({'text/html': '<b>x</b>'}, raw=True)", "mime": "text/html"},
    )
    code_history_pattern = "1 + 2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"

    @classmethod
    def setUpClass(cls):
        cls.profile = tempfile.TemporaryDirectory()
        with unittest.mock.patch.dict(os.environ, IPYTHONDIR=cls.profile.name):
            super().setUpClass()
        cls.addClassCleanup(cls.profile.cleanup)


class TestWelcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name = "xspawn"
    support_iopub_welcome = True


def reply_to(kernel, request):
    while (reply := kernel.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != request:
        pass
    return reply


def send(kernel, kind, content, **options):
    message = kernel.client.session.msg(kind, content, **options)
    kernel.client.shell_channel.send(message)
    return kernel.finish(kernel.outputs[message["header"]["msg_id"]])


def test_completion_and_inspection_see_live_objects(notebook):
    notebook.run("prices = {'apple': 1}\ndef weigh(fruit, unit='g'):\n    'Weighs it.'")
    client = notebook.client
    found = reply_to(notebook, client.complete("'😀'; wei + 1", 8))["content"]
    assert (found["matches"], found["cursor_start"], found["cursor_end"]) == (["weigh"], 5, 8)
    assert found["metadata"]["_jupyter_types_experimental"][0]["type"] == "function"
    assert "apple" in reply_to(notebook, client.complete("prices['ap"))["content"]["matches"]
    assert "%xspawn" in reply_to(notebook, client.complete("%xsp"))["content"]["matches"]
    found = reply_to(notebook, client.inspect("weigh(", detail_level=1))["content"]
    assert "Weighs it." in found["data"]["text/plain"]
    assert reply_to(notebook, client.inspect("nothing_known"))["content"]["found"] is False


def test_a_request_brings_its_cell_id_and_expressions(kernel):
    kernel.run("get_ipython().events.register('pre_run_cell', lambda info: print(info.cell_id))")
    content = {"code": "x = 2", "silent": False, "user_expressions": {"a": "x * 21", "b": "y"}}
    out = send(kernel, "execute_request", content, metadata={"cellId": "cell-7"})
    assert out.text == "cell-7\n"
    values = reply_to(kernel, out.messages[0]["parent_header"]["msg_id"])["content"][
        "user_expressions"
    ]
    assert (values["a"]["data"]["text/plain"], values["b"]["ename"]) == ("42", "NameError")


def test_dates_tell_when_a_cell_ran(notebook):
    before = datetime.now(UTC)
    for _ in range(100):
        out = notebook.run("")
        reply = reply_to(notebook, out.request)
        busy, idle = (out.messages[at]["header"]["date"] for at in (0, -1))
        started, after = datetime.fromisoformat(reply["metadata"]["started"]), datetime.now(UTC)
        assert before <= started <= busy <= reply["header"]["date"] <= idle <= after
        before = after


def test_the_front_end_opens_lists_and_closes_comms(kernel):
    kernel.run("""
        import comm
        def opened(line, message):
            line.send({"echo": message["content"]["data"]})
            line.on_msg(lambda _: print(in_worker(abs, -4)) or time.sleep(60))
            line.on_close(lambda _: print("closed"))
        comm.get_comm_manager().register_target("echo", opened)
    """)
    out = send(kernel, "comm_open", {"comm_id": "1", "target_name": "echo", "data": 5})
    assert out.contents("comm_msg") == [{"comm_id": "1", "data": {"echo": 5}}]
    out = send(kernel, "comm_open", {"comm_id": "2", "target_name": "unknown", "data": {}})
    assert out.contents("comm_close") == [{"comm_id": "2", "data": {}}]
    listed = reply_to(kernel, kernel.client.comm_info())["content"]["comms"]
    assert listed == {"1": {"target_name": "echo"}}

    message = kernel.client.session.msg("comm_msg", {"comm_id": "1", "data": {}})
    kernel.client.shell_channel.send(message)
    out = kernel.outputs[message["header"]["msg_id"]]
    kernel.pump_until(lambda: out.text == "4\n")
    kernel.manager.interrupt_kernel()
    assert kernel.finish(out, 20).error == "KeyboardInterrupt"
    assert send(kernel, "comm_close", {"comm_id": "1", "data": {}}).text == "closed\n"


EXACT = {"zebra": 2**70 + 1, "apple": {"b": -(2**64) - 1, "a": [0.1, 10**400]}}
SHOW_EXACT = f"""
import comm
def show():
    display({{"application/json": {EXACT}}}, metadata={EXACT}, raw=True)
    comm.create_comm(target_name="exact", data={EXACT}, metadata={EXACT})
"""


@pytest.mark.parametrize("call", ["show()", "in_worker(show)"])
def test_json_keeps_its_order_and_its_large_integers(either, call):
    either.run(SHOW_EXACT + "import ipywidgets")
    out = either.run(call)
    [shown] = out.contents("display_data")
    [opening] = [each for each in out.messages if each["msg_type"] == "comm_open"]
    found = shown["data"]["application/json"], shown["metadata"]
    found += opening["content"]["data"], opening["metadata"]
    assert [repr(each) for each in found] == [repr(EXACT)] * 4
    assert sorted(shown) == ["data", "metadata", "transient"]


def test_json_from_the_front_end_keeps_them_too(kernel):
    kernel.run("""
        import comm
        line = comm.create_comm(target_name="exact")
        line.on_msg(lambda message: print(message["content"]["data"]))
    """)
    data = {"zebra": 10**40 + 1, "apple": {"b": -(2**64) - 1, "a": 0.1}}
    content = {"comm_id": kernel.value("line.comm_id"), "data": data}
    assert send(kernel, "comm_msg", content).text == f"{data}\n"


@pytest.mark.parametrize("name", ["xspawn", "python3"])
def test_a_cell_can_await_a_widget(start_kernel, name):
    kernel = start_kernel(prelude="", name=name)
    kernel.run("""
        import asyncio, ipywidgets
        slider, moved = ipywidgets.IntSlider(), asyncio.Future()
        slider.observe(lambda change: print("callback") or moved.set_result(change.new), "value")
    """)
    change = {"method": "update", "state": {"value": 7}, "buffer_paths": []}
    content = {"comm_id": kernel.value("slider.model_id"), "data": change}
    waiting = kernel.start("print('waiting')\nprint(await moved)")
    queued = kernel.start("print(slider.value + 1)")
    kernel.pump_until(lambda: waiting.text)
    message = kernel.client.session.msg("comm_msg", content)
    kernel.client.shell_channel.send(message)
    assert kernel.finish(queued, 20).text == "8\n"
    assert waiting.text == "waiting\n7\n"
    assert kernel.outputs[message["header"]["msg_id"]].text == "callback\n"


def test_the_welcome_has_objects_where_the_protocol_has(notebook):
    with notebook.manager.connect_iopub() as subscriber:
        assert subscriber.poll(30_000)
        _, welcome = notebook.client.session.clone().recv(subscriber)
    assert welcome["msg_type"] == "iopub_welcome"
    assert (welcome["parent_header"], welcome["metadata"]) == ({}, {})


def prompt_of(kernel):
    return kernel.client.get_stdin_msg(timeout=30)


def answer(kernel, value, prompt=None):
    client = kernel.client
    client.stdin_channel.send(client.session.msg("input_reply", {"value": value}, parent=prompt))


def test_a_late_answer_is_not_taken_for_the_next(kernel):
    out = kernel.start("input()")
    abandoned = prompt_of(kernel)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(out, 10).error == "KeyboardInterrupt"
    answer(kernel, "late")
    kernel.run("time.sleep(0.2)")  # For it to arrive, since it travels on another socket.
    out = kernel.start("import getpass; print(getpass.getpass())")
    assert prompt_of(kernel)["content"] == {"prompt": "Password: ", "password": True}
    answer(kernel, "later still", abandoned)
    answer(kernel, "secret")
    assert kernel.finish(out).text == "secret\n"


def test_input_in_a_signal_handler_and_beside_threads(kernel):
    out = kernel.start("""
        import threading
        signal.signal(signal.SIGUSR1, lambda *_: print(input("inner")))
        threading.Thread(target=lambda: (time.sleep(0.2), print("thread runs"))).start()
        print(input("outer"))
    """)
    outer = prompt_of(kernel)
    kernel.pump_until(lambda: "thread runs" in out.text)
    os.kill(kernel.pid, signal.SIGUSR1)
    answer(kernel, "one", inner := prompt_of(kernel))
    kernel.pump_until(lambda: "one" in out.text)
    answer(kernel, "two", outer)
    assert (inner["content"]["prompt"], kernel.finish(out).text) == (
        "inner",
        "thread runs\none\ntwo\n",
    )
    assert not kernel.client.stdin_channel.msg_ready()

    raising = "signal.raise_signal(signal.SIGUSR1)"
    assert kernel.attempt(raising, allow_stdin=False).error == "StdinNotImplementedError"
    out = kernel.start(raising)
    prompt_of(kernel)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(out, 10).error == "KeyboardInterrupt"


def test_pdb_prompts_and_can_be_stopped(kernel):
    kernel.attempt("def fail(n): raise ExceptionGroup('g', [KeyError()])\nfail(6)")
    out = kernel.start("%debug")
    for command in ("p n * 7", "q"):
        answer(kernel, command, prompt_of(kernel))
    assert "42" in kernel.finish(out).text
    out = kernel.start("breakpoint()\ntime.sleep(0)")
    prompt_of(kernel)
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.finish(out, 20).text
    assert kernel.value("6 * 7") == 42


def test_it_runs_over_ipc_with_an_empty_key(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(kernel_name="xspawn", transport="ipc", ip=str(tmp_path / "socket"))
    manager.session.key = b""
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        assert json.loads(Path(manager.connection_file).read_text())["key"] == ""
        reply = client.execute("", user_expressions={"x": "6 * 7"}, reply=True, timeout=30)
        assert reply["content"]["user_expressions"]["x"]["data"] == {"text/plain": "42"}
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_required_encryption_covers_all_five_sockets(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(kernel_name="xspawn", transport_encryption="required")
    with reserved_ports(manager):
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(timeout=60)
    try:
        shown = []
        reply = client.execute_interactive(
            "print(input())",
            timeout=30,
            stdin_hook=lambda request: client.input("secret"),
            output_hook=lambda message: shown.append(message["content"].get("text", "")),
        )
        assert (reply["content"]["status"], "".join(shown)) == ("ok", "secret\n")
        for name in port_names:
            # In ZeroMQ's greeting, a socket names the one mechanism that it accepts.
            with socket.create_connection((manager.ip, getattr(manager, name)), 30) as peer:
                peer.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
                assert peer.makefile("rb").read(32)[12:].rstrip(b"\0") == b"CURVE", name
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_a_broken_encryption_key_ends_the_kernel(tmp_path):
    file, _ = write_connection_file(
        str(tmp_path / "kernel.json"), curve_publickey=b"short", curve_secretkey=b"short"
    )
    run = subprocess.run(["xspawn-kernel", "-f", file], capture_output=True, text=True, timeout=60)
    assert run.returncode == 1 and "curve_secretkey is no CurveZMQ key" in run.stderr


BATCH = [
    "side = 2",
    "import multiprocessing as mp, threading\ndef area(n): return n * side\n"
    "go = threading.Event()\nthread = threading.Thread(target=lambda: go.wait() and print('thread'))\nthread.start()",
    "go.set(); thread.join()\nwith mp.Pool(1) as pool: print(pool.map(area, [1, 2]))",
    "import ipywidgets\nout = ipywidgets.Output()\nwith out: print('captured')\nout",
    "1 / 0",
    "print('not reached')",
]
EXECUTE = "import nbclient, nbformat\nbook = nbformat.read('in.ipynb', 4)\ntry: nbclient.NotebookClient(book).execute()\nfinally: nbformat.write(book, 'out.ipynb')"

# nbclient answers an Output widget by a blocking send on its asynchronous socket, and can then miss
# the arrival of the cell's reply for ever. It does so with ipykernel too. This makes it look again.
MEND_CLIENT = """
import runpy, sys
from jupyter_client.channels import AsyncZMQSocketChannel, ZMQSocketChannel
def send(channel, message):
    ZMQSocketChannel.send(channel, message)
    channel.socket._schedule_remaining_events()
AsyncZMQSocketChannel.send = send
"""
NBCONVERT = "nbconvert --to notebook --execute --allow-errors --output out in.ipynb"


def as_command(line):
    return f"sys.argv = {line.split()!r}\nrunpy.run_module(sys.argv[0], run_name='__main__')"


@pytest.mark.parametrize(
    ("program", "side", "stops"),
    [
        (EXECUTE, 2, True),
        (as_command(NBCONVERT), 2, False),
        (as_command("papermill in.ipynb out.ipynb -p side 5"), 5, True),
    ],
    ids=["nbclient", "nbconvert", "papermill"],
)
def test_a_batch_runner_runs_a_notebook(tmp_path, program, side, stops):
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in BATCH])
    book.cells[0].metadata.tags = ["parameters"]
    book.metadata.kernelspec = {"name": "xspawn", "display_name": "xspawn", "language": "python"}
    nbformat.write(book, tmp_path / "in.ipynb")
    variables = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-c", MEND_CLIENT + program]
    run = subprocess.run(command, cwd=tmp_path, env=variables, timeout=120)
    assert (run.returncode != 0) == stops
    book = nbformat.read(tmp_path / "out.ipynb", 4)
    outputs = {cell.source: cell.get("outputs") for cell in book.cells}
    assert "".join(each.text for each in outputs[BATCH[2]]) == f"thread\n{[side, 2 * side]}\n"
    assert [each.output_type for each in outputs[BATCH[3]]] == ["execute_result"]
    assert stops or "captured" in json.dumps(book.metadata.widgets)
    assert outputs[BATCH[4]][0].ename == "ZeroDivisionError"
    assert (outputs[BATCH[5]] == []) == stops
