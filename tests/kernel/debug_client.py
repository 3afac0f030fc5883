"""Speaks the debug protocol to a kernel, as JupyterLab does."""

import asyncio

from jupyter_client.asynchronous import AsyncKernelClient


class Debugger:
    def __init__(self, kernel):
        self.kernel = kernel
        self.count = self.seen = 0

    def ask(self, command, ok=True, **arguments):
        self.count += 1
        client = self.kernel.client
        content = {"type": "request", "seq": self.count, "command": command, "arguments": arguments}
        client.control_channel.send(client.session.msg("debug_request", content))
        reply = client.get_control_msg(timeout=60)["content"]
        assert reply.get("success", command == "modules") == ok, reply  # ipykernel omits it there.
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


class JupyterLab:
    """Sends the requests of JupyterLab 4.6's debugger, at the moments at which it sends them.

    Unlike Debugger, it does not wait for one answer before it asks again. Above all, it asks for the
    globals at each message of a running cell, so such requests are under way when the cell stops.
    """

    def __init__(self, kernel):
        self.client = AsyncKernelClient()
        self.client.load_connection_info(kernel.manager.get_connection_info())
        self.count = 0
        self.replies = {}
        self.idles = {}
        self.refreshes = []
        self.stops = asyncio.Queue()
        self.is_started = False
        self.stopped_thread = None
        self.printed = ""

    async def __aenter__(self):
        self.client.start_channels(hb=False, stdin=False)
        await self.client.wait_for_ready(timeout=60)
        self.readers = [
            asyncio.create_task(each()) for each in (self.read_control, self.read_iopub)
        ]
        return self

    async def __aexit__(self, *exception):
        for task in self.readers + self.refreshes:
            task.cancel()
        await asyncio.gather(*self.readers, *self.refreshes, return_exceptions=True)
        self.client.stop_channels()

    async def read_control(self):
        while True:
            reply = await self.client.get_control_msg()
            self.replies[reply["parent_header"]["msg_id"]].set_result(reply["content"])

    async def read_iopub(self):
        while True:
            message = await self.client.get_iopub_msg()
            content, parent = message["content"], message["parent_header"] or {}
            self.printed += content.get("text", "")
            if content.get("event") == "stopped":
                self.stopped_thread = content["body"]["threadId"]
                self.stops.put_nowait(content["body"])
            elif content.get("event") == "continued":
                self.stopped_thread = None
            if parent.get("msg_type") != "execute_request":
                continue
            if self.is_started and self.stopped_thread is None:
                self.refreshes.append(asyncio.create_task(self.ask("inspectVariables")))
            if content.get("execution_state") == "idle" and parent["msg_id"] in self.idles:
                self.idles[parent["msg_id"]].set()

    async def ask(self, command, **arguments):
        content = {"type": "request", "seq": self.count, "command": command, "arguments": arguments}
        self.count += 1
        request = self.client.session.msg("debug_request", content)
        answer = self.replies[request["header"]["msg_id"]] = asyncio.Future()
        self.client.control_channel.send(request)
        await asyncio.wait([answer], timeout=60)
        assert answer.done(), f"{command} was never answered"
        reply = answer.result()
        assert reply.get("success", command == "modules"), reply
        return reply.get("body")

    async def turn_on(self):
        await self.ask("debugInfo")
        await self.ask(
            "initialize",
            clientID="jupyterlab",
            clientName="JupyterLab",
            adapterID="python",
            pathFormat="path",
            linesStartAt1=True,
            columnsStartAt1=True,
            supportsVariableType=True,
            supportsVariablePaging=True,
            supportsRunInTerminalRequest=True,
            locale="en",
        )
        self.is_started = True
        await self.ask("attach")
        await self.ask("setExceptionBreakpoints", filters=[])
        await self.ask("inspectVariables")
        await self.ask("modules")

    async def turn_off(self):
        self.is_started = False
        await asyncio.gather(*self.refreshes)
        await self.ask("disconnect", restart=False, terminateDebuggee=False)

    async def click_gutter(self, code, line):
        source = {"path": (await self.ask("dumpCell", code=code))["sourcePath"]}
        await self.ask("debugInfo")
        marks = [{"line": line}]
        await self.ask("setBreakpoints", source=source, breakpoints=marks, sourceModified=False)

    def run(self, code):
        """Return an event that is set when the cell has ended."""
        ended = self.idles[self.client.execute(code)] = asyncio.Event()
        return ended

    async def show_stop(self):
        """Wait for a stop, and return its line and its local variables."""
        stop = await asyncio.wait_for(self.stops.get(), 60)
        frame = (await self.ask("stackTrace", threadId=stop["threadId"]))["stackFrames"][0]
        scopes = (await self.ask("scopes", frameId=frame["id"]))["scopes"]
        panels = await asyncio.gather(
            *(self.ask("variables", variablesReference=s["variablesReference"]) for s in scopes)
        )
        return frame["line"], {each["name"]: each["value"] for each in panels[0]["variables"]}

    async def press(self, button):
        await self.ask(button, threadId=self.stopped_thread)
