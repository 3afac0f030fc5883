"""A failed worker's frames with their values, in files that _notebook/post_mortem.py opens."""

import contextlib
import glob
import importlib
import io
import os
import pickle
import time
import traceback
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from xspawn._base import imports, roles
from xspawn._transfer import call_pickles
from xspawn._transfer.model import cell_lines
from xspawn._workers import local_variables

_DEEPEST, _MOST_FILES, _FILES_EACH = 20, 64, 4
_LARGEST_VALUE, _LARGEST_FILE = 4 << 20, 16 << 20
_count, _cell, _seconds = 0, 0, 0.0

# By name: a pickle, or the description of a value that is too large or cannot go.
Values = dict[str, bytes | str]


class Frame(NamedTuple):
    cell: str  # Its label, or else empty, and then there is a file.
    file: str
    function: str
    first_line: int
    line: int
    module: str
    own: Values
    shared: Values  # The notebook's globals that it names, as this worker has them.


class Failure(NamedTuple):
    worker: str
    pid: int
    summary: str
    frames: list[Frame]


def files() -> list[str]:
    folder = glob.escape(roles.current.workspace["folder"])
    return glob.glob(os.path.join(folder, "frames-*.pickle"))


class _Bounded(io.BytesIO):
    room = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.room:
            raise OverflowError
        return super().write(data)


class _Pickler(call_pickles.ByValue):
    def reducer_override(self, obj: Any) -> Any:
        if str(type(obj).__module__).partition(".")[0] in ("torch", "numpy") and hasattr(
            type(obj), "nbytes"
        ):
            # A device that has failed may never answer.
            if not getattr(obj, "is_cpu", True) or obj.nbytes > _LARGEST_VALUE:
                raise OverflowError
            if getattr(obj, "grad_fn", None) is not None:
                return obj.detach().__reduce_ex__(5)
        if isinstance(obj, ModuleType):
            return importlib.import_module, (obj.__name__,)
        return super().reducer_override(obj)


class _Packer:
    def __init__(self) -> None:
        self._room = _LARGEST_FILE
        self._known: dict[int, bytes | str] = {}

    def pack(self, value: object) -> bytes | str:
        if id(value) not in self._known:
            stream = _Bounded()
            stream.room = min(self._room, _LARGEST_VALUE)
            try:
                _Pickler(stream, 5).dump(value)
                self._known[id(value)] = stream.getvalue()
            except Exception:
                self._known[id(value)] = local_variables.describe(value)
            self._room = max(self._room - stream.tell(), 1000)
        return self._known[id(value)]

    def frame(self, frame: FrameType, line: int) -> Frame:
        code, scope = frame.f_code, frame.f_globals
        cell, moved = cell_lines.place_of(code.co_filename, line) or ("", line)
        own = {} if frame.f_locals is scope else dict(frame.f_locals)
        named = {name: scope[name] for name in code.co_names if cell and name in scope}
        named = {n: v for n, v in named.items() if not isinstance(v, type | FunctionType)}
        return Frame(
            cell,
            code.co_filename,
            code.co_name,
            code.co_firstlineno + moved - line,
            moved,
            str(scope.get("__name__")),
            *({name: self.pack(value) for name, value in each.items()} for each in (own, named)),
        )


def keep(error: BaseException) -> None:
    """Of a cell's failures in this worker, the first few and the last, while that costs little."""
    global _count, _cell, _seconds
    role, started = roles.current, time.monotonic()
    if not role.shows_in_notebook or not isinstance(error, Exception):
        return
    _count, _seconds = (_count + 1, _seconds) if _cell == role.cell else (0, 0)
    _cell = role.cell
    if _seconds > 0.2:
        return
    places = list(traceback.walk_tb(error.__traceback__))
    places = [(f, n) for f, n in places if not f.f_code.co_filename.startswith(roles.program(""))]
    first = next((at for at, (f, _) in enumerate(places) if imports.is_users(f.f_globals)), None)
    with contextlib.suppress(Exception):
        earlier = files()
        for path in [path for path in earlier if f"frames-{_cell}-" not in path]:
            earlier.remove(path)
            os.unlink(path)
    with contextlib.suppress(Exception):
        if first is not None and len(earlier) < _MOST_FILES:
            packer, places = _Packer(), places[first:][-_DEEPEST:]
            # The user's frames have the first claim on the room.
            by_claim = sorted(places, key=lambda at: imports.is_users(at[0].f_globals))[::-1]
            packed = {place: packer.frame(*place) for place in by_claim}
            summary = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(": ")
            failure = Failure(role.label, os.getpid(), summary, [packed[place] for place in places])
            name = f"frames-{_cell}-{os.getpid()}-{min(_count, _FILES_EACH - 1)}.pickle"
            with open(os.path.join(role.workspace["folder"], name), "wb") as file:
                pickle.dump(failure, file)
    _seconds += time.monotonic() - started
