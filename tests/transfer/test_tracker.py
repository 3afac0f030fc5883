"""The tracker and the ledger, asked directly: a change in a module is sent, listed or reported.

Each test runs in a new interpreter, since the tracker hooks the imports of its whole process.
test_state.py tests through kernels that workers get what is sent.
"""

import json
import subprocess
import sys
import textwrap

import pytest

SHOP = """
import threading
level, server = 0, None
OPTIONS, HOOKS = {"mode": "slow"}, []

class Till:
    rate = 1

def start_server():
    global level, server
    level, server = 1, threading.Thread(target=threading.Event().wait, daemon=True)
    server.start()
"""
# This drives the watch as a notebook does, with one statement on each line of a cell.
PROGRAM = """
import json, pathlib, sys
from xspawn._transfer.model import registry
from xspawn._transfer.modules import watch

sys.path.insert(0, sys.argv[1])
watching, namespace = watch.start(in_notebook=True), {"__name__": "__main__"}
for number, cell in enumerate(sys.argv[2:]):
    if number > 0:
        watching.end_cell()
    watching.begin_cell(f"In[{number}]")
    file = pathlib.Path(f"cell{number}.txt").absolute()
    file.write_text(cell)
    for line, statement in enumerate(cell.splitlines(), 1):
        watching.begin_statement(line, str(file), line)
        exec(statement, namespace)
with registry.lock:
    watching.hand_over(exact=True)
ledger = watching.ledger
places = [place for _, place in ledger.named_places() if place.site is not None]
print(json.dumps({
    "seen": sorted({fields[1] for fields in ledger.tracker.changes_since(0).values() if fields}),
    "sent": {place.title: [place.how, repr(place.content)] for place in places},
    "sites": {title: site.place for title, site in ledger.listing()},
    "reported": list(ledger.staying(lambda package: True)),
    "imports": {name: sorted(effect.packages) for name, effect in watching.tracking.effects.items()},
}))
"""


@pytest.fixture(params=["local", "installed"])
def folder(request, tmp_path):
    """The folder of the module `shop`, which is the user's own or an installed library."""
    made = tmp_path / ("site-packages" if request.param == "installed" else "project")
    made.mkdir()
    (made / "shop.py").write_text(SHOP)
    return made


def outcome_of(folder, *cells):
    """Import `shop` in In[0], run these cells, and describe the ledger at a hand-over."""
    cells = ["import shop, tempfile", *(textwrap.dedent(cell).strip() for cell in cells)]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, folder, *cells],
        cwd=folder.parent,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_what_a_modules_own_import_sets_up_is_no_change(folder):
    outcome = outcome_of(folder, "mode = shop.OPTIONS['mode']")
    assert "shop" not in outcome["seen"]
    assert (outcome["sent"], outcome["reported"]) == ({}, [])


def test_each_kind_of_change_is_sent_with_its_content(folder):
    cell = """
        shop.level = 3
        shop.OPTIONS["mode"] = "fast"
        shop.HOOKS.append("audit")
        shop.Till.rate = 2
        shop.extra = "new"
        del shop.server
    """
    outcome = outcome_of(folder, cell)
    # places.py describes the contents.
    assert outcome["sent"] == {
        "shop.level": ["slot", "(3,)"],
        "shop.OPTIONS['mode']": ["items", "(0, 'mode', 'fast')"],
        "shop.HOOKS": ["members", "(0, 0, 'audit')"],
        "shop.Till.rate": ["slot", "(2,)"],
        "shop.extra": ["slot", "('new',)"],
        "shop.server": ["slot", "()"],
    }
    assert outcome["reported"] == []


@pytest.mark.parametrize("folder", ["local"], indirect=True)
def test_a_change_has_the_cell_and_line_that_made_it(folder):
    outcome = outcome_of(folder, "shop.level = 3", "x = 1\nshop.HOOKS.append(x)", "x = 2")
    assert outcome["sites"] == {"shop.level": "In[1], line 1", "shop.HOOKS": "In[2], line 2"}


def test_a_change_that_is_undone_is_sent_only_to_reset_the_users_own_module(folder):
    outcome = outcome_of(
        folder, "shop.level = 3\nshop.HOOKS.append(1)", "shop.level = 0\nshop.HOOKS.pop()"
    )
    resets = {"shop.level": ["slot", "(0,)"], "shop.HOOKS": ["members", "(0, 0)"]}
    assert outcome["sent"] == (resets if folder.name == "project" else {})
    assert (outcome["sites"], outcome["reported"]) == ({}, [])


@pytest.mark.parametrize("folder", ["installed"], indirect=True)
def test_a_listed_place_is_seen_but_neither_sent_nor_reported(folder):
    outcome = outcome_of(folder, "tempfile.tempdir = '/nowhere'\ntempfile.template = 'mine'")
    assert "tempfile" in outcome["seen"]
    assert outcome["sent"] == {"tempfile.template": ["slot", "('mine',)"]}
    assert outcome["reported"] == []


def test_what_cannot_be_sent_is_reported_and_holds_back_the_rest_of_its_statement(folder):
    outcome = outcome_of(folder, "shop.OPTIONS['mode'] = 'fast'", "shop.start_server()")
    if sys.version_info < (3, 12) and folder.name == "site-packages":
        # No dict reports its changes there, so the two statements cannot be told apart.
        assert outcome["sent"] == {} and "In[2] or earlier" in outcome["reported"][0]
        return
    assert outcome["sent"] == {"shop.OPTIONS['mode']": ["items", "(0, 'mode', 'fast')"]}
    assert outcome["reported"] == [
        "cell In[2], line 1 (`shop.start_server()`) made a change with a threading.Thread, which "
        "stays behind in this process. Workers have `shop` without what that code changed in it. "
        "Make that call in a function that you mark with @xspawn.initializer."
    ]


def test_an_imports_effect_on_another_module_is_repeated_and_not_sent(folder):
    (folder / "plugin.py").write_text("import shop\nshop.level = 7")
    outcome = outcome_of(folder, "import plugin")
    assert outcome["imports"]["plugin"] == ["shop"]
    assert (outcome["sent"], outcome["reported"]) == ({}, [])


@pytest.mark.parametrize("folder", ["installed"], indirect=True)
def test_a_change_is_found_at_any_depth_of_a_very_large_package(folder):
    (folder / "shop.py").write_text(
        "TABLE = dict.fromkeys(range(30_000))\n"
        "WIDE = [[] for _ in range(2000)]\n"
        "DEEP = [[[[[[[[[{}]]]]]]]]]"
    )
    outcome = outcome_of(folder, f"shop.WIDE[1500].append(1)\nshop.DEEP{'[0]' * 9}['key'] = 2")
    assert sorted(outcome["sent"]) == [f"shop.DEEP{'[0]' * 9}['key']", "shop.WIDE[1500]"]


@pytest.mark.parametrize("folder", ["local"], indirect=True)
def test_what_an_import_adds_to_a_list_of_a_module_that_it_brings_in_is_its_effect(folder):
    (folder / "hooks.py").write_text("ALL = []")
    (folder / "plugin.py").write_text("import hooks\nhooks.ALL.append('plugin')")
    outcome = outcome_of(folder, "import plugin")
    assert (outcome["sent"], outcome["imports"]["plugin"]) == ({}, ["hooks"])
