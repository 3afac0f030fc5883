"""An import that a worker repeats in place of a fork leaves the notebook's files as they are."""

import pytest

from workers.test_import_results import save

pytestmark = [pytest.mark.slow, pytest.mark.chooses_workers]


@pytest.fixture
def kernel(kernel_without_method):
    return kernel_without_method


WRITING = """
import atexit, os, pathlib, shutil, tempfile
shutil.rmtree("out", ignore_errors=True), os.mkdir("out")
results = open("results.csv", "w", buffering=1)
print("header", file=results)
pathlib.Path("state.tmp").write_text("new"), os.replace("state.tmp", "state.txt")
with tempfile.TemporaryDirectory(dir=".") as scratch:
    pathlib.Path(scratch, "own").write_text("read back")
    OWN = pathlib.Path(scratch, "own").read_text()
FOLDER = tempfile.mkdtemp(dir=".", prefix="folder")
@atexit.register
def clean_up(): shutil.rmtree(FOLDER)
def note(text):
    print(text, file=results)
    pathlib.Path("out", text).write_text(OWN)
"""


def test_an_import_leaves_the_files_as_they_are(kernel):
    save(kernel, "writing.py", WRITING)
    kernel.run("""
        import writing
        writing.note("notebook"), pathlib.Path("state.txt").write_text("later")
        before = sorted(os.listdir())
        pool = mp.Pool(1)
        pool.apply(writing.note, ["worker"]), pool.close(), pool.join()
        print("last", file=writing.results)
    """)
    assert (kernel.folder / "results.csv").read_text() == "header\nnotebook\nworker\nlast\n"
    assert (kernel.folder / "state.txt").read_text() == "later"
    written = {file.name: file.read_text() for file in (kernel.folder / "out").iterdir()}
    assert written == {"notebook": "read back", "worker": "read back"}
    assert kernel.value("sorted(os.listdir()) == before")


WRITING_MORE = """
import atexit, bz2, gzip, os, pathlib, shutil, tarfile, time, weakref
import numpy as np
np.savetxt("table.txt", [0]), tarfile.open("all.tar", "w").close()
with bz2.open("text.bz2", "wt") as text: text.write("import")
ROWS = gzip.open("rows.gz", "wt")
os.makedirs("scratch", exist_ok=True), atexit.register(shutil.rmtree, "scratch")
weakref.finalize(ROWS, os.remove, "table.txt")
pathlib.Path("latest").unlink(missing_ok=True), os.symlink("scratch", "latest")
shutil.rmtree("data", ignore_errors=True), os.mkdir("unpacked")
pathlib.Path("unpacked/a").write_text("a"), time.sleep(0.05), os.rename("unpacked", "data")
def one(_): return 1
"""


def test_several_workers_imports_and_exits_leave_the_files_as_they_are(kernel):
    save(kernel, "writing.py", WRITING_MORE)
    kernel.run("""
        import bz2, gzip, numpy as np, tarfile, writing
        np.savetxt("table.txt", [7]), pathlib.Path("scratch/mine").write_text("mine")
        with bz2.open("text.bz2", "wt") as text: text.write("mine")
        with tarfile.open("all.tar", "w") as archive: archive.add("table.txt")
        writing.ROWS.writelines(f"{np.random.rand()}\\n" for _ in range(20_000))
        before = sorted(os.listdir())
        for _ in range(2):
            with ProcessPoolExecutor(3) as executor: assert sum(executor.map(writing.one, range(9))) == 9
        writing.ROWS.close()
        found = np.loadtxt("table.txt").item(), bz2.open("text.bz2").read(), os.listdir("latest")
        found += tarfile.open("all.tar").getnames(), len(gzip.open("rows.gz").readlines())
    """)
    assert kernel.value("found") == (7, b"mine", ["mine"], ["table.txt"], 20_000)
    assert kernel.value("sorted(os.listdir()) == before, os.listdir('data')") == (True, ["a"])


def test_an_import_leaves_what_torch_has_saved_since(kernel):
    source = """
        import torch
        from torch import save
        save(torch.zeros(2), "best.pt"), torch.save(obj=torch.zeros(2), f="last.pt")
        def load(): return torch.load("best.pt").tolist(), torch.load("last.pt").tolist()
    """
    save(kernel, "saving.py", source)
    kernel.run("import saving, torch")
    kernel.run("saving.save(torch.ones(2), 'best.pt'), torch.save(torch.ones(1), 'last.pt')")
    assert kernel.value("in_worker(saving.load), saving.load()") == (([1, 1], [1]),) * 2


def test_a_live_workers_reload_leaves_the_files_as_they_are(kernel):
    source = "with open('notes.txt', 'w') as notes: notes.write('import')\ndef version(): return {}"
    save(kernel, "noting.py", source.format(1))
    kernel.run("import noting\npool = mp.Pool(1)\npool.apply(noting.version)")
    save(kernel, "noting.py", source.format(2))
    kernel.run("importlib.reload(noting), pathlib.Path('notes.txt').write_text('mine')")
    assert kernel.value("pool.apply(noting.version), open('notes.txt').read()") == (2, "mine")


def test_an_import_that_makes_a_database_anew_never_alters_the_notebooks(kernel):
    source = """
        import pathlib, sqlite3
        pathlib.Path("rows.db").unlink(missing_ok=True)
        made = sqlite3.connect("rows.db")
        made.executescript("create table if not exists t(x); insert into t values (1)"), made.close()
        def count(): return sqlite3.connect("rows.db").execute("select count(*) from t").fetchone()
    """
    save(kernel, "rows.py", source)
    is_fork = "is a fork," in kernel.run("import rows\nprint(xspawn.explain(id))").text
    out = kernel.attempt("in_worker(rows.count)")
    assert ("would destroy the notebook's database" not in out.text) == is_fork
    assert kernel.value("rows.count()") == (1,)
