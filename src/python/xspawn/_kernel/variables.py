"""The debugger's "render variable", for kernel/debugger.cpp."""

import ast

from IPython import get_ipython

from xspawn._base.json_text import as_json


def render(value: object) -> str:
    data, metadata = get_ipython().display_formatter.format(value)
    return as_json({"data": data, "metadata": metadata})


def render_global(name: str) -> str:
    namespace = get_ipython().user_ns
    return render(namespace[name]) if name in namespace else as_json({"data": {}, "metadata": {}})


def expression_for(name: str) -> str:
    """What renders a variable in a stopped frame; nothing, if this is no variable's name."""
    return f"__import__('sys').modules[{__name__!r}].render({name})" if name.isidentifier() else ""


def unquote(result: str) -> str:
    return str(ast.literal_eval(result))
