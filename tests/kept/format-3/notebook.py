"""The cell that the package beside this file was extracted from."""

import collections
import mimetypes
import os
from email.utils import specialsre
from html.entities import name2codepoint

import xspawn

mimetypes.add_type("text/x-ours", ".ours")
name2codepoint["ours"] = 33


class Tally(collections.Counter):
    pass


tally = Tally("aab")
tally.unit = "kg"
search = specialsre.search


@xspawn.initializer
def set_up():
    os.umask(0o027)


set_up()


def summary():
    import html.entities

    return [
        mimetypes.guess_type("a.ours")[0],
        name2codepoint is html.entities.name2codepoint,
        name2codepoint["ours"],
        tally["a"],
        tally.unit,
        search("a@b").start(),
        os.umask(0),
    ]
