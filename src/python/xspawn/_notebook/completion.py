"""Tab and Shift+Tab in a %%ranks cell, from what the ranks have. Read against IPython 7 and 9."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from xspawn._base import patching

_HEAD = re.compile(r"\s*%%ranks\b([^#\n]*)")


def _ranks_of(cell: object) -> tuple[Any, list[Any]] | None:
    persistent = sys.modules.get("xspawn._ranks.persistent")
    if not (persistent and isinstance(cell, str) and (head := _HEAD.match(cell))):
        return None
    try:
        return (running := persistent.running()), running.select(head[1])
    except (RuntimeError, ValueError):
        return None


def _completions(cell: str, cursor: int) -> Iterator[Any]:
    typed = re.search(r"(?<![\w.])((?:[^\W\d]\w*\.)*)(\w*)$", cell[:cursor].rpartition("\n")[2])
    if not (typed and "\n" in cell[:cursor].lstrip() and (found := _ranks_of(cell))):
        return
    from IPython.core.completer import Completion

    from xspawn._ranks.inside import persistent as inside

    (ranks, chosen), path, start = found, typed[1][:-1], typed[2]
    names = [] if path else ranks.names
    if path.partition(".")[0] in ranks.names:
        names = ranks.ask(chosen, inside.attributes_of, path) or []
    for name in sorted(names):
        if name.startswith(start) and (start or name[0] != "_"):
            yield Completion(cursor - len(start), cursor, name, type="rank")


def install(shell: Any) -> None:
    @patching.wraps(shell.Completer, "completions")
    def complete(original: Any, cell: str, cursor: int) -> Iterator[Any]:
        own = list(_completions(cell, cursor))
        yield from own
        texts = {each.text for each in own}
        yield from (each for each in original(cell, cursor) if each.text not in texts)

    @patching.wraps(shell, "object_inspect_mime")
    def inspect(original: Any, name: str, detail_level: int = 0, **options: Any) -> Any:
        request = shell.kernel.get_parent() if hasattr(shell, "kernel") else {}
        found = _ranks_of(request.get("content", {}).get("code"))
        if found and name.partition(".")[0] in found[0].names:
            from xspawn._ranks.inside import persistent as inside

            told = found[0].ask(found[1], inside.describe, name, detail_level)
            return told or {
                "text/plain": f"{name} is on the ranks, which cannot tell more just now."
            }
        return original(name, detail_level, **options)
