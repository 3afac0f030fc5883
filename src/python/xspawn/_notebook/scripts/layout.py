"""The text of a script's body: the user's statements, and the lines that stand for values."""

import ast
import heapq
import re
from dataclasses import dataclass, field

from xspawn._notebook.scripts.steps import Step
from xspawn._transfer.digests import Target


@dataclass(eq=False)
class Piece:
    """A statement of the script's body, with what decides its position."""

    text: str
    moment: float  # The statement ran at this index among the steps.
    # When a statement of its shape first ran, so that running a cell again does not move it.
    first_moment: float
    # Besides globals, these two have made-up names such as "<all>", which only impose an order.
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    step: Step | None = None
    targets: tuple[Target, ...] = ()  # A piece that is not a step assigns these values.

    @property
    def is_definition(self) -> bool:
        return bool(re.search(r"(?m)^(def|class|async def|@)\b|^@", self.text))


def _lines_of(step: Step) -> list[str]:
    return re.split(r"\r\n?|\n", step.source)


def _first_line(step: Step) -> int:
    """Return the first line of the step, or of the comments right above it."""
    lines, node = _lines_of(step), step.node
    decorators = getattr(node, "decorator_list", None)
    first: int = decorators[0].lineno if decorators else node.lineno
    while first > 1 and re.match(r"""\s*#(?! *%%|!|.*('''|\"\"\"))""", lines[first - 2]):
        first -= 1
    return first


def text_of(step: Step) -> str:
    """Return a step as the user wrote it, with its comments and without its indentation."""
    node, lines = step.node, _lines_of(step)
    end_line = node.end_lineno or 0
    # The syntax tree counts columns in bytes of UTF-8.
    before = lines[node.lineno - 1].encode()[: node.col_offset].decode()
    last = lines[end_line - 1].encode()
    rest = last[node.end_col_offset :].decode()
    if re.match(r"\s*;\s*#", rest):
        comment = rest.replace(";", "", 1)
    elif re.match(r"\s*#", rest):
        comment = rest
    else:
        comment = ""
    follows_statement = bool(before.strip())  # This is true of `b = 2` in `a = 1; b = 2`.
    first_line = node.lineno if follows_statement else _first_line(step)
    own = lines[first_line - 1 : end_line - 1]
    own.append(last[: node.end_col_offset].decode() + comment.rstrip())
    if follows_statement:
        return "\n".join(own).removeprefix(before)
    return "\n".join(line.removeprefix(before) for line in own)


def shape_of(step: Step) -> str:
    """Return a key that stays the same if the user changes a value and runs the step again."""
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
    """Sort the pieces by `first_moment`, as far as what they read and write allows.

    This is a topological sort. A piece follows the last writer of each name that it uses, and the
    earlier readers of each name that it writes.
    """
    pieces = sorted(pieces, key=lambda each: (each.moment, each.text))
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    followers: list[list[int]] = [[] for _ in pieces]
    waiting = []  # For each piece, the number of pieces that have yet to come before it.
    for at, piece in enumerate(pieces):
        before = {writer[name] for name in piece.reads | piece.writes if name in writer}
        before.update(other for name in piece.writes for other in readers.pop(name, ()))
        for other in before:
            followers[other].append(at)
        waiting.append(len(before))
        writer.update(dict.fromkeys(piece.writes, at))
        for name in piece.reads - piece.writes:
            readers.setdefault(name, []).append(at)
    ready = sorted((pieces[at].first_moment, at) for at, count in enumerate(waiting) if not count)
    ordered = []
    while ready:
        _, at = heapq.heappop(ready)
        ordered.append(pieces[at])
        for other in followers[at]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, (pieces[other].first_moment, other))
    return ordered


def _gap(earlier: Piece, later: Piece) -> str:
    """Return the line ends between two pieces. Lines that stood together in a cell stay so."""
    if earlier.is_definition or later.is_definition:
        return "\n\n\n"
    if not (earlier.step and later.step):
        return "\n" if earlier.step is later.step else "\n\n"
    is_same_cell = earlier.step.source == later.step.source
    between = _lines_of(later.step)[earlier.step.node.end_lineno : later.step.node.lineno - 1]
    has_blank_line = not all(map(str.strip, between))
    if is_same_cell and not has_blank_line and not earlier.step.is_import:
        return "\n"
    return "\n\n"


def joined(pieces: list[Piece]) -> tuple[str, list[int]]:
    """Return the text of the pieces, and how many lines stand before each."""
    text, lines, offsets = [], 0, []
    for gap, piece in zip(["", *map(_gap, pieces, pieces[1:])], pieces, strict=False):
        offsets.append(lines + gap.count("\n"))
        lines = offsets[-1] + piece.text.count("\n")
        text += [gap, piece.text]
    return "".join(text), offsets
