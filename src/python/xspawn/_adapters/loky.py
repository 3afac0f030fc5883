"""loky, which joblib uses too, starts workers of its own. Their lines are made to show at once."""

from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps


class _LineBuffering:
    """Takes effect where it is unpickled, and needs nothing of xspawn there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, ("import sys; sys.stdout and sys.stdout.reconfigure(line_buffering=True)", {})


@needs("get_preparation_data")
def adapt(spawn: Any) -> None:
    @wraps(spawn, "get_preparation_data")
    def _(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**original(*args, **kwargs), "xspawn": _LineBuffering()}
