"""The kernel's entry point: xspawn-kernel -f CONNECTION_FILE [IPYTHON_OPTIONS...]

It runs the xeus kernel where this installation has one, and otherwise ipykernel with the extension.
"""

import gc
import importlib
import importlib.util
import json
import os
import signal
import sys

from xspawn._os import programs

_USAGE = """usage: xspawn-kernel -f CONNECTION_FILE [IPYTHON_OPTIONS...]
Jupyter starts this program when you choose "Python (xspawn)"."""
# The current folder must not shadow what the kernel imports. IPython adds it later.
_BOOT = (
    "import sys; sys.flags.safe_path or sys.path.pop(0); "
    "from xspawn._programs import kernel; kernel.serve()"
)
_SEED, _FROZEN = "xspawn_hash_seed", "frozen_modules"
_OLDEST_IPYTHON = 9


def why_ipykernel() -> str:
    """Return the reason for falling back on ipykernel, or "" if the xeus kernel can run."""
    if importlib.util.find_spec("xspawn._xeus") is None:
        return "this build has no xeus kernel"
    if importlib.import_module("IPython").version_info[0] < _OLDEST_IPYTHON:
        return f"the xeus kernel needs IPython {_OLDEST_IPYTHON}"
    try:
        importlib.import_module("xspawn._xeus")
        importlib.import_module("xspawn._base.roles").try_out()
    except (ImportError, OSError, RuntimeError) as error:
        return f"the xeus kernel cannot start: {error}"
    return ""


def main() -> None:
    """Execute the interpreter again, with settings that can be chosen only at its start."""
    # SIGINT is ignored until the shell is there to handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not programs.CAN_EXEC:
        return serve()
    variables = dict(os.environ)
    # The debugger misses breakpoints in frozen modules, and warns of that.
    flags = ["-X", f"{_FROZEN}=off"]
    # Python would choose a seed too, but then nobody could give it to the workers.
    if not variables.get("PYTHONHASHSEED", "").isdigit():
        seed = str(int.from_bytes(os.urandom(4)) or 1)
        variables["PYTHONHASHSEED"] = seed
        flags += ["-X", f"{_SEED}={seed}"]
    programs.become([sys.executable, *flags, "-c", _BOOT, *sys.argv[1:]], variables)


def _connection_file(words: list[str]) -> str:
    """Return the path of the connection file among the arguments, or "" if there is none.

    VS Code puts quotation marks around a path that has a space.
    """
    for before, word in zip(["", *words], words, strict=False):
        if before == "-f" or word.startswith(("-f=", "--f=")):
            return (word if before == "-f" else word.partition("=")[2]).strip('"')
    return ""


def _run_ipykernel(connection_file: str) -> None:
    kernelapp = importlib.import_module("ipykernel.kernelapp")
    with open(connection_file, "rb") as file:
        is_encrypted = "curve_secretkey" in json.load(file)
    if is_encrypted and not hasattr(kernelapp.IPKernelApp, "curve_secretkey"):
        sys.exit(
            "xspawn: Jupyter asks for transport encryption, which this ipykernel lacks. "
            "Upgrade ipykernel, or set transport_encryption to 'disabled'."
        )
    sys.argv.append("--ext=xspawn")
    kernelapp.launch_new_instance()


def serve() -> None:
    """Run the kernel in this interpreter, after removing the settings that `main` has added."""
    if _SEED in sys._xoptions:
        del os.environ["PYTHONHASHSEED"]
    sys._xoptions.pop(_FROZEN, None)  # Workers start sooner with frozen modules.
    # This keeps the boot code's frame from being taken for one of the user's.
    vars(sys.modules["__main__"])["__name__"] = __name__
    sys.argv[0] = "xspawn-kernel"
    if "--version" in sys.argv:
        print("xspawn", importlib.import_module("xspawn._core").VERSION)
        return
    if not os.path.exists(file := _connection_file(sys.argv[1:])):
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    sys.argv[1:] = [word.replace(f'"{file}"', file) for word in sys.argv[1:]]
    # The kernel's start makes next to no garbage. _kernel/app.py turns the collector on again.
    gc.disable()
    if why_ipykernel():
        gc.enable()
        _run_ipykernel(file)
    else:
        importlib.import_module("xspawn._xeus").run(os.fsencode(file))
