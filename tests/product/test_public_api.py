"""The public names: each is documented, each example runs, and editors see every option."""

import ast
import inspect
import itertools
import re
import subprocess
import sys
import textwrap
import typing
from pathlib import Path

import pytest

import xspawn
from harness import Kernel
from xspawn import _core
from xspawn._handles import Jobs, Ranks
from xspawn._notebook.export import ExtractedModule

CLASSES = (xspawn.Job, Jobs, Ranks, ExtractedModule)


def public_objects():
    """Return the public functions, classes, methods and properties by name."""
    found = {name: getattr(xspawn, name) for name in (*xspawn.__all__, "map") if name != "ranks"}
    for cls in CLASSES:
        found[cls.__name__] = cls
        for name, member in vars(cls).items():
            if not name.startswith("_"):
                found[f"{cls.__name__}.{name}"] = member
    return found


def docstrings_of_variables():
    """Return the strings that follow the package's assignments. Only the source has them."""
    found = {}
    for pair in itertools.pairwise(ast.parse(Path(xspawn.__file__).read_text()).body):
        match pair:
            case (
                ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)),
                ast.Expr(ast.Constant(str(text))),
            ):
                found[name] = inspect.cleandoc(text)
    return found


OBJECTS = public_objects()
DOCSTRINGS = {
    **{name: inspect.cleandoc(each.__doc__ or "") for name, each in OBJECTS.items()},
    **{name: docstrings_of_variables().get(name, "") for name in ("ranks", "__version__")},
}


def section(name, title):
    """Return the text under a heading such as "Args:", or "" if the docstring lacks it."""
    found = re.search(rf"(?m)^{title}:\n((?:    .*\n|\n)+)", DOCSTRINGS[name] + "\n")
    return textwrap.dedent(found[1]).strip() if found else ""


def entries(name, title):
    return re.findall(r"(?m)^\**(\w+):", section(name, title))


def parameters_of(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.fixture(scope="module")
def examples_kernel(tmp_path_factory):
    """A kernel for this file alone, since the examples leave jobs and an initializer behind."""
    state = {"XSPAWN_STATE_DIR": str(tmp_path_factory.mktemp("state"))}
    with Kernel(tmp_path_factory.mktemp("examples"), env=state) as kernel:
        yield kernel


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_the_example_runs_in_an_empty_notebook(examples_kernel, tmp_path, name):
    example = section(name, "Example")
    assert example, f"{name} has no example"
    examples_kernel.run(f"%reset -f\n%cd -q {tmp_path}\nimport xspawn")
    # An example that catches an error is there to show it, so it must not get past without one.
    if re.search(r"(?m)^except ", example):
        example += "\nelse:\n    raise AssertionError('nothing was raised')"
    out = examples_kernel.attempt(example)
    assert out.error is None, out.text


def test_every_parameter_and_result_is_documented():
    functions = {name: each for name, each in OBJECTS.items() if inspect.isfunction(each)}
    for name, function in {**functions, "Job": xspawn.Job.__init__}.items():
        assert entries(name, "Args") == parameters_of(function), name
        has_result = inspect.signature(function).return_annotation is not None
        assert bool(section(name, "Returns")) == has_result, name


def test_every_attribute_is_documented(examples_kernel):
    examples_kernel.run("import xspawn; xspawn.map(abs, [1], workers=1)")
    attributes = examples_kernel.value("[name for name in vars(xspawn.last()) if name[0] != '_']")
    assert entries("Job", "Attributes") == attributes
    assert entries("ExtractedModule", "Attributes") == parameters_of(ExtractedModule)


@pytest.mark.parametrize("function", [xspawn.launch, xspawn.map])
def test_each_overload_has_every_option(function):
    overloads = typing.get_overloads(function)
    assert overloads
    for overload in overloads:
        assert parameters_of(overload) == parameters_of(function)


def test_the_version_is_read_without_loading_the_core_at_import():
    code = "import sys, xspawn; print('xspawn._core' in sys.modules, xspawn.__version__)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["False", _core.VERSION]
    assert not hasattr(xspawn, "version")
