"""The kernel's start, with the user's IPython profile, and its ways of ending."""

import os
import subprocess
import sys

import psutil
import pytest
from jupyter_client.manager import KernelManager

from harness import TESTS, wait_until


def write_profile(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_ipython_profile_is_read(start_kernel, tmp_path):
    write_profile(
        tmp_path / "ipython" / "profile_default",
        {
            "ipython_config.py": "c.InteractiveShell.ast_node_interactivity = 'all'",
            "ipython_kernel_config.py": "c.IPKernelApp.exec_lines = ['base = 40']\n"
            "c.InteractiveShellApp.extensions = ['autoreload', 'no_such_extension']\n"
            "c.ZMQInteractiveShell.cache_size = 77",
            "startup/1.py": "def from_startup(): return base + 2\nprint('starting')",
            "startup/2.py": "raise OSError('a broken startup file')",
        },
    )
    with open(tmp_path / "server.log", "w") as log:
        kernel = start_kernel(env={"IPYTHONDIR": str(tmp_path / "ipython")}, log=log)
    assert kernel.run("%autoreload 2\nget_ipython().cache_size\n2").text == "77\n2\n"
    assert kernel.value("in_worker(from_startup)") == 42
    logged = (tmp_path / "server.log").read_text()
    assert "no_such_extension" in logged
    assert "a broken startup file" in logged


def test_options_choose_a_profile_and_a_start_survives_interrupts(tmp_path):
    write_profile(tmp_path / "profile_other", {"startup/1.py": "chosen = 'other'"})
    manager = KernelManager(kernel_name="xspawn")
    manager.start_kernel(
        extra_arguments=["--profile=other", "--InteractiveShell.cache_size=55"],
        env={**os.environ, "IPYTHONDIR": str(tmp_path)},
    )
    client = manager.client()
    try:
        client.start_channels()
        wait_until(lambda: psutil.Process(manager.provisioner.pid).num_threads() > 1)
        request = client.kernel_info()
        wait_until(lambda: manager.interrupt_kernel() or client.shell_channel.msg_ready(), 60)
        client.execute("", user_expressions={"x": "chosen, get_ipython().cache_size"})
        assert client.get_shell_msg(timeout=30)["parent_header"]["msg_id"] == request
        reply = client.get_shell_msg(timeout=30)["content"]
        assert reply["user_expressions"]["x"]["data"] == {"text/plain": "('other', 55)"}
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_the_kernels_own_magics(notebook):
    assert notebook.manager.connection_file in notebook.run("%connect_info").text
    assert notebook.run("%clear").contents("clear_output") == [{"wait": False}]
    (notebook.folder / "man").write_text('#!/bin/sh\necho "the page on $1"')
    (notebook.folder / "man").chmod(0o755)
    code = "from unittest.mock import patch\nwith patch.dict(os.environ, PATH=os.getcwd()):\n    %man ls"
    reply = notebook.client.execute(code, reply=True, timeout=30)["content"]
    assert reply["payload"][0]["data"] == {"text/plain": "the page on ls\n"}


UNFINISHED = """
import atexit, ipywidgets, subprocess, threading
widget = ipywidgets.IntSlider()
threading.Thread(target=time.sleep, args=(600,)).start()
threading.Thread(target=lambda: [display(1) or time.sleep(0.01) for _ in iter(int, 1)], daemon=True).start()
server = subprocess.Popen(["sleep", "600"], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
atexit.register(lambda: (print("bye"), display(widget), open("handled", "w").close()))
"""


@pytest.mark.parametrize("how", ["exit()", "get_ipython().kernel.do_shutdown(True)", "request"])
def test_it_ends_in_order_whatever_is_unfinished(kernel, how):
    kernel.run(UNFINISHED)
    process = kernel.manager.provisioner.process
    if how == "request":
        out = kernel.start("print('go'); time.sleep(600)")
        kernel.pump_until(lambda: "go" in out.text)
        kernel.client.shutdown()
    else:
        reply = kernel.client.execute(how, reply=True, timeout=30)["content"]
        asked = [{"source": "ask_exit", "keepkernel": False}] if how == "exit()" else []
        assert (reply["status"], reply["payload"]) == ("ok", asked)
    assert process.wait(30) == 0
    assert (kernel.folder / "handled").exists()
    wait_until(lambda: not kernel.processes())


SERVER = """
import sys, time
from harness import Kernel
kernel = Kernel(sys.argv[1], command_prefix=sys.argv[2:])
print(kernel.value("__import__('os').getpid()"), flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "sh"]], ids=["bare", "wrapped"])
def test_it_ends_when_its_server_dies(tmp_path, wrapper):
    (tmp_path / "notebook").mkdir()
    command = [sys.executable, "-c", SERVER, tmp_path / "notebook", *wrapper]
    with subprocess.Popen(command, cwd=TESTS, stdout=subprocess.PIPE) as server:
        kernel = psutil.Process(int(server.stdout.readline()))
        server.kill()

    def has_ended():
        try:
            return kernel.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        wait_until(has_ended)
    finally:
        if not has_ended():
            kernel.kill()


def test_a_cells_own_interrupt_handler_ends_with_it(kernel):
    kernel.run("signal.signal(signal.SIGINT, signal.SIG_DFL)")
    kernel.manager.interrupt_kernel()
    kernel.client.kernel_info(reply=True, timeout=30)
    out = kernel.interrupt_when("print('go'); time.sleep(600)", lambda out: "go" in out.text)
    assert out.error == "KeyboardInterrupt"
