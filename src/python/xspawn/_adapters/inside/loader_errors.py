"""The adapter that keeps a DataLoader worker's error for `%debug`, before torch sends its text.

Read against torch 2.7, 2.10 and 2.13.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._workers import failed_frames, traces


@needs("ExceptionWrapper.reraise get_worker_info")
def adapt(worker_module: ModuleType) -> None:
    @wraps(worker_module.ExceptionWrapper, "__init__")
    def _(
        original: Callable[..., object], wrapper: object, *args: object, **kwargs: object
    ) -> None:
        original(wrapper, *args, **kwargs)
        if worker_module.get_worker_info() and (error := sys.exception()):
            setattr(wrapper, failed_frames.FAILURE_NAME, traces.keep_frames(error))
