"""The loky adapter, which makes the lines of loky's own workers show at once.

joblib uses loky too.
"""

from collections.abc import Callable
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps


class _LineBuffering:
    """An object whose unpickling turns line buffering on, and needs nothing of xspawn."""

    def __reduce__(self) -> tuple[object, ...]:
        return exec, ("import sys; sys.stdout and sys.stdout.reconfigure(line_buffering=True)", {})


@needs("get_preparation_data")
def adapt(spawn: ModuleType) -> None:
    @wraps(spawn, "get_preparation_data")
    def _(
        original: Callable[..., dict[str, object]], *args: object, **kwargs: object
    ) -> dict[str, object]:
        return {**original(*args, **kwargs), "xspawn": _LineBuffering()}
