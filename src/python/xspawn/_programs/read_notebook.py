"""A program that reads a notebook for `xspawn run`, and prints it as one line of JSON.

That line is nbformat 4.5, without outputs. Each source is one string whose lines end in \\n. If the
file cannot be read, the program exits with the reason.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from xspawn import _core

_LARGEST = 256 << 20
_OTHER_FILES = {
    r"\s*$": "is empty",
    r"version https://git-lfs": "is a Git LFS pointer; fetch the notebook with `git lfs pull`",
    r"(?s)(.*\n)?<{7} ": "has the markers of a merge conflict at line {line}",
    r"\s*<": "is a web page; download the raw notebook instead",
    r"\s*[^\s{]": "is not a notebook: it does not hold a JSON object",
}


def _parse(data: bytes) -> object:
    """Parse a notebook's JSON without its outputs, or raise ValueError with what is wrong."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding).encode()  # Windows PowerShell writes UTF-16.
    data = _core.without_outputs(data)
    try:
        return json.loads(data.decode("utf-8-sig"), parse_constant=lambda name: None)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 at line {line}; save it again in that encoding") from None
    except json.JSONDecodeError as error:
        why = next((why for start, why in _OTHER_FILES.items() if re.match(start, error.doc)), "")
        if not why and (error.pos >= len(error.doc.rstrip()) or "Unterminated" in error.msg):
            why = "is cut off: it ends at line {line}, in the middle of its JSON"
        why = why or "is not valid JSON at line {line}: {cause}"
        raise ValueError(why.format(line=error.lineno, cause=error.msg)) from None


def _upgraded(notebook: dict[str, Any]) -> object:
    """Convert a notebook in one of the formats before version 4, which have worksheets."""
    import nbformat

    notebook.setdefault("metadata", {})
    for cell in (cell for sheet in notebook["worksheets"] for cell in sheet["cells"]):
        cell.update(outputs=[], metadata=cell.get("metadata", {}))
    return nbformat.convert(nbformat.reader.reads(json.dumps(notebook)), 4)


def _cell(cell: object, number: int) -> dict[str, object]:
    """Check a cell, and return it in the form of nbformat 4.5."""
    if not isinstance(cell, dict) or not isinstance(kind := cell.get("cell_type"), str):
        raise ValueError(f"has no cell_type in cell {number}")
    if kind not in ("code", "markdown", "raw"):
        raise ValueError(f"has the unknown cell_type '{kind}' in cell {number}")
    try:
        source = "".join(cell["source"] if kind == "code" else cell.get("source", ""))
    except (KeyError, TypeError):
        raise ValueError(f"has no text as the source of cell {number}") from None
    cell = {"id": os.urandom(4).hex(), "metadata": {}, **cell}
    cell.update({"execution_count": None, "outputs": []} if kind == "code" else {})
    return {**cell, "source": re.sub(r"\r\n?", "\n", source)}


def read(path: Path) -> dict[str, object]:
    """Return the notebook. The text of a ValueError is written to follow the file's name."""
    if (size := path.stat().st_size) > _LARGEST:
        raise ValueError(
            f"has {_core.byte_size(size)}, and the limit is {_core.byte_size(_LARGEST)}. "
            "Clear its outputs: jupyter nbconvert --clear-output"
        )
    notebook = _parse(path.read_bytes())
    if isinstance(notebook, dict) and "worksheets" in notebook and "cells" not in notebook:
        notebook = _upgraded(notebook)
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise ValueError("is JSON, but no notebook: it has no list of cells")
    if (version := notebook.get("nbformat", 4)) not in (2, 3, 4):
        raise ValueError(f"has the format {version}; xspawn reads up to 4")
    metadata = notebook.get("metadata") or {}
    metadata.pop("widgets", None)  # The widgets' state belongs to outputs that have been removed.
    for section, field in (("kernelspec", "language"), ("language_info", "name")):
        if "python" not in (language := metadata.get(section, {}).get(field) or "python").lower():
            raise ValueError(f"is written in {language}, and xspawn runs Python")
    cells = [_cell(cell, number) for number, cell in enumerate(notebook["cells"], 1)]
    return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}


if __name__ == "__main__":
    try:
        text = json.dumps(read(Path(sys.argv[1])), ensure_ascii=False)
        sys.stdout.buffer.write(f"\n{text}\n".encode(errors="replace"))
    except OSError as error:
        sys.exit(f"cannot be read: {error.strerror}")
    except ValueError as error:
        sys.exit(str(error))
    except (AttributeError, KeyError, TypeError) as error:
        sys.exit(f"does not have the shape of a notebook: {error!r}")
