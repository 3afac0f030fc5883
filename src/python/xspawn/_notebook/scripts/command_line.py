"""A script's main function, which makes the parameters of the exported one into options."""

import ast
import contextlib
import inspect
import pathlib
import types
import typing
from typing import Any

from xspawn._notebook.scripts import values
from xspawn._notebook.scripts.header import Header
from xspawn._notebook.scripts.log import Log
from xspawn._transfer.state.statements import chain_of

_FROM_LAUNCHER = {"rank": "RANK", "local_rank": "LOCAL_RANK", "world_size": "WORLD_SIZE"}
_ONE_RANK = """\
    if "RANK" not in {os}.environ:  # Without torchrun, this is the only rank.
        {os}.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        {os}.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
"""
_LITERAL = '''\
def {name}(text):
    """A number, list or other literal of Python's, or else the text itself."""
    try:
        return {ast}.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


'''


def _arguments_in(call: ast.Call, name: str) -> tuple[list[Any], dict[Any, Any]] | None:
    keywords: dict[Any, Any] = {each.arg: each.value for each in call.keywords}
    if getattr(call.func, "id", "") == name:
        return call.args, keywords
    first = call.args[0] if call.args else keywords.get("target")
    callee = chain_of(call.func).name
    if getattr(first, "id", "") != name or callee not in (
        "launch",
        "notebook_launcher",
        "spawn",
        "Process",
    ):
        return None
    given = getattr(call.args[1] if len(call.args) > 1 else keywords.get("args"), "elts", [])
    named = keywords.get("kwargs")
    pairs = zip(named.keys, named.values, strict=True) if type(named) is ast.Dict else ()
    return [None] * (callee == "spawn") + given, {getattr(k, "value", None): v for k, v in pairs}


def last_arguments(log: Log, name: str, function: Any) -> dict[str, ast.expr]:
    """What the latest call gave to the parameters that have no default: a constant, or a global."""
    nodes = (
        node
        for ran in reversed(log.entries)
        for each in ran.nodes
        if not isinstance(each, ast.FunctionDef | ast.ClassDef)
        for node in ast.walk(each)
    )
    calls = (_arguments_in(node, name) for node in nodes if type(node) is ast.Call)
    signature = inspect.signature(function)
    with contextlib.suppress(StopIteration, TypeError):
        args, kwargs = next(filter(None, calls))
        return {
            parameter: node
            for parameter, node in signature.bind_partial(*args, **kwargs).arguments.items()
            if signature.parameters[parameter].default is inspect.Parameter.empty
            and parameter not in _FROM_LAUNCHER
            and type(node) in (ast.Name, ast.Constant)
        }
    return {}


def _type_of(hint: Any, default: Any) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        given = [each for each in typing.get_args(hint) if each is not type(None)]
        hint = given[0] if len(given) == 1 else object
    if hint is not None:
        return hint
    if type(default) is list and len(sorts := {*map(type, default)}) == 1:
        return types.GenericAlias(list, sorts.pop())
    return None if default is None or default is inspect.Parameter.empty else type(default)


def _call(callee: str, words: list[str]) -> str:
    """As a formatter would write it in the body of a function."""
    if len(callee) + len(line := ", ".join(words)) <= 82:
        return f"{callee}({line})"
    inside = line if len(line) <= 80 else ",\n        ".join(words) + ","
    return f"{callee}(\n        {inside}\n    )"


class Main:
    def __init__(self, name: str, function: Any, header: Header) -> None:
        self._name, self._function, self._header = name, function, header
        self._literal = ""

    def _any_literal(self) -> str:
        self._literal = self._literal or self._header.unused("literal")
        return self._literal

    def _conversion(self, sort: Any) -> tuple[str, str] | None:
        """The arguments of add_argument, and the help. None if no text could give such a value."""
        origin, inner = typing.get_origin(sort), typing.get_args(sort)
        if sort is bool:
            return f"action={self._header.name_of('argparse')}.BooleanOptionalAction", "on or off"
        if sort in (int, float, str, complex):
            return f"type={sort.__name__}", sort.__name__
        if isinstance(sort, type) and issubclass(sort, pathlib.PurePath):
            return f"type={self._header.name_of('pathlib', 'Path')}", "path"
        if origin is list and inner[0] in (int, float, str):
            return f'type={inner[0].__name__}, nargs="*"', f"any number of {inner[0].__name__}"
        if (
            origin is typing.Literal
            and len(sorts := {*map(type, inner)}) == 1
            and sorts <= {int, str}
        ):
            choices = ", ".join(values.quoted(c) if type(c) is str else str(c) for c in inner)
            return f"type={sorts.pop().__name__}, choices=[{choices}]", "one of these"
        if sort in (None, object, Any) or (origin or sort) in (tuple, list, dict, set):
            return f"type={self._any_literal()}", "a Python literal"
        return None

    def text(self, last: dict[str, ast.expr], scope: dict[str, Any], needs_ranks: bool) -> str:
        header, hints = self._header, {}
        with contextlib.suppress(Exception):
            hints = typing.get_type_hints(self._function)
        parser, options, known = (
            header.unused(each) for each in ("parser", "options", "parameters")
        )
        lines, given = [], []
        for key, each in inspect.signature(self._function).parameters.items():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            sample, default = each.default, f"default={known}[{values.quoted(key)}].default"
            if key in last:
                node = last[key]
                sample = scope[node.id] if type(node) is ast.Name else ast.literal_eval(node)
                is_text = type(node) is ast.Constant and type(sample) is str
                default = f"default={values.quoted(sample) if is_text else ast.unparse(node)}"
            elif sample is each.empty and key in _FROM_LAUNCHER:
                sample, needs_ranks = 0, True
                default = f'default={header.name_of("os")}.environ["{_FROM_LAUNCHER[key]}"]'
            elif sample is each.empty:
                default = "required=True"
            conversion = self._conversion(_type_of(hints.get(key), sample))
            value = f"{options}.{key}"
            if conversion or default == "required=True":
                how, meaning = conversion or (f"type={self._any_literal()}", "a Python literal")
                flags = dict.fromkeys(f'"--{each}"' for each in (key.replace("_", "-"), key))
                words = [*flags, how, default, f'help="{meaning}"']
                lines.append(_call(f"{parser}.add_argument", words))
            elif key in last or each.kind is each.POSITIONAL_ONLY:
                value = default.removeprefix("default=")
            else:
                continue
            given.append(value if each.kind is each.POSITIONAL_ONLY else f"{key}={value}")
        return self._compose(lines, given, (parser, options, known), needs_ranks)

    def _compose(
        self, lines: list[str], given: list[str], names: tuple[str, ...], needs_ranks: bool
    ) -> str:
        header, name, (parser, options, known) = self._header, self._name, names
        argparse, result = header.name_of("argparse"), header.unused("result")
        main = header.unused("command_line" if "main" in header.taken else "main")
        settings = [
            f"description={name}.__doc__",
            f"formatter_class={argparse}.ArgumentDefaultsHelpFormatter",
            *['conflict_handler="resolve"'] * any('"--help"' in line for line in lines),
        ]
        call = _call(f"{result} = {name}", given)
        if inspect.iscoroutinefunction(self._function):
            call = _call(f"{result} = {header.name_of('asyncio')}.run({name}", given) + ")"
        body = [
            _call(f"{parser} = {argparse}.ArgumentParser", settings),
            *lines,
            f"{options} = " * bool(lines) + f"{parser}.parse_args()",
            call,
            f"if {result} is not None:\n        print({result})",
        ]
        if f"{known}[" in "".join(body):
            body.insert(0, f"{known} = {header.name_of('inspect')}.signature({name}).parameters")
        start = (
            _LITERAL.format(name=self._literal, ast=header.name_of("ast")) if self._literal else ""
        )
        ranks = _ONE_RANK.format(os=header.name_of("os")) if needs_ranks else ""
        text = "".join(f"    {line}\n" for line in body)
        return f'{start}def {main}():\n{ranks}{text}\n\nif __name__ == "__main__":\n    {main}()\n'
