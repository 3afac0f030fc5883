"""What `xspawn doctor` needs to know of this interpreter, as a line of JSON."""

import contextlib
import importlib.metadata
import json
import os
import platform
import site
import sys
import sysconfig
from typing import Any

from xspawn import _core
from xspawn._os.this import system
from xspawn._programs import kernel

_LIBRARIES = "ipython", "ipykernel", "torch", "numpy", "mpi4py", "mindspore"


def _kernelspec() -> dict[str, Any] | None:
    with contextlib.suppress(ImportError, KeyError):
        from jupyter_client.kernelspec import get_kernel_spec

        spec = get_kernel_spec("xspawn")
        program = spec.argv[0].replace("{resource_dir}", spec.resource_dir)
        program = sys.executable if program == "python" else program  # As Jupyter reads it.
        homes = sys.prefix, sysconfig.get_path("data"), site.getuserbase()
        place = os.path.realpath(os.path.dirname(os.path.dirname(program)))
        is_ours = program == sys.executable or place in map(os.path.realpath, homes)
        return {"folder": spec.resource_dir, "program": program, "is_ours": is_ours}
    return None


def _gather() -> dict[str, Any]:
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
