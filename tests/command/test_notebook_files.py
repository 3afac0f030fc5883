"""Notebook files, as people and their tools save them."""

import json
import re

import pytest

from xspawn._programs.read_notebook import read

SOURCE = "a = 'é'\nNaN"


def with_cell(fields):
    return '{"nbformat": 4, "cells": [{"cell_type": "code", ' + fields + "}]}"


PLAIN = with_cell(r""" "source": "a = 'é'\nNaN" """)
WAYS = [
    PLAIN.encode(),
    (PLAIN + "\r\n").encode("utf-8-sig"),
    *(
        (mark + PLAIN).encode(f"utf-16-{order}")
        for mark in ("\ufeff", "")
        for order in ("le", "be")
    ),
    with_cell(r""" "source": ["a = '\u00e9'\r\n", "NaN"] """).encode(),
    with_cell(
        r""" "source": "a = 'é'\rNaN", "outputs": [NaN, -Infinity, "\ud83d", "\\ud83d\ud83d\ude00", "]\"}"] """
    ).encode(),
    r"""{"nbformat": 3, "worksheets": [{"cells": [{"cell_type": "code", "input": ["a = 'é'\n", "NaN"]}]}]}""".encode(),
]


@pytest.fixture
def read_bytes(tmp_path):
    def through_a_file(data):
        (tmp_path / "a.ipynb").write_bytes(data)
        return read(tmp_path / "a.ipynb")

    return through_a_file


@pytest.mark.parametrize("data", WAYS, ids=range(len(WAYS)))
def test_they_read_the_same_however_they_were_saved(read_bytes, data):
    [cell] = read_bytes(data)["cells"]
    assert (cell["source"], cell["outputs"]) == (SOURCE, [])


def test_the_second_format_has_lines_without_ends_and_headings(read_bytes):
    cells = [
        {"cell_type": "code", "input": ["a", "b"]},
        {"cell_type": "heading", "level": 2, "source": "Title"},
    ]
    found = read_bytes(json.dumps({"nbformat": 2, "worksheets": [{"cells": cells}]}).encode())
    assert [cell["source"] for cell in found["cells"]] == ["a\nb", "## Title"]


def test_only_outputs_and_widget_state_are_dropped(read_bytes):
    metadata = {"outputs": ["kept"], "widgets": {"kept": 1}}
    cell = {"cell_type": "code", "metadata": metadata, "source": '"outputs": [', "outputs": [{}]}
    found = read_bytes(json.dumps({"cells": [cell], "metadata": metadata}).encode())
    assert (found["cells"][0]["metadata"], found["cells"][0]["source"]) == (
        metadata,
        cell["source"],
    )
    assert found["metadata"] == {"outputs": ["kept"]}


BROKEN = {
    "is empty": " \n",
    "cut off: it ends at line 2": '{\n"cells": [',
    "cut off: it ends at line 3": with_cell('"outputs": [\n1,\n"a')[:-3],
    "merge conflict at line 2": "{\n<<<<<<< HEAD\n",
    "merge conflict at line 3": with_cell(
        '"source": "", "outputs": [\n\n<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> b\n]'
    ),
    "web page": "<!DOCTYPE html>",
    "Git LFS": "version https://git-lfs",
    "not a notebook": "print(1)",
    "not valid JSON at line": '{"cells": [],\n}',
    "not valid JSON at line 2": '{"cells": []\n"a": 1}',
    "not UTF-8": '{"a": "\xe9 "}',
    "no list of cells": "{}",
    "format 5": '{"cells": [], "nbformat": 5}',
    "no cell_type in cell 1": '{"cells": [1]}',
    "unknown cell_type 'Code'": '{"cells": [{"cell_type": "Code"}]}',
    "source of cell 1": with_cell('"source": [1]'),
    "written in R": '{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}',
    "nested": "[" * 100_000,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_one_names_the_cause(read_bytes, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read_bytes(BROKEN[cause].encode("latin-1"))


def test_outputs_take_no_memory(xspawn):
    points = '{"x":1},' * (90_000_000 // 8)
    output = '{"output_type": "display_data", "data": {"application/json": [' + points + "0]}}"
    xspawn.write("a.ipynb", with_cell(f'"source": "print(6 * 7)", "outputs": [{output}]'))
    assert xspawn("run", "a.ipynb", prefix=["prlimit", "--data=600000000"]).stdout == "42\n"
