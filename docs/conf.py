"""Sphinx's configuration for the manual, which `./dev docs` builds.

The source folder is the repository's root, so that links mean the same as on GitHub. The README
is the site's first page. The docstrings are read from the source, so xspawn need not be built.
"""

import ast
import inspect
import itertools
import re
import textwrap
import tomllib
from pathlib import Path

from sphinx.ext.napoleon import GoogleDocstring

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/python/xspawn"
# These public names give objects whose classes have no public name.
UNEXPORTED_CLASSES = {"extract": "ExtractedModule", "jobs": "Jobs", "ranks": "Ranks"}

project = "xspawn"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "examples/README.md", "tests/product/answers/README.md"]
exclude_patterns = [".*", "build", "dist", "output"]
myst_heading_anchors = 4
default_role = "code"
# Pygments cannot read the magics in a cell.
suppress_warnings = ["misc.highlighting_failure"]

maximum_signature_line_length = 90
toc_object_entries = False

html_theme = "furo"
html_title = f"xspawn {release}"
html_show_copyright = False
html_copy_source = False


def navigation(readme):
    """Return a hidden table of contents for each of the README's tables of pages."""
    text = ""
    for caption, table in re.findall(r"(?m)^### (.*)\n\n((?:\|.*\n)+)", readme):
        entries = [
            f"{title} <{page}>\n" for title, page in re.findall(r"\[(.*?)\]\((.*?)\.md\)", table)
        ]
        text += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{''.join(entries)}```\n"
    return text


def documented(statements):
    """Return the node and docstring of each name that these statements define.

    A function's last definition wins, which is the one after its overloads.
    """
    found = {}
    for node, following in itertools.zip_longest(statements, statements[1:]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            match following:
                case ast.Expr(ast.Constant(str(docstring))):
                    found[ast.unparse(target)] = node, inspect.cleandoc(docstring)
                case _:
                    found[ast.unparse(target)] = node, ""
    return found


def as_rst(docstring):
    """Convert a Google-style docstring. Its example comes last, and is code without prompts."""
    prose, _, example = docstring.partition("\nExample:\n")
    prose = re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", prose)
    text = str(GoogleDocstring(prose))
    if example:
        text += f"\n\n.. rubric:: Example\n\n.. code-block:: python\n\n{example}"
    return text


def parameters(function):
    return re.sub(r"^self(, )?", "", ast.unparse(function.args))


def entry(name, node, docstring):
    """Return the directive that describes a function, a property, a class or a variable."""
    body = as_rst(docstring)
    if isinstance(node, ast.ClassDef):
        members = documented(node.body)
        heading = f"class:: {name}"
        if "__init__" in members:
            heading += f"({parameters(members['__init__'][0])})"
        for member, (member_node, text) in members.items():
            if text and not member.startswith("_"):
                body += "\n\n" + entry(member, member_node, text)
    elif not isinstance(node, ast.FunctionDef):
        heading = f"data:: {name}"
    elif "property" in map(ast.unparse, node.decorator_list):
        heading = f"property:: {name}"
    else:
        heading = f"function:: {name}({parameters(node)})"
    return f".. py:{heading}\n\n{textwrap.indent(body, '   ')}\n"


def docstrings(api_page):
    """Return a section with the docstring of each name in the API page's table."""
    names = {}
    for file in "_errors.py", "_job.py", "_handles.py", "_notebook/export.py", "__init__.py":
        names |= documented(ast.parse((PACKAGE / file).read_text()).body)
    text = ""
    for name in re.findall(r"(?m)^\| `xspawn\.(\w+)` ", api_page):
        rst = entry(f"xspawn.{name}", *names[name])
        if cls := UNEXPORTED_CLASSES.get(name):
            rst += "\n" + entry(cls, *names[cls])
        text += f"\n## `{name}`\n\n```{{eval-rst}}\n{rst}```\n"
    return text


def extend_page(app, name, source):
    if name == root_doc:
        source[0] += navigation(source[0])
    elif name == "docs/api":
        source[0] += docstrings(source[0])
    elif name.endswith("/README"):  # Pages link to these, and the navigation does not.
        source[0] = "---\norphan: true\n---\n" + source[0]


def setup(app):
    app.connect("source-read", extend_page)
