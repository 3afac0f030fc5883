"""A program that prints what `xspawn doctor` needs to know of this interpreter, as JSON."""

import contextlib
import importlib.metadata
import json
import os
import platform
import site
import sys
import sysconfig

from xspawn import _core
from xspawn._os.this import system
from xspawn._programs import kernel

_LIBRARIES = "ipython", "ipykernel", "torch", "numpy", "mpi4py", "mindspore"


def _kernelspec() -> dict[str, object] | None:
    """Describe the installed "xspawn" kernelspec, or return None if there is none."""
    with contextlib.suppress(ImportError, KeyError):
        from jupyter_client.kernelspec import get_kernel_spec

        spec = get_kernel_spec("xspawn")
        program = spec.argv[0].replace("{resource_dir}", spec.resource_dir)
        # Jupyter also replaces "python" by its own interpreter.
        program = sys.executable if program == "python" else program
        homes = sys.prefix, sysconfig.get_path("data"), site.getuserbase()
        place = os.path.realpath(os.path.dirname(os.path.dirname(program)))
        is_ours = program == sys.executable or place in map(os.path.realpath, homes)
        return {"folder": spec.resource_dir, "program": program, "is_ours": is_ours}
    return None


def _gather() -> dict[str, object]:
    libraries = ""
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            libraries += f", {name} {importlib.metadata.version(name)}"
    return {
        "xspawn": _core.VERSION,
        "python": platform.python_version(),
        "libraries": libraries,
        "kernelspec": _kernelspec(),
        "why_ipykernel": kernel.why_ipykernel(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        **system.limits(),
    }


if __name__ == "__main__":
    print(f"\n{json.dumps(_gather())}")
