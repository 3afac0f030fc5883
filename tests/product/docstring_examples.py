"""Code that we did not write: the examples in installed libraries' docstrings, as cells.

They are read from the packages' source files, which are not imported for that.
"""

import ast
import doctest
import hashlib
import importlib.util
import re
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

SEED = "1"

# Each library's documentation takes these names for granted.
LIBRARIES = {
    "standard": "",
    "numpy": "import numpy, numpy as np",
    "scipy": "import numpy as np, scipy",
    "pandas": "import numpy as np, pandas as pd",
    "sklearn": "import numpy as np",
    "torch": "import numpy as np, torch, torch.nn.functional as F; from torch import Tensor, nn",
    "sympy": "",
    "networkx": "import networkx as nx",
}
STANDARD_MODULES = """
    _pydecimal _threading_local ast collections difflib enum fractions heapq inspect ipaddress json
    pickletools statistics textwrap typing unittest.mock
""".split()
# Tests, build tools, and code that opens connections without Python's socket module.
LEFT_OUT_FOLDERS = {"tests", "testing", "distutils", "f2py", "distributed", "benchmarks"}
LEFT_OUT = re.compile(
    r"""(?x)
    \+SKIP | \+REQUIRES                                         # Its authors do not run it either.
    | ://  | (?i:url|download|socket) | fetch_ | \bhub\b        # It would reach the network,
    | scipy\.datasets | import\ .*\bdatasets\b(?s:.*)\b(ascent|face|electrocardiogram)\(
    | process_group | DataSource
    | ['"](/|~|\.\./)\w | subprocess | os\.system | clipboard   # or leave its folder,
    | \b(input|breakpoint|exit|help|test|preview)\(             # or wait for a person,
    | torch\.compile | cpp_extension | autowrap | ufuncify      # or run a compiler.
    | empty(_like|_strided|_permuted)?\( | ndarray\( | Tensor\(\d # It shows uninitialised memory,
    | \bid\( | getpid | timeit | (?m:>>>\ input$)               # or what differs by process.
    """
)
TRIPLE_QUOTED = re.compile(r'''(?s)[rR]?(?:""".*?"""|\'\'\'.*?\'\'\')''')

# A kernel runs this once. LEFT_OUT is a guess, and the audit hook makes sure.
FIRST_CELL = """
def _prepare_for_examples():
    import random, sys
    import numpy

    def refuse_network(event, arguments):
        if event in ("socket.getaddrinfo", "socket.gethostbyname") or (
            event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
        ):
            raise PermissionError("an example may not use the network")

    def guard_network():
        sys.addaudithook(refuse_network)

    guard_network()
    unseeded = numpy.random.default_rng
    numpy.random.default_rng = lambda seed=None: unseeded(0 if seed is None else seed)
    kept = set(globals())

    def forget_names():
        for name in [name for name in globals() if name not in kept and name[0] != "_"]:
            del globals()[name]

    def seed_generators():
        random.seed(0)
        numpy.random.seed(0)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(0)

    return forget_names, seed_generators, guard_network

_forget_names, _seed_generators, _guard_network = _prepare_for_examples()
"""


@dataclass(frozen=True)
class Example:
    """All the statements of one docstring."""

    place: str  # The file, from the folder of packages on, and the line.
    set_up: str  # A cell that clears the last example's names, imports, and seeds the generators.
    cells: tuple[str, ...]


def source_files(library):
    """Yield each file, the folder that it is imported from, and the imports that it assumes."""
    if library == "standard":
        for module in STANDARD_MODULES:
            path = Path(importlib.util.find_spec(module).origin)
            depth = module.count(".") + (path.stem == "__init__")
            yield path, path.parents[depth], f"import {module}; from {module} import *"
        return
    folder = Path(importlib.util.find_spec(library).origin).parent
    for path in sorted(folder.rglob("*.py")):
        if LEFT_OUT_FOLDERS.isdisjoint(path.relative_to(folder).parts):
            yield path, folder.parent, LIBRARIES[library]


def statements_in(literal):
    """Return the statements after the prompts in a string literal, or none if it is malformed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            text = ast.literal_eval(literal)
        parts = doctest.DocTestParser().get_examples(text)
    except (SyntaxError, ValueError):
        return ()
    statements = []
    for part in parts:
        # torch continues a block with further prompts, where the others write dots.
        if statements and re.match(r"\s|[)\]}]|(else|elif|except|finally)\b", part.source):
            statements[-1] += part.source
        else:
            statements.append(part.source)
    return tuple(textwrap.dedent(each) for each in statements)


def examples_of(library):
    """Return a library's examples in a seeded order, so that any slice is a sample.

    An example's place in that order depends only on its text, so an upgrade changes few samples.
    """
    found = {}
    for path, root, imports in source_files(library):
        source = path.read_text(encoding="utf-8", errors="replace")
        for match in TRIPLE_QUOTED.finditer(source) if ">>> " in source else ():
            literal = match[0]
            prompts = "\n".join(re.findall(r"(?m)^\s*(?:>>>|\.\.\.) .*", literal))
            if prompts and not LEFT_OUT.search(prompts) and (cells := statements_in(literal)):
                line = source.count("\n", 0, match.start()) + 1
                set_up = f"_forget_names()\n{imports}\n_seed_generators()"
                order = hashlib.sha256(f"{SEED}{cells}".encode(errors="replace")).digest()
                found[order] = Example(f"{path.relative_to(root)}:{line}", set_up, cells)
    return [found[order] for order in sorted(found)]
