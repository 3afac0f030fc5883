"""The private attributes of multiprocessing's Process, which typeshed leaves out.

This stub has no module behind it, so import it only under TYPE_CHECKING.

Read against CPython 3.12.
"""

from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import ClassVar

from xspawn._workers.popen import Enrolled

class Process(BaseProcess):
    _Popen: ClassVar[object]
    _start_method: str | None
    _name: str
    _args: tuple[object, ...]
    _popen: Enrolled  # This is None until the process has been started.
    run: Callable[[], None]  # A worker replaces this method on the instance.
    def _bootstrap(self, parent_sentinel: int | None = None) -> int: ...
