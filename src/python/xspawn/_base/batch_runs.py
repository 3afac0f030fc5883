"""nbclient, nbconvert and papermill drop what comes for a cell that has ended."""

from typing import Any


def is_batch_cell(request: dict[str, Any]) -> bool:
    """They are known by taking no input. So does `xspawn run`, but it drops nothing."""
    content = request.get("content", {})
    is_cell = content.get("store_history", True) and not content.get("silent")
    is_ours = request.get("header", {}).get("session") == "xspawn"
    return bool(is_cell and not content.get("allow_stdin", True) and not is_ours)
