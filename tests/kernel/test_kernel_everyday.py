"""The notebooks in everyday/ give the same messages and replies as on ipykernel."""

import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent / "everyday").glob("*.txt"))
FRONT_END = "# front end:"
# What is different in any two runs.
ACCIDENTS = {
    r"0x[0-9a-f]{6,}": "ADDRESS",
    r"/(ipykernel|xpython)_\d+/\d+\.py": "/CELL",
    r"/notebook\d+": "/FOLDER",
    r"[\d.]+(e\+\d+)? [nμm]?s\b": "TIME",
}


class Recorder:
    """Runs a notebook, and keeps what each cell gave in a form that two kernels can share."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.ids = {}

    def name_id(self, match):
        return self.ids.setdefault(match[0], f"ID{len(self.ids)}")

    def plain(self, value):
        if isinstance(value, dict):
            return {key: self.plain(value[key]) for key in sorted(value)}
        if isinstance(value, list):
            return [self.plain(each) for each in value]
        if isinstance(value, str):
            value = re.sub(r"[0-9a-f-]{33}_\d+_\d+|[0-9a-f]{32}", self.name_id, value)
            for pattern, name in ACCIDENTS.items():
                value = re.sub(pattern, name, value)
        return value

    def send_comm(self, expression):
        code = f"(lambda widget, *rest: (widget.model_id, *rest))({expression})"
        comm_id, data, buffers = self.kernel.value(code)
        client = self.kernel.client
        message = client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
        client.session.send(client.shell_channel.socket, message, buffers=buffers)
        return self.kernel.finish(self.kernel.outputs[message["header"]["msg_id"]]), {}

    def execute(self, code):
        out = self.kernel.attempt(code)
        reply = {"parent_header": {}}
        while reply["parent_header"].get("msg_id") != out.request:
            reply = self.kernel.client.get_shell_msg(timeout=30)
        fields = "status", "execution_count", "ename", "evalue", "payload"
        return out, {field: reply["content"].get(field) for field in fields}

    def shown(self, out):
        found = []
        for message in out.messages:
            kind, content = message["msg_type"], dict(message["content"])
            if kind == "stream":
                kind = content["name"]
                if found and found[-1][0] == kind:
                    content["text"] = found.pop()[1]["text"] + content["text"]
            buffers = [bytes(buffer) for buffer in message["buffers"]]
            found.append([kind, content, message["metadata"], buffers])
        return found

    def record(self, cells):
        results = [
            self.send_comm(cell.removeprefix(FRONT_END).strip())
            if cell.startswith(FRONT_END)
            else self.execute(cell)
            for cell in cells
        ]
        return [self.plain([*self.shown(out), reply]) for out, reply in results]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_same_as_on_ipykernel(start_kernel, path):
    cells = re.split(r"(?m)^# %%\n", path.read_text(encoding="utf-8"))[1:]
    theirs, ours = (
        Recorder(start_kernel(prelude="", name=name)).record(cells)
        for name in ("python3", "xspawn")
    )
    for cell, expected, found in zip(cells, theirs, ours, strict=True):
        assert found == expected, cell
