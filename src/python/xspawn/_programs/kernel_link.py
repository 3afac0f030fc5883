"""A program that runs a kernel on behalf of a command that was built without ZeroMQ.

Its arguments are FOLDER KERNEL_COMMAND..., and src/cli/link_python.cpp is the other side. The
program ends when either the kernel or the command does.
"""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from xspawn import _core
from xspawn._base.json_text import as_json

_SOCKET = 0


def _carry(manager: KernelManager, client: BlockingKernelClient) -> None:
    """Pass messages between the kernel and the command, until one of them ends."""
    channels = {each.socket: each for each in (client.iopub_channel, client.shell_channel)}
    poller = zmq.Poller()
    for socket in channels:
        poller.register(socket, zmq.POLLIN)
    while (ready := poller.poll(10)) or manager.is_alive():
        for socket, _ in ready:
            message = channels[socket].get_msg()
            is_output, parent = socket is client.iopub_channel.socket, message["parent_header"]
            fields = is_output, message["msg_type"], parent.get("msg_id", ""), message["content"]
            _core.send(_SOCKET, as_json(fields).encode(), [])
        if not _core.await_readable(_SOCKET, 0):
            continue
        if not (packet := _core.receive(_SOCKET)):
            return
        data, _ = packet
        name, kind, content = json.loads(data)
        if kind == "interrupt":
            manager.interrupt_kernel()
        else:
            request = client.session.msg(kind, content)
            request["header"]["msg_id"] = name
            is_control = kind == "shutdown_request"
            (client.control_channel if is_control else client.shell_channel).send(request)


def _connect(manager: KernelManager, file: Path) -> BlockingKernelClient | None:
    """Return a client, or None if the kernel ends before it has written its ports to the file."""
    client = BlockingKernelClient(connection_file=str(file))
    while not client.shell_port:
        if not manager.is_alive():
            return None
        time.sleep(0.01)
        with contextlib.suppress(OSError, ValueError):  # The file may be half written.
            client.load_connection_file()
    return client


def main() -> None:
    # The kernel picks its own ports. Those that the manager picks may be taken before it starts.
    file = Path(sys.argv[1], "connection.json")
    file.write_text("{}")
    manager: Any = KernelManager(connection_file=str(file.with_name("unused.json")))
    command = [str(file) if word == "{connection_file}" else word for word in sys.argv[2:]]
    manager._kernel_spec = KernelSpec(argv=command)
    manager.start_kernel(stdin=subprocess.DEVNULL)
    try:
        manager._close_control_socket()
        if client := _connect(manager, file):
            _carry(manager, client)
    finally:
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
