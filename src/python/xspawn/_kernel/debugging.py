"""The debugger's work with live objects, for kernel/debugger.cpp.

`listen` and `end_stepping` run in the main thread. The rest runs in the control thread, also while
a cell runs. Read against debugpy 1.8 and ipykernel 7.4.
"""

import ast
import importlib
import itertools
import json
import os
import socket
import sys
import threading
import traceback
from types import ModuleType

from IPython import get_ipython
from IPython.core.inputtransformer2 import leading_empty_lines
from IPython.core.interactiveshell import InteractiveShell

from xspawn._base.json_text import as_json
from xspawn._kernel.host import Message

# kernel/debugger.cpp has this number too, and tells by a reference's range whose variable it is.
_FIRST_REFERENCE = 1 << 29


def render(value: object) -> str:
    """Return a value's rich representations as JSON. debugpy calls this in a stopped frame."""
    data, metadata = get_ipython().display_formatter.format(value)
    return as_json({"data": data, "metadata": metadata})


def _ipykernels_debugger() -> ModuleType:
    return importlib.import_module("ipykernel.debugger")


def _file_of(module: object) -> str | None:
    """Return a module's file, without loading a lazy module."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


class _Globals:
    """The notebook's variables at one moment, for the Variables panel."""

    _unused_references = itertools.count(_FIRST_REFERENCE)

    def __init__(self, earlier: "_Globals | None") -> None:
        self._explorer = _ipykernels_debugger().VariableExplorer()
        self._explorer.track()
        # The explorer knows a value by its address. A value keeps its reference from one listing to
        # the next, since the front end may still show the earlier one.
        self._earlier_references: dict[int, int] = earlier._references if earlier else {}
        self._references: dict[int, int] = {}
        self._addresses: dict[int, int] = {}

    def close(self) -> None:
        self._explorer.untrack_all()

    def children(self, reference: int | None) -> list[Message]:
        """List what is inside a variable, or all the globals if there is no reference."""
        address = None if reference is None else self._addresses[reference]
        variables: list[Message] = self._explorer.get_children_variables(address)
        for variable in variables:
            if inner := variable.get("variablesReference"):
                variable["variablesReference"] = self._reference_for(inner)
        return variables

    def _reference_for(self, address: int) -> int:
        known = self._references.get(address) or self._earlier_references.get(address)
        reference = known or next(self._unused_references)
        self._references[address] = reference
        self._addresses[reference] = address
        return reference


class Debugging:
    """The methods that kernel/debugger.cpp calls by name, through `answer`."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._kernels_modules: tuple[str, ...] = ()
        self._address = ("127.0.0.1", 0)
        self._globals: _Globals | None = None
        self._index_of_transform: int | None = None
        self._is_connected = False
        shell.events.register("post_execute", self.end_stepping)

    def note_kernels_modules(self) -> None:
        """Record the kernel's own modules. Call it before any of the user's code runs."""
        self._kernels_modules = tuple(sys.modules)

    def answer(self, method: str, argument: str) -> str:
        """Call a method, with its argument and its result as JSON. Null stands for no argument."""
        value = json.loads(argument)
        arguments = [] if value is None else [value]
        return as_json(getattr(self, method)(*arguments))

    def listen(self) -> None:
        """Start debugpy, on a port that the system chooses."""
        _ipykernels_debugger()
        debugpy = importlib.import_module("debugpy")
        # Jupyter would never connect to the debuggers of subprocesses.
        debugpy.configure(subProcess=False)
        self._address = debugpy.listen(self._address)

    def connect(self) -> int:
        """Begin a session, and return a socket to debugpy's adapter, which the caller closes."""
        connection = socket.create_connection(self._address, timeout=None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # IPython drops a cell's leading empty lines, but the gutter counts them.
        transforms = self._shell.input_transformer_manager.cleanup_transforms
        if leading_empty_lines in transforms:
            self._index_of_transform = transforms.index(leading_empty_lines)
            transforms.remove(leading_empty_lines)
        self._is_connected = True
        return connection.detach()

    def disconnect(self) -> None:
        self._is_connected = False
        if self._index_of_transform is not None:
            transforms = self._shell.input_transformer_manager.cleanup_transforms
            transforms.insert(self._index_of_transform, leading_empty_lines)
            self._index_of_transform = None
        if self._globals:
            self._globals.close()
            self._globals = None

    def end_stepping(self) -> None:
        """At a cell's end, keep a step from going on into the libraries that event hooks call."""
        if not self._is_connected:
            return
        run_code = type(self._shell).run_code.__code__
        is_nested = any(
            frame.f_code is run_code for frame, _ in traceback.walk_stack(sys._getframe())
        )
        if not is_nested:
            lifecycle = importlib.import_module("_pydevd_bundle.pydevd_thread_lifecycle")
            thread = threading.current_thread()
            lifecycle.internal_run_thread(thread, lifecycle.set_additional_thread_info)

    def attach_arguments(self) -> Message:
        """Return the arguments of debugpy's `attach` request.

        As on ipykernel, a step enters any library but those that the kernel itself runs on.
        """
        modules = dict(sys.modules)
        files = [_file_of(modules.get(name)) for name in self._kernels_modules]
        package = os.path.dirname(os.path.dirname(__file__))
        skipped = [os.path.join(package, "**"), *filter(None, files)]
        host, port = self._address
        return {
            "connect": {"host": host, "port": port},
            "debugOptions": ["DebugStdLib"],
            "rules": [{"path": path, "include": False} for path in skipped],
        }

    def list_modules(self) -> Message:
        modules = [
            {"id": number, "name": name, "path": file}
            for number, (name, module) in enumerate(dict(sys.modules).items())
            if (file := _file_of(module)) and file.endswith(".py")
        ]
        return {"modules": modules, "totalModules": len(modules)}

    def list_globals(self) -> Message:
        if self._globals:
            self._globals.close()
        self._globals = _Globals(self._globals)
        return {"variables": self.without_ipythons(self._globals.children(None))}

    def list_children(self, reference: int) -> Message:
        if self._globals is None:
            raise LookupError("the globals have not been listed")
        return {"variables": self.without_ipythons(self._globals.children(reference))}

    def without_ipythons(self, variables: list[Message]) -> list[Message]:
        """Leave out the names that IPython keeps in the notebook, such as `In` and `_i1`."""
        is_shown = _ipykernels_debugger().Debugger.accept_variable
        return [each for each in variables if is_shown(None, each["name"])]

    def render_global(self, name: str) -> Message:
        namespace = self._shell.user_ns
        if name not in namespace:  # The name may be a heading, such as "special variables".
            return {"data": {}, "metadata": {}}
        return dict(json.loads(render(namespace[name])))

    def expression_for(self, name: str) -> str | None:
        """Return the expression that renders a variable in a stopped frame, if it is a variable."""
        if not name.isidentifier():
            return None
        return f"__import__('sys').modules[{__name__!r}].render({name})"

    def unquote(self, result: str) -> Message:
        """Turn debugpy's result for that expression into the rendered data."""
        return dict(json.loads(ast.literal_eval(result)))
