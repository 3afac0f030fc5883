"""Tab and Shift+Tab in a %%ranks cell, answered by the ranks. Read against IPython 7 and 9."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from xspawn._base import patching

if TYPE_CHECKING:
    from IPython.core.completer import Completion
    from IPython.core.interactiveshell import InteractiveShell

    from xspawn._ranks.group import Member
    from xspawn._ranks.persistent import PersistentRanks

_HEAD = re.compile(r"\s*%%ranks\b([^#\n]*)")


def _ranks_of(cell: object) -> "tuple[PersistentRanks, list[Member]] | None":
    """Return the persistent ranks and those that a %%ranks cell selects, or else None."""
    persistent = sys.modules.get("xspawn._ranks.persistent")
    if not (persistent and isinstance(cell, str) and (head := _HEAD.match(cell))):
        return None
    try:
        running = persistent.running()
        return running, running.select(head[1])
    except (RuntimeError, ValueError):
        return None


def _from_ranks(
    ranks: "PersistentRanks", chosen: list["Member"], body: str, cursor: int, jedi: bool
) -> list["Completion"]:
    """Return an idle rank's completions.

    If all ranks are busy, offer only the names that their cells have bound.
    """
    from IPython.core.completer import Completion

    from xspawn._ranks.inside import persistent as inside

    if (offers := ranks.ask(chosen, inside.complete, body, cursor, jedi)) is not None:
        return [
            Completion(start, end, text, type=sort, signature=signature)
            for start, end, text, sort, signature in offers
        ]
    typed = re.search(r"(?<![\w.])\w+$", body[:cursor])
    names = sorted(name for name in ranks.names if typed and name.startswith(typed[0]))
    return [Completion(typed.start(), cursor, name, type="instance") for name in names if typed]


def _in_body(
    complete: Callable[[str, int], Iterator["Completion"]],
    ranks: "PersistentRanks",
    chosen: list["Member"],
    body: str,
    cursor: int,
    jedi: bool,
) -> list["Completion"]:
    """Return the ranks' completions, followed by the notebook's.

    Ranks see the notebook's names too, unless they have bound their own.
    """
    offered = _from_ranks(ranks, chosen, body, cursor, jedi)
    is_inside_value = re.search(r"""[.\['"]\w*$""", body[:cursor]) is not None
    if offered and is_inside_value:
        return offered
    texts = {each.text for each in offered}
    return offered + [each for each in complete(body, cursor) if each.text not in texts]


def install(shell: "InteractiveShell") -> None:
    @patching.wraps(shell.Completer, "completions")
    def complete(
        original: Callable[[str, int], Iterator["Completion"]], cell: str, cursor: int
    ) -> Iterator["Completion"]:
        found, head = _ranks_of(cell), re.match(r"\s*%%ranks\b.*\n", cell)
        if not (found and head and cursor >= head.end()):
            yield from original(cell, cursor)
            return
        shift, jedi = head.end(), shell.Completer.use_jedi
        for each in _in_body(original, *found, cell[shift:], cursor - shift, jedi):
            each.start, each.end = each.start + shift, each.end + shift
            yield each

    @patching.wraps(shell, "object_inspect_mime")
    def inspect(
        original: Callable[..., object], name: str, detail_level: int = 0, **options: object
    ) -> object:
        request = shell.kernel.get_parent() if hasattr(shell, "kernel") else {}
        found = _ranks_of(request.get("content", {}).get("code"))
        if found is None:
            return original(name, detail_level, **options)
        ranks, chosen = found
        if name.partition(".")[0] in ranks.names:
            from xspawn._ranks.inside import persistent as inside

            told = ranks.ask(chosen, inside.describe, name, detail_level)
            return told or {
                "text/plain": f"{name} is on the ranks, which cannot tell more just now."
            }
        return original(name, detail_level, **options)
