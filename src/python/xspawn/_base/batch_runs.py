"""Detection of nbclient, nbconvert and papermill, which drop output for a cell that has ended."""

from typing import Any


def is_batch_cell(request: dict[str, Any]) -> bool:
    """Tell whether an execute request is a cell that one of those batch runners has sent.

    A batch runner is recognised by not allowing input. `xspawn run` allows none either, but it
    drops no output and so does not count.
    """
    content = request.get("content", {})
    is_cell = content.get("store_history", True) and not content.get("silent")
    is_ours = request.get("header", {}).get("session") == "xspawn"
    return bool(is_cell and not content.get("allow_stdin", True) and not is_ours)
