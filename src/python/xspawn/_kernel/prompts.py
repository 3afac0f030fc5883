"""Versions of `input`, `getpass` and pdb that ask the front end."""

import builtins
import getpass
import pdb
import time

from IPython.core import debugger
from IPython.core.error import StdinNotImplementedError

from xspawn._base import roles
from xspawn._kernel.host import Host
from xspawn._kernel.interrupts import interruptible
from xspawn._workers import streams


class Prompts:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.allowed = False

        def input(prompt: object = "") -> str:
            """Read a line from the front end."""
            return self._ask(prompt, password=False)

        def password(prompt: object = "Password: ", stream: object = None, **_: object) -> str:
            """Read a line from the front end, which hides it."""
            return self._ask(prompt, password=True)

        # A pickle refers to the functions by these names, under which a worker finds its own.
        for module, name, function in ((builtins, "input", input), (getpass, "getpass", password)):
            function.__module__ = module.__name__
            function.__name__ = function.__qualname__ = name
            setattr(module, name, function)
        # Python's own pdb answers the stop button with another prompt.
        debugger.Pdb = debugger.InterruptiblePdb
        vars(pdb).update(Pdb=debugger.Pdb, set_trace=debugger.set_trace)

    @interruptible
    def _ask(self, prompt: object, password: bool) -> str:
        if not self.allowed or not roles.is_host():
            raise StdinNotImplementedError("this front end does not support input requests")
        streams.flush()
        prompt_id = self._host.ask(str(prompt).encode(errors="replace"), password)
        while (answer := self._host.answer(prompt_id)) is None:
            time.sleep(0.01)
        if answer == "\x04":
            raise EOFError
        return answer
