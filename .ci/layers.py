"""Fail on an include or import that goes against the tables in docs/architecture.md.

In each table, a row may use only the rows above it. Imports inside functions count too.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "src/python/xspawn"


def levels(title: str) -> dict[str, int]:
    text = (ROOT / "docs/architecture.md").read_text()
    rows = text.partition(f"| {title} |")[2].partition("\n\n")[0].splitlines()[2:]
    names = (re.findall(r"`(.+?)`", row.split("|")[1]) for row in rows)
    return {name.rstrip("/"): level for level, row in enumerate(names) for name in row}


def includes() -> Iterator[tuple[Path, str, str]]:
    for path in [*ROOT.glob("src/*/*.[ch]pp"), *ROOT.glob("kernel/*.[ch]pp")]:
        own = str(path.parent.relative_to(ROOT))
        yield path, own, own
        for folder in re.findall(r'#include "(\w+)/', path.read_text()):
            yield path, own, f"src/{folder}"
        if re.search(r"#include [<\"]xeus", path.read_text()):
            yield path, own, "kernel"


def imports() -> Iterator[tuple[Path, str, str]]:
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        yield path, own, own
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, inner, *_ in (f"{start}{a.name}.".split(".") for a in node.names):
                    if top == "xspawn":
                        yield path, own, inner if inner.startswith("_") else "__init__"


def offences() -> Iterator[str]:
    for table, uses in ((levels("Folder"), includes()), (levels("In the package"), imports())):
        for path, own, used in uses:
            if used not in table or own not in table:
                yield f"{path}: {used if own in table else own} is not in the table"
            elif used != own and table[used] >= table[own]:
                yield f"{path}: {own} may not use {used}"


if __name__ == "__main__":
    sys.exit("\n".join(sorted(set(offences()))) or None)
