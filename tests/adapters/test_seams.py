"""An adapter applies whole, or steps aside and says so. Run as a program, this tries each."""

import contextlib
import importlib
import importlib.util
import os
import subprocess
import sys
import warnings

from xspawn import _adapters
from xspawn._adapters import seams
from xspawn._base import patching

TABLES = (
    _adapters.EVERYWHERE,
    _adapters.STARTING,
    _adapters.IN_NOTEBOOKS,
    _adapters.IN_WORKERS,
    _adapters.IN_RANKS,
)
# Replaced in the versions that have it.
OPTIONAL = {"futures.adapt": "_spawn_worker", "multiprocessing.adapt_tracker": "__del__"}


@contextlib.contextmanager
def without(library, seam):
    holder, name = seams.locate(library, seam)
    start = len(patching.patches)
    if "()" in seam:  # As if the library had renamed it.
        codes = {method: method.__code__ for method in seams.methods_of(holder)}
        for method, code in codes.items():
            names = tuple("renamed" if each == name else each for each in code.co_names)
            method.__code__ = code.replace(co_names=names)
        yield
        for method, code in codes.items():
            method.__code__ = code
        return
    holders = [each for each in getattr(holder, "__mro__", [holder]) if name in vars(each)]
    values = [vars(each)[name] for each in holders]
    for each in holders:
        delattr(each, name)
    yield
    assert len(patching.patches) == start
    for each, value in zip(holders, values, strict=True):
        setattr(each, name, value)


def said_when_applied(adapter, library):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _adapters.apply(adapter, library)
    return [str(each.message) for each in caught if "xspawn" in str(each.message)]


def try_adapter(adapter, library):
    declared = seams.declared[_adapters.find(adapter)]
    for seam in declared:
        with without(library, seam):
            [said] = said_when_applied(adapter, library)
            assert library.__name__ in said and seam in said, said
            assert patching.patches == [], seam
    assert said_when_applied(adapter, library) == []
    names = {seams.locate(library, seam)[1] for seam in declared} | {"__init__"}
    replaced = {c.name for c in patching.patches if callable(c.before)}
    undeclared = replaced - names - {OPTIONAL.get(adapter)}
    assert not undeclared, (adapter, undeclared)
    patching.undo()
    return len(declared)


def main():
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", WORLD_SIZE="1")
    pairs = dict.fromkeys(pair for table in TABLES for pair in table)
    print(
        sum(
            try_adapter(adapter, importlib.import_module(module))
            for module, adapter in pairs
            if importlib.util.find_spec(module.partition(".")[0])
        )
    )


def test_each_seam_removed_in_turn():
    assert int(subprocess.check_output([sys.executable, __file__])) > 100


def test_an_adapter_that_fails_halfway_leaves_nothing_and_says_so_once(start_kernel):
    kernel = start_kernel(prelude="import multiprocessing as mp", name="python3")
    out = kernel.run("""
        import multiprocessing.pool
        from xspawn._adapters import pool
        def fail(library): raise TypeError("halfway")
        pool._adapt_upkeep, before = fail, mp.pool.Pool.apply_async
        %load_ext xspawn
        %reload_ext xspawn
        assert mp.pool.Pool.apply_async is before
        with mp.Pool(1) as plain: print(plain.map(abs, [-2]))
    """)
    assert out.text.count("multiprocessing.pool is not supported") == 1
    assert "[2]" in out.text


if __name__ == "__main__":
    main()
