"""Speaks the debug protocol to a kernel, as JupyterLab does."""


class Debugger:
    def __init__(self, kernel):
        self.kernel = kernel
        self.count = self.seen = 0

    def ask(self, command, **arguments):
        self.count += 1
        client = self.kernel.client
        content = {"type": "request", "seq": self.count, "command": command, "arguments": arguments}
        client.control_channel.send(client.session.msg("debug_request", content))
        reply = client.get_control_msg(timeout=60)["content"]
        assert reply["success"], reply
        return reply.get("body")

    def stops(self):
        events = [e for out in self.kernel.outputs.values() for e in out.contents("debug_event")]
        return [event["body"] for event in events if event["event"] == "stopped"]

    def attach(self):
        self.ask("initialize", clientID="test", adapterID="python", pathFormat="path")
        self.ask("attach")
        self.ask("configurationDone")
        return self

    def mark(self, code, *lines, **more):
        """Set the breakpoints of a cell, and return its path."""
        source = {"path": self.ask("dumpCell", code=code)["sourcePath"]}
        marks = [{"line": line, **more} for line in lines]
        self.ask("setBreakpoints", source=source, breakpoints=marks, sourceModified=False)
        return source["path"]

    def await_stop(self, out):
        """The frames, or None if the cell has ended."""
        self.kernel.pump_until(lambda: len(self.stops()) > self.seen or out.idle)
        if len(self.stops()) == self.seen:
            return None
        self.thread, self.seen = self.stops()[-1]["threadId"], self.seen + 1
        return self.ask("stackTrace", threadId=self.thread)["stackFrames"]

    def variables(self, frame):
        scope = self.ask("scopes", frameId=frame["id"])["scopes"][0]["variablesReference"]
        found = self.ask("variables", variablesReference=scope)["variables"]
        return {each["name"]: each["value"] for each in found}

    def go(self, how="continue"):
        self.ask(how, threadId=self.thread)
