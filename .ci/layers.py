"""Fail on an include or import that goes against the tables in docs/architecture.md.

In each table, a row may use only the rows above it. Imports inside functions count too.
Only src/os/ and _os/ may name what one system has and another lacks.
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
    for path in [*ROOT.glob("src/**/*.[ch]pp"), *ROOT.glob("kernel/*.[ch]pp")]:
        own = "/".join(path.parent.relative_to(ROOT).parts[:2])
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


def transfer_imports() -> Iterator[tuple[Path, str, str]]:
    """Those that serve only annotations do not count."""
    for path in (PACKAGE / "_transfer").rglob("*.py"):
        own = path.relative_to(PACKAGE / "_transfer").parts[0].removesuffix(".py")
        tree = ast.parse(path.read_text())
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and own != "__init__":
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    if name.startswith("xspawn._transfer."):
                        yield path, own, name.split(".")[2]


SYSTEMS_CPP = re.compile(
    r"#include <(?!Python|marshal|datetime|structmember|internal/pycore_|xxhash|zmq|fmt/|openssl/)"
    r"(?!pybind11/)[\w/]+\.h>"
    r"|#\s*if.*(WIN32|APPLE|linux)|(?<![\w>)])::[a-z_]+\("
)
SYSTEMS_PYTHON = re.compile(
    r"(?m)^\s*import (fcntl|resource|select|msvcrt|_winapi)\b|signal\.(pthread_|SIG(?!INT|TERM|_))"
    r"|\bos\.(register_at_fork|fork|exec|wait|[gs]etpg|[gs]etsid|statvfs|pread|sched_)\w*\((?!\))"
)
# The linker's way around xeus; and an explicit fork, which is POSIX's by its nature.
EXEMPT = "src/os/", "xspawn/_os/", "kernel/interpose.hpp", "_workers/fork.py"


def system_calls() -> Iterator[str]:
    sources = [*ROOT.glob("src/*/*.[ch]pp"), *ROOT.glob("kernel/*.[ch]pp"), *PACKAGE.rglob("*.py")]
    for path in (each for each in sources if not any(part in str(each) for part in EXEMPT)):
        pattern = SYSTEMS_PYTHON if path.suffix == ".py" else SYSTEMS_CPP
        for found in pattern.finditer(path.read_text()):
            yield f"{path}: {found[0].strip()} belongs behind src/os/ or _os/"


def offences() -> Iterator[str]:
    yield from system_calls()
    tables = {"Folder": includes, "In the package": imports, "In `_transfer/`": transfer_imports}
    for title, find_uses in tables.items():
        table, uses = levels(title), find_uses()
        for path, own, used in uses:
            if used not in table or own not in table:
                yield f"{path}: {used if own in table else own} is not in the table"
            elif used != own and table[used] >= table[own]:
                yield f"{path}: {own} may not use {used}"


if __name__ == "__main__":
    sys.exit("\n".join(sorted(set(offences()))) or None)
