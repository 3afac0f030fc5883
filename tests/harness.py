"""Drives a real kernel as a front end would."""

import contextlib
import itertools
import json
import os
import queue
import re
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client.connect import port_names
from jupyter_client.manager import KernelManager

TESTS = Path(__file__).parent
ROOT = TESTS.parent

ANSI = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# torch 2.10 prints this in every rank.
GLOOS_GREETING = re.compile(r"(?m)^(\[[^]\n]+\] )?\[Gloo\] Rank \d+ is connected to .*\n")

# Waits until the template has all that the notebook has imported so far.
AWAIT_TEMPLATE = """
def _await_template():
    import time
    from xspawn._transfer.model import origin
    from xspawn._workers import spawner
    own = spawner.current()
    own.warm_imported(["multiprocessing.pool", *origin.current.libraries()])
    for _ in range(2):
        own.note_start("")
        own.note_start("", is_rank=True)
        own.warm()
        while [t["ready"] for t in own.starter.describe()["templates"]].count(False):
            time.sleep(0.01)
_await_template()
del _await_template
"""


def plain(text):
    return GLOOS_GREETING.sub("", ANSI.sub("", text))


def display_id(content):
    return content.get("transient", {}).get("display_id")


@dataclass
class Output:
    """What one request has shown so far."""

    request: str = ""
    messages: list = field(default_factory=list)
    error: str | None = None
    idle: bool = False
    seconds: float = 0.0

    def contents(self, *kinds):
        return [m["content"] for m in self.messages if m["msg_type"] in kinds]

    @property
    def displays(self):
        kinds = "display_data", "update_display_data", "execute_result"
        return [content["data"] for content in self.contents(*kinds)]

    @property
    def streams(self):
        return plain("".join(content["text"] for content in self.contents("stream")))

    def removed_panels(self):
        """The tables of ranks that came and went. A quicker machine would have shown none."""
        last = {}
        for content in self.contents("display_data", "update_display_data"):
            if display_id(content) in last or content["metadata"].get("xspawn") == "panel":
                last[display_id(content)] = content["data"]
        return {display for display, data in last.items() if data == {"text/plain": ""}}

    @property
    def raw(self):
        parts, removed = [], self.removed_panels()
        for content in (message["content"] for message in self.messages):
            parts.append(content.get("text", ""))
            if "text/plain" in content.get("data", ()) and display_id(content) not in removed:
                parts.append(content["data"]["text/plain"] + "\n")
            parts += [line + "\n" for line in content.get("traceback", ())]
        return "".join(parts)

    @property
    def text(self):
        return plain(self.raw)

    @property
    def without_hints(self):
        return re.sub(r"xspawn: hint: .*\n", "", self.text)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.02)
    return result


def marked_processes(variable, mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(variable) == mark and process.pid != os.getpid():
                found.append(process)
    return found


def having_word(pattern, processes):
    """Those with such a word on their command line. One that has ended meanwhile is left out."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(re.fullmatch(pattern, word) for word in process.cmdline()):
                found.append(process)
    return found


class Command:
    """Runs `xspawn` in a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *words, code=0, prefix=(), **options):
        done = subprocess.run(
            [*prefix, "xspawn", *map(str, words)],
            **{"cwd": self.folder, "timeout": 120, "stdin": subprocess.DEVNULL, **options},
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return name

    def detach(self, *words, **options):
        return self("run", "--detach", *words, **options).stdout.strip()

    def jobs(self):
        return json.loads(self("jobs", "--json").stdout)

    def state(self, job):
        return next(each["state"] for each in self.jobs() if each["id"] == job)

    def await_log(self, job, text, times=1):
        wait_until(lambda: self("logs", job).stdout.count(text) >= times, 90)


def own_ports():
    """Free ones below those that a system hands out, in a range for each of pytest's processes."""
    first = 20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    for port in itertools.cycle(range(first, first + 1000)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


OWN_PORTS = own_ports()


@contextlib.contextmanager
def reserved_ports(manager):
    """Jupyter frees the ports that it picks, and another test may get one before the kernel does.
    Linux lets the kernel listen on a port that is held in this way, and gives it to nobody else."""
    with contextlib.ExitStack() as held:
        manager.cache_ports = False
        for name in port_names if manager.transport == "tcp" else ():
            if sys.platform == "linux":
                holder = held.enter_context(socket.socket())
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind((manager.ip, 0))
                setattr(manager, name, holder.getsockname()[1])
            else:
                setattr(manager, name, next(OWN_PORTS))
        yield


class Kernel:
    def __init__(self, folder, name="xspawn", env=(), command_prefix=(), log=subprocess.DEVNULL):
        self.folder = Path(folder)
        self.mark = uuid.uuid4().hex
        self.outputs = defaultdict(Output)
        self.manager = KernelManager(kernel_name=name)
        if prefix := os.environ.get("KERNELS_FROM"):  # Another environment, which is not activated.
            self.manager.kernel_spec_manager.kernel_dirs = [f"{prefix}/share/jupyter/kernels"]
            env = {"PATH": f"{prefix}/bin:/usr/bin:/bin", **dict(env)}
            if self.manager.kernel_spec.argv[0] == "python":
                self.manager.kernel_spec.argv[0] = f"{prefix}/bin/python"
        if command_prefix:  # It may enter another network namespace.
            self.manager.transport, self.manager.ip = "ipc", f"/tmp/kernel-{self.mark}"
        self.manager.kernel_spec.argv[:0] = command_prefix
        variables = {**os.environ, "TEST_MARK": self.mark, **dict(env)}
        variables.setdefault("IPYTHONDIR", str(self.folder.parent / f"ipython-{self.mark}"))
        # No kernel learns from another test's.
        variables.setdefault("XSPAWN_CACHE_DIR", str(self.folder.parent / f"cache-{self.mark}"))
        variables.pop("PYTHONUNBUFFERED", None)  # It would hide output stuck in a worker's buffer.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        variables.pop("PYTEST_CURRENT_TEST", None)  # ipykernel would not capture native output.
        with reserved_ports(self.manager):
            self.manager.start_kernel(cwd=str(folder), env=variables, stdout=log, stderr=log)
            self.pid = self.manager.provisioner.pid
            self.client = self.manager.client()
            self.client.start_channels()
            try:
                self.client.wait_for_ready(timeout=60)
            except RuntimeError as error:
                error.add_note(f"Its exit status is {self.manager.provisioner.process.poll()}.")
                raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        assert self.close() == [], "processes outlived the kernel"

    def pump(self, seconds):
        try:
            message = self.client.get_iopub_msg(timeout=seconds)
        except queue.Empty:
            return False
        out = self.outputs[(message["parent_header"] or {}).get("msg_id", "")]
        out.messages.append(message)
        if message["msg_type"] == "error":
            out.error = message["content"]["ename"]
        out.idle |= message["content"].get("execution_state") == "idle"
        return True

    def start(self, code, stop_on_error=False, **options):
        request = self.client.execute(
            textwrap.dedent(code).strip("\n"), stop_on_error=stop_on_error, **options
        )
        self.outputs[request].request = request
        return self.outputs[request]

    def pump_until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"still waiting after {seconds} s"
            assert self.pump(0.02) or self.manager.is_alive(), self._death()

    def _death(self):
        last = [out.text[-2000:] for out in self.outputs.values()][-2:]
        return (
            f"the kernel died with status {self.manager.provisioner.process.poll()}, after {last}"
        )

    def finish(self, out, within=90):
        self.pump_until(lambda: out.idle, within)
        return out

    def attempt(self, code, within=90, **options):
        """Run a cell that may fail."""
        started = time.perf_counter()
        out = self.finish(self.start(code, **options), within)
        out.seconds = time.perf_counter() - started
        return out

    def run(self, code, **options):
        out = self.attempt(code, **options)
        assert out.error is None, out.text
        return out

    def value(self, expression):
        return eval(self.run(f"print(repr(({expression})))", store_history=False).streams)

    def interrupt_when(self, code, condition, within=20):
        out = self.start(code)
        self.pump_until(lambda: condition(out) or out.idle)
        self.manager.interrupt_kernel()
        return self.finish(out, within)

    def await_template(self):
        self.run(AWAIT_TEMPLATE, store_history=False)

    def processes(self):
        """All that live and descend from this kernel, itself included."""
        return marked_processes("TEST_MARK", self.mark)

    def prompt(self, seconds=60):
        """Wait until the kernel asks for input, and return its prompt."""
        self.pump_until(self.client.stdin_channel.msg_ready, seconds)
        return self.client.get_stdin_msg()["content"]["prompt"]

    def close(self):
        """Shut the kernel down. End and describe the processes that outlive it."""
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()
        deadline = time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        described = []
        for process in left:
            with contextlib.suppress(psutil.Error):
                described.append(process.cmdline())
                process.kill()
        return described
