"""Workers have a module as the notebook has it, after a reload that raises or is unusual."""

import pytest

pytestmark = pytest.mark.slow

TOOLS = """
import functools, importlib, itertools, pathlib
times = itertools.count(time.time() + 10, 10)
def save(scale, ending=""):
    pathlib.Path("tools.py").write_text(f'''
from dataclasses import dataclass
SCALE, NAMES = {scale}, []
def scaled(x): return x * SCALE + {scale}
def fetch(): return {scale}
@dataclass
class Config:
    rate: int = {scale}
    def doubled(self): return 2 * self.rate
{ending}
LAST = {scale}
''')
    os.utime("tools.py", (now := next(times), now))
    importlib.invalidate_caches()
save(1)
import tools
look = lambda: (tools.scaled(10), tools.Config().doubled(), repr(tools.Config()), tools.NAMES, tools.LAST)
pool = mp.Pool(1)
pool.apply(look)
tools.NAMES.append("mine")
"""


def assert_everywhere(kernel, expected):
    out = kernel.run("found = look(), pool.apply(look), in_worker(look)")
    assert (kernel.value("found"), out.without_hints) == ((expected,) * 3, "")


def test_a_reload_that_raises_leaves_what_it_has_bound_by_then(kernel_without_method):
    kernel = kernel_without_method
    kernel.run(TOOLS)
    assert kernel.attempt("save(2, 'np.zeros(3)')\nimportlib.reload(tools)").error == "NameError"
    assert_everywhere(kernel, (22, 4, "Config(rate=2)", [], 1))
    kernel.run("save(3)\nimportlib.reload(tools)")
    assert_everywhere(kernel, (33, 6, "Config(rate=3)", [], 3))


def test_autoreload_keeps_the_old_module_until_its_source_is_mended(kernel_without_method):
    kernel = kernel_without_method
    kernel.run("%load_ext autoreload\n%autoreload 2" + TOOLS)
    kernel.run("save(2, 'np.zeros(3)')")
    assert "autoreload of tools failed" in kernel.run("pass").text
    assert_everywhere(kernel, (11, 2, "Config(rate=1)", ["mine"], 1))
    kernel.run("save(3, 'import math')")
    assert_everywhere(kernel, (33, 6, "Config(rate=3)", [], 3))


def test_what_autoreload_has_updated_before_it_fails_follows(kernel_without_method):
    kernel = kernel_without_method
    kernel.run("%load_ext autoreload\n%autoreload 2" + TOOLS)
    kernel.run("""
        from tools import scaled
        def timed(function): return functools.wraps(function)(lambda: function())
        tools.fetch, look = timed(tools.fetch), lambda: scaled(10)
        pool.apply(look)
        save(2, "import math")
    """)
    assert "free vars" in kernel.run("pass").text
    assert_everywhere(kernel, 22)


def test_a_package_that_is_deleted_and_imported_anew_reaches_a_live_pool(kernel_without_method):
    kernel = kernel_without_method
    kernel.run("""
        import pathlib
        os.mkdir("pkg"), pathlib.Path("pkg/__init__.py").write_text("from .inner import version")
        pool, look = mp.Pool(1), lambda: pkg.version()
    """)
    for version in (1, 22, 333):
        kernel.run(f"""
            pathlib.Path("pkg/inner.py").write_text("def version(): return {version}")
            sys.modules.pop("pkg", None), sys.modules.pop("pkg.inner", None)
            import pkg
        """)
        assert_everywhere(kernel, version)


def test_a_module_keeps_another_that_has_been_deleted_and_imported_anew(kernel_without_method):
    kernel = kernel_without_method
    kernel.run(TOOLS)
    kernel.run("""
        pathlib.Path("user.py").write_text("import tools\\ndef look(): return tools.scaled(10)")
        import user
        look = lambda: (user.look(), tools.scaled(10), user.tools is tools)
        pool.apply(look)
    """)
    kernel.run("save(2)\ndel sys.modules['tools']\nimport tools")
    assert_everywhere(kernel, (11, 22, False))
    kernel.run("user.tools.SCALE = 5")
    assert_everywhere(kernel, (51, 22, False))
    kernel.run("importlib.reload(user)")
    assert_everywhere(kernel, (22, 22, True))


def test_a_live_workers_import_sees_a_variable_that_was_set_for_it(kernel_without_method):
    kernel = kernel_without_method
    kernel.run("""
        import importlib
        with open("settings.py", "w") as file: file.write("import os\\nDATA = os.environ['DATA']")
        pool, look = mp.Pool(1), lambda: settings.DATA
        pool.apply(int)
    """)
    kernel.run("os.environ['DATA'] = 'first'\nimport settings")
    assert_everywhere(kernel, "first")
    kernel.run("os.environ['DATA'] = 'second'\nimportlib.reload(settings)")
    assert_everywhere(kernel, "second")
