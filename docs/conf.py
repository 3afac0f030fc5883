"""Sphinx's configuration for the manual, which `./dev docs` builds.

The source folder is the repository's root, so that links mean the same as on GitHub. The README
is the site's first page. The docstrings are read from the source, so xspawn need not be built.
"""

import ast
import re
import textwrap
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/python/xspawn"

project = "xspawn"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "autoapi.extension"]
root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "examples/README.md", "tests/answers/README.md"]
exclude_patterns = [".*", "build", "dist", "output"]
myst_heading_anchors = 4
default_role = "code"
# Pygments cannot read the magics in a cell.
suppress_warnings = ["misc.highlighting_failure"]

autoapi_dirs = [str(PACKAGE)]
autoapi_ignore = [f"{folder}/*" for folder in PACKAGE.iterdir() if folder.is_dir()]
autoapi_generate_api_docs = False
autodoc_member_order = "bysource"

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


def docstrings(api_page):
    """Return a section with the docstring of each name in the API page's table."""
    tree = ast.parse((PACKAGE / "__init__.py").read_text())
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    text = ""
    for name in re.findall(r"(?m)^\| `xspawn\.([A-Za-z]\w*)` ", api_page):
        if name in functions:
            directive = f"autoapifunction:: xspawn.{name}"
        elif name == "ranks":
            directive = (
                "autoapiclass:: xspawn._handles.Ranks\n   :members: __getitem__, __setitem__"
            )
        elif name == "Job":
            directive = "autoapiclass:: xspawn._handles.Job\n   :members:"
        else:
            directive = f"autoapiexception:: xspawn._errors.{name}"
        if name == "jobs":
            directive += "\n\n.. autoapiclass:: xspawn._handles.Jobs\n   :members:"
        text += f"\n## {name}\n\n```{{eval-rst}}\n.. {directive}\n```\n"
    return text


def extend_page(app, name, source):
    if name == root_doc:
        source[0] += navigation(source[0])
    elif name == "docs/api":
        source[0] += docstrings(source[0])
    elif name.endswith("/README"):  # Pages link to these, and the navigation does not.
        source[0] = "---\norphan: true\n---\n" + source[0]


def show_examples_as_code(app, kind, name, obj, options, lines):
    """A docstring ends with its example, which is plain code without prompts."""
    if "Example:" in lines:
        start = lines.index("Example:") + 1
        code = textwrap.indent("\n".join(lines[start:]), "    ")
        lines[start:] = ["    .. code-block:: python", "", *code.splitlines(), ""]


def setup(app):
    app.connect("source-read", extend_page)
    app.connect("autodoc-process-docstring", show_examples_as_code, priority=400)
