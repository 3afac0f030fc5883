"""The text of a script's body: the user's statements, and the lines that stand for values."""

import ast
import heapq
import re
from dataclasses import dataclass, field

from xspawn._notebook.scripts.steps import Step
from xspawn._transfer.digests import Target


@dataclass(eq=False)
class Piece:
    text: str
    moment: float  # When it happened.
    rank: float  # When its like first did, so that running a cell again does not move it.
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    step: Step | None = None
    targets: tuple[Target, ...] = ()  # Those that it gives their values, if it is not a step.

    @property
    def is_definition(self) -> bool:
        return bool(re.search(r"(?m)^(def|class|async def|@)\b|^@", self.text))


def _lines_of(step: Step) -> list[str]:
    return re.split(r"\r\n?|\n", step.source)


def _first_line(step: Step) -> int:
    """Return the first line of the step, or of the comments right above it."""
    lines, node = _lines_of(step), step.node
    first: int = [*getattr(node, "decorator_list", ()), node][0].lineno
    while first > 1 and re.match(r"""\s*#(?! *%%|!|.*('''|\"\"\"))""", lines[first - 2]):
        first -= 1
    return first


def text_of(step: Step) -> str:
    node, lines = step.node, _lines_of(step)
    before = lines[node.lineno - 1].encode()[: node.col_offset].decode()
    last = lines[(node.end_lineno or 0) - 1].encode()
    rest = last[node.end_col_offset :].decode()
    comment = (
        rest.replace(";", "", 1)
        if re.match(r"\s*;\s*#", rest)
        else rest
        if re.match(r"\s*#", rest)
        else ""
    )
    own = [
        *lines[
            (node.lineno if before.strip() else _first_line(step)) - 1 : (node.end_lineno or 0) - 1
        ]
    ]
    own.append(last[: node.end_col_offset].decode() + comment.rstrip())
    if before.strip():  # Another statement stands before it.
        return "\n".join(own).removeprefix(before)
    return "\n".join(line.removeprefix(before) for line in own)


def shape_of(step: Step) -> str:
    """Return the same for two runs of a statement in which the user has changed a value."""
    node = step.node
    if step.own.binds:
        return f"{type(node).__name__} {sorted(step.own.binds)}"
    match node:
        case ast.Assign(targets=targets):
            return " = ".join(map(ast.unparse, targets))
        case ast.Expr(ast.Call(callee, args, keywords)):
            keys = [ast.unparse(each) for each in args[:-1]] + [str(each.arg) for each in keywords]
            return f"{ast.unparse(callee)}({keys})"
    return f"{step.index}"


def in_order(pieces: list[Piece]) -> list[Piece]:
    """Sort the pieces by rank, as far as what they read and write allows."""
    pieces = sorted(pieces, key=lambda each: (each.moment, each.text))
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    followers: list[list[int]] = [[] for _ in pieces]
    waiting = []
    for at, piece in enumerate(pieces):
        before = {writer[name] for name in piece.reads | piece.writes if name in writer}
        before.update(other for name in piece.writes for other in readers.pop(name, ()))
        for other in before:
            followers[other].append(at)
        waiting.append(len(before))
        writer.update(dict.fromkeys(piece.writes, at))
        for name in piece.reads - piece.writes:
            readers.setdefault(name, []).append(at)
    ready = sorted((pieces[at].rank, at) for at, count in enumerate(waiting) if not count)
    ordered = []
    while ready:
        ordered.append(pieces[at := heapq.heappop(ready)[1]])
        for other in followers[at]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, (pieces[other].rank, other))
    return ordered


def _gap(earlier: Piece, later: Piece) -> str:
    if earlier.is_definition or later.is_definition:
        return "\n\n\n"
    if not (earlier.step and later.step):
        return "\n" if earlier.step is later.step else "\n\n"
    is_next = earlier.step.source == later.step.source
    between = _lines_of(later.step)[earlier.step.node.end_lineno : later.step.node.lineno - 1]
    return (
        "\n" if is_next and all(map(str.strip, between)) and not earlier.step.is_import else "\n\n"
    )


def joined(pieces: list[Piece]) -> tuple[str, list[int]]:
    """Return the text of the pieces, and how many lines stand before each."""
    text, lines, offsets = [], 0, []
    for gap, piece in zip(["", *map(_gap, pieces, pieces[1:])], pieces, strict=False):
        offsets.append(lines + gap.count("\n"))
        lines = offsets[-1] + piece.text.count("\n")
        text += [gap, piece.text]
    return "".join(text), offsets
