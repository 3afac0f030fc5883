"""The names of xspawn's that pickles hold. kept/every-name is the first release's use of each."""

import contextlib
import pickle
import pickletools
import shutil
import subprocess
import sys

import pytest

from harness import TESTS
from xspawn import _stored

pytestmark = [pytest.mark.cross_section, pytest.mark.clean_workers]

FIXTURE = TESTS / "kept/every-name"
PUBLIC = {"xspawn.WorkerLost", "xspawn.Job"}
SUMMARY = [
    *([7], "ByRank", "T", "Tree", "RED", 4, b"root", b"root", [1.0, 1.0], -1.0, True, 2, ("xy",)),
    *(True, True, ["a"], 2, 3, None, 0, True, "__main__", "<no persistent ranks>", ("gone",), 4),
    *(True, 867, True, True, True),
]
with_its_python = pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="it is for 3.12")


def names_in(data):
    """All that a pickle names, and the pickles inside it."""
    found, texts, memo = set(), [], {}
    for operation, argument, _ in pickletools.genops(data):
        if operation.name == "MEMOIZE":
            memo[len(memo)] = texts[-1]
            continue
        if operation.name == "STACK_GLOBAL":
            found.add(tuple(texts[-2:]))
        elif isinstance(argument, bytes) and argument.lstrip(b"-").startswith(b"\x80"):
            with contextlib.suppress(ValueError):
                found |= names_in(argument.lstrip(b"-"))
        if operation.name != "FRAME":
            texts.append(memo[argument] if "GET" in operation.name else argument)
    return {(module, name) for module, name in found if module.partition(".")[0] == "xspawn"}


def names_below(folder):
    files = [*folder.rglob("manifest.pickle"), *folder.rglob("results/*")]
    return {name for file in files for name in names_in(file.read_bytes().lstrip(b"+-"))}


def outside(names, known):
    return {".".join(name) for name in names - known} - _stored.IN_PLACE - PUBLIC


def summary_of(folder):
    [package] = folder.glob("xspawn_*")
    code = f"import {package.name} as m; print(m.summary())"
    return eval(subprocess.check_output([sys.executable, "-B", "-c", code], cwd=folder, text=True))


def test_the_fixture_has_every_old_spelling_and_each_resolves():
    names = names_below(FIXTURE)
    assert names >= _stored.OLD_SPELLINGS.keys()
    assert outside(names, _stored.OLD_SPELLINGS.keys()) == set()
    for module, name in [*names, *(dotted.rsplit(".", 1) for dotted in _stored.IN_PLACE)]:
        assert callable(_stored.loads(f"c{module}\n{name}\n.".encode()))


@with_its_python
def test_what_the_first_release_stored_opens_whole(xspawn, kernel):
    assert summary_of(FIXTURE) == SUMMARY
    [job] = (path.parent for path in FIXTURE.glob("*/journal"))
    shutil.copytree(job, xspawn.folder / "state/jobs" / job.name)
    kernel.run(f"[(closure, error, box)] = xspawn.attach({job.name!r})")
    assert kernel.value("closure(), error.args, box.twice") == (9, ("ab",), 4)


@with_its_python
def test_a_module_of_format_2_opens_whole():
    expected = ["text/x-ours", 6, "0.33333", "km", 3, "", 7, [0, 8, 16]]
    assert summary_of(FIXTURE.with_name("format-2")) == expected


@with_its_python
def test_a_module_of_format_3_opens_whole():
    expected = ["text/x-ours", True, 33, 2, "kg", 1, 0o027]
    assert summary_of(FIXTURE.with_name("format-3")) == expected


@with_its_python
def test_a_module_of_format_4_opens_whole():
    assert summary_of(FIXTURE.with_name("format-4")) == ["last", "middle"]


@with_its_python
def test_a_module_of_format_5_opens_whole():
    assert summary_of(FIXTURE.with_name("format-5")) == [{"first": 7}, True, False, 3]


@with_its_python
def test_a_module_of_format_5_with_a_reload_and_newer_values_opens_whole():
    expected = [2, 1, "number", [1, 2], "Tagged", "bias"]
    assert summary_of(FIXTURE.with_name("format-5-reloaded")) == expected


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the notebook has a `type` statement")
def test_a_new_pickle_names_nothing_but_stored_names(xspawn, kernel):
    kernel.run((FIXTURE / "notebook.py").read_text())
    kernel.run(f"xspawn.extract(summary, to={str(xspawn.folder)!r})")
    kernel.run("xspawn.attach(xspawn.launch(in_job, nprocs=1, detach=True))")
    names = names_below(xspawn.folder)
    assert outside(names, {("xspawn._stored", name) for name in _stored.NAMES}) == set()
    assert {name for _, name in names} >= {*_stored.OLD_SPELLINGS.values()}
    assert summary_of(xspawn.folder) == SUMMARY


def test_plain_pickle_finds_stored_names_in_a_new_interpreter():
    old = b"cxspawn._launch.persistent_rank\nByRank\n)R."
    new = pickle.dumps([getattr(_stored, name) for name in sorted(_stored.NAMES)])
    for data in (old, new):
        code = f"import pickle; assert isinstance(pickle.loads({data!r}), list)"
        subprocess.run([sys.executable, "-c", code], check=True)
