"""Comparing a script's values with the notebook's. Run as a program, this gives the script's."""

import hashlib
import json
import runpy
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

from xspawn._errors import NotExported
from xspawn._transfer.fingerprints import memory_of


def _canonical(value: Any, met: dict[int, object]) -> object:
    cls = type(value)
    if cls in (type(None), bool, int, float, complex, str):
        return repr(value)
    if cls in (bytes, bytearray):
        return hashlib.sha256(value).hexdigest()
    if issubclass(cls, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)):
        return getattr(value, "__qualname__", value.__name__)
    if id(value) in met:
        return "a circle"
    met = {**met, id(value): value}
    if cls is dict:
        return [_canonical(item, met) for item in value.items()]
    if cls in (list, tuple, set, frozenset):
        items = [_canonical(each, met) for each in value]
        return cls.__name__, sorted(items, key=repr) if cls in (set, frozenset) else items
    if hasattr(cls, "untyped_storage"):
        return str(value.dtype), tuple(value.shape), _canonical(bytes(memory_of(value)), met)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return cls.__name__
    parts = [reduced] if isinstance(reduced, str) else reduced[1:]
    return cls.__name__, [_canonical(list(p) if hasattr(p, "__next__") else p, met) for p in parts]


def digests(scope: dict[str, Any], names: list[str]) -> dict[str, str]:
    texts = {name: repr(_canonical(scope.get(name), {})) for name in names}
    return {
        name: hashlib.sha256(text.encode(errors="replace")).hexdigest()
        for name, text in texts.items()
    }


def compare(script: Path, scope: dict[str, Any], names: list[str]) -> list[str]:
    """The names whose values differ."""
    command = [sys.executable, "-P", "-m", __name__, str(script), *names]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise NotExported(f"the script fails when it is imported:\n{done.stderr[-3000:]}")
    theirs = json.loads(done.stdout.splitlines()[-1])
    return [name for name, digest in digests(scope, names).items() if theirs[name] != digest]


if __name__ == "__main__":
    sys.path.insert(
        0, str(Path(sys.argv[1]).parent.parent)
    )  # It is a draft, in a folder of its own.
    found = runpy.run_path(sys.argv[1], run_name="exported")
    print("\n" + json.dumps(digests(found, sys.argv[2:])))
