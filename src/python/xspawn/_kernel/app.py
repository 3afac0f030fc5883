"""Starting the shell, with the user's IPython profile. Read against IPython 9."""

import faulthandler
import gc
import importlib.util
import os
import sys
import types
from typing import ClassVar

from IPython.core.application import BaseIPythonApplication, base_aliases, base_flags
from IPython.core.compilerop import CachingCompiler
from IPython.core.shellapp import InteractiveShellApp, shell_aliases, shell_flags
from traitlets import Unicode

from xspawn import _core
from xspawn._base import import_pace, imports, roles
from xspawn._kernel import tqdm
from xspawn._kernel.host import Host
from xspawn._kernel.requests import Kernel
from xspawn._kernel.shell import ZMQInteractiveShell
from xspawn._workers import fork_safety, streams


def _compiler_for(host: Host) -> type:
    """Return a compiler class that gives each cell the file name that the debugger knows."""

    class Compiler(CachingCompiler):  # type: ignore[misc]
        def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
            # VS Code's interactive window names the cell for its debugger.
            return os.environ.get("IPYKERNEL_CELL_NAME") or host.file_of_cell(raw_code)

    return Compiler


def _stand_in_for_shell(zmqshell: types.ModuleType) -> None:
    vars(zmqshell)["ZMQInteractiveShell"] = ZMQInteractiveShell


def _answer_to_ipykernel() -> None:
    """Pass the checks by which libraries know a notebook.

    They look at the shell's class, or at whether ipykernel is imported. It is imported lazily.
    """
    ZMQInteractiveShell.__module__ = "ipykernel.zmqshell"
    imports.when_imported("ipykernel.zmqshell", _stand_in_for_shell)
    if "ipykernel" not in sys.modules and (spec := importlib.util.find_spec("ipykernel")):
        loader = importlib.util.LazyLoader(spec.loader)  # type: ignore[arg-type]
        spec.loader = loader
        module = importlib.util.module_from_spec(spec)
        sys.modules["ipykernel"] = module
        loader.exec_module(module)


class IPKernelApp(BaseIPythonApplication, InteractiveShellApp):  # type: ignore[misc]
    """The kernel's application.

    Its class and its `name` are ipykernel's, so it reads ipykernel's configuration files and
    sections.
    """

    name = "ipython-kernel"
    aliases: ClassVar = {**base_aliases, **shell_aliases, "f": "IPKernelApp.connection_file"}
    flags: ClassVar = {**base_flags, **shell_flags}
    connection_file = Unicode().tag(config=True)

    def init_crash_handler(self) -> None:
        """Install no crash handler. IPython's would write a report and wait for a key."""

    def _log_to(self, fd: int) -> None:
        """Send the shell's own messages to the server's log, and not to the notebook."""
        stream = open(fd, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
        handlers = {"console": {"stream": stream}}
        self.logging_config = {"handlers": handlers}

    def _tell_connection_file(self, connect: types.ModuleType) -> None:
        """Patch `get_connection_file`, from which libraries learn which notebook they are in."""
        vars(connect)["get_connection_file"] = lambda app=None: self.connection_file

    def start_kernel(self, host: Host, role: roles.Notebook) -> Kernel:
        self._log_to(host.log)
        self.initialize(sys.argv[1:])
        self.connection_file = os.path.abspath(self.connection_file)
        self.init_path()
        kernel = Kernel(host)
        self.kernel = kernel
        self.shell: ZMQInteractiveShell = ZMQInteractiveShell.instance(
            parent=self,
            profile_dir=self.profile_dir,
            # Given a namespace, IPython makes a __main__ whose __spec__ outlasts %reset.
            user_ns=dict(vars(types.ModuleType("__main__"))),
            kernel=kernel,
            compiler_class=_compiler_for(host),
        )
        self.shell.configurables.append(self)
        if notebook := os.environ.get("JPY_SESSION_NAME"):
            self.shell.user_ns["__session__"] = notebook
        if not os.environ.get("MPLBACKEND"):
            os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        # This comes before the user's code, so that workers get what startup files define.
        kernel.attach(self.shell, role)
        tqdm.install()
        _answer_to_ipykernel()
        imports.when_imported("ipykernel.connect", self._tell_connection_file)
        import_pace.promote_survivors()
        gc.enable()  # _programs/kernel.py has turned the garbage collector off for the start.
        self.init_gui_pylab()
        self.init_extensions()
        self.init_code()
        return kernel


def start(host: Host) -> Kernel:
    """Start the kernel's Python side. kernel/interpreter.cpp calls this."""
    faulthandler.enable(host.log)
    streams.install()
    role = roles.Notebook(_core.Relay(host.relay))
    roles.current = role
    streams.connect(role)
    with fork_safety.starting_kernel():
        kernel: Kernel = IPKernelApp.instance().start_kernel(host, role)
    return kernel
