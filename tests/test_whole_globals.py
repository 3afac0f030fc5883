"""A clean worker gets the attributes that a class's own pickling leaves out, as a fork has them."""

import pytest

from conftest import with_clean_workers

pytestmark = with_clean_workers

# By name: what makes `value`, and an expression that a worker must agree on.
VALUES = {
    "a Counter's subclass": (
        """
        import collections
        class Tally(collections.Counter):
            def __init__(self, *counts): super().__init__(*counts); self.unit, self.log = "?", []
        value = Tally("aab"); value.unit = "kg"; value.log.append(value)
        """,
        "value['a'], value.unit, value.log[0] is value",
    ),
    "a defaultdict's subclass with slots": (
        """
        import collections
        class Index(collections.defaultdict): __slots__ = ("source",)
        value = Index(list); value.source = ["a.txt"]
        """,
        "value.source, value['new']",
    ),
    "a frame with a name": (
        """
        import numpy as np, pandas as pd
        value = [pd.DataFrame({"a": [1, 2]})]
        value[0].name = "prices"; value[0]["a"]; vars(value[0])["offsets"] = np.arange(2)
        """,
        "value[0].name, value[0].offsets.tolist(), value[0].a.tolist()",
    ),
    "a Session's subclass": (
        """
        import requests
        class Client(requests.Session):
            def __init__(self, base): super().__init__(); self.base = base
        value = Client("http://127.0.0.1"); value.headers["X"] = "y"
        """,
        "value.base, value.headers['X']",
    ),
    "a hook that drops a cache": (
        """
        class Model:
            def __init__(self, size): self.size, self.seen, self.calls = size, {}, 0
            def __reduce__(self): return Model, (self.size,)
        value = Model(3); value.seen["a"] = 1; value.calls = 5
        """,
        "value.size, value.seen, value.calls",
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_every_attribute_arrives(notebook, name):
    make, expression = VALUES[name]
    notebook.run(make)
    out = notebook.run(f"look = lambda: ({expression})\nassert in_worker(look) == look()")
    assert out.text == ""


def test_a_hook_that_drops_what_cannot_be_sent_is_obeyed(notebook):
    out = notebook.run("""
        class Reader:
            def __init__(self): self.rows, self.is_open = None, False
            def __getstate__(self): return {"rows": None, "is_open": False}
            def read(self):
                if not self.is_open:
                    self.rows, self.is_open = (n for n in range(9)), True
                return next(self.rows)
        class Own:
            def __init__(self): self.pid = os.getpid()
            def __getstate__(self): return {"version": 1}
            def __setstate__(self, state): self.pid = os.getpid()
        reader, own = Reader(), Own()
        reader.read()
        assert run_process(lambda: sys.exit(reader.read() + (own.pid != os.getpid()))) == 0
    """)
    assert out.text == ""


def test_an_argument_keeps_the_meaning_of_the_users_hook(notebook):
    notebook.run("""
        class Loader:
            def __getstate__(self): return {"cache": None}
        loader = Loader(); loader.cache = [1]
        assert run_process(lambda given: sys.exit(given.cache is not None), loader) == 0
    """)


def test_a_subclasss_attribute_that_cannot_go_is_a_stand_in(notebook):
    notebook.run("""
        import collections
        class Tally(collections.Counter): pass
        tally = Tally("a"); tally.unit, tally.rows = "kg", (n for n in [1])
        assert in_worker(lambda: tally.unit) == "kg"
    """)
    assert "`tally`" in notebook.attempt("in_worker(lambda: next(tally.rows))").text
