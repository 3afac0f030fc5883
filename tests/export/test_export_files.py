"""Which files export writes, which it replaces, and when it refuses to write any."""

import os
import shutil
from pathlib import Path

import nbformat
import pytest

from export.scripts import export, python
from harness import TESTS

pytestmark = pytest.mark.clean_workers


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (
            "import time\nclock = iter(time.time, 0)\ngen = (n for n in [time.time()])\ndef f(): return next(gen)",
            "`gen` (from cell In[1])",
        ),
        (
            "import functools, random\n@functools.cache\ndef data(): return random.random()\ndata()\ndef f(): return data()",
            "`data` (from cell In[1]) cannot be exported: its cache",
        ),
        ("def f():\n    !ls", "a magic or a ! command"),
        ("def f(): return xspawn.launch(print)", "xspawn.launch"),
        ("def f(token='hf_abcdefghijklmnopqrstuvwx'): return token", "secret"),
    ],
)
def test_a_refusal_names_its_cause_and_touches_no_file(book, cell, words):
    book.run(cell)
    out = book.attempt("xspawn.export(f, 'out.py')")
    assert out.error == "NotExported" and words in out.text, out.text
    assert list(book.folder.iterdir()) == []


def test_a_module_that_was_edited_since_its_import_is_refused(book):
    (book.folder / "tools.py").write_text("def g(): return 1")
    book.run("import tools\ndef f(): return tools.g()")
    (book.folder / "tools.py").write_text("def g(): return 22")
    assert "`tools.g` cannot be exported" in book.attempt("xspawn.export(f, 'out.py')").text


def test_exporting_leaves_the_notebook_alone_repeats_its_bytes_and_overwrites_only_its_own(book):
    cells = (
        "import random\nA = 1\nB = 2",
        "runs = []\ndef made():\n    runs.append(1)\n    return range(3)\nC = made()\nD = [random.random()] * 999",
        "def f(): return A, B, C, D[0]",
    )
    first = export(book, *cells)
    saved = (book.folder / "out_data/D.pkl").read_bytes()
    assert (export(book), (book.folder / "out_data/D.pkl").read_bytes(), book.value("runs")) == (
        first,
        saved,
        [1],
    )
    assert export(book, cells[0].replace("A = 1", "A = 9")) == first.replace("A = 1", "A = 9")
    (book.folder / "out.py").write_text(edited := first + "# mine\n")
    assert "has been edited" in book.attempt("xspawn.export(f, 'out.py')").text
    (book.folder / "other.py").write_text("mine")
    assert "export did not write it" in book.attempt("xspawn.export(f, 'other.py')").text
    assert (book.folder / "out.py").read_text() == edited and not (
        book.folder / "other_data"
    ).exists()
    assert book.value("str(xspawn.export(f, 'out.py', overwrite=True))").endswith("out.py")


def test_a_receipt_of_the_first_release_is_honoured(book):
    kept = TESTS / "kept/receipt-1"
    shutil.copytree(kept / "files", book.folder, dirs_exist_ok=True)
    receipt = (kept / "receipt.json").read_text().replace("/tmp/notebook", str(book.folder))
    name = book.value(f"xspawn._core.digest({os.fsencode(book.folder / 'out.py')})")
    (folder := Path(os.environ["XSPAWN_STATE_DIR"]) / "exports").mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(receipt)
    assert "return 2" in export(book, "def f(): return 2")
    assert not (book.folder / "out_data/noise.pkl").exists()


def test_the_command_exports_from_a_notebook(xspawn):
    cells = [nbformat.v4.new_code_cell(text) for text in ("K = 3", "def f(n: int): return K * n")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), xspawn.folder / "it's.ipynb")
    assert "Wrote a b.py" in xspawn("export", "it's.ipynb", "--entry", "f", "-o", "a b.py").stdout
    assert python(xspawn.folder, "a b.py", "--n", 5) == "15\n"
    assert "export of g failed" in xspawn("export", "it's.ipynb", "--entry", "g", code=1).stderr
