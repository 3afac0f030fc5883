"""A script's main function, which turns the exported function's parameters into options."""

import contextlib
import inspect
import pathlib
import shlex
import types
import typing
from typing import Any, NamedTuple

from xspawn._base import secrets
from xspawn._notebook.scripts import values
from xspawn._notebook.scripts.arguments import Given, LatestCall
from xspawn._notebook.scripts.header import Header
from xspawn._notebook.scripts.plan import Notebook
from xspawn._notebook.scripts.reach import global_

_FROM_LAUNCHER = {"rank": "RANK", "local_rank": "LOCAL_RANK", "world_size": "WORLD_SIZE"}
_ONE_RANK = """\
    if "RANK" not in {os}.environ:  # Without torchrun, this is the only rank.
        {os}.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        {os}.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
"""
_OWN_STORE = """\
    # The code chooses its own port, where torchrun's store does not listen.
    {os}.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
"""
_NEEDS_VARIABLES = """\
for variable in {names}:
        if variable not in {os}.environ:
            {parser}.error(f"the environment variable {{variable}} is not set")"""
_INITIALIZERS = """\
# Each process runs these before its work: a new one as it imports this file, a fork as it begins.
for {each} in [{names}]:
    {each}()
    if hasattr({os}, "register_at_fork"):
        {os}.register_at_fork(after_in_child={each})

"""
_LITERAL = '''\
def {name}(text):
    """A number, list or other literal of Python's, or else the text itself."""
    try:
        return {ast}.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


'''


def _type_of(hint: object, default: object) -> object:
    """Return a parameter's type, from its annotation or else from a value. None means unknown."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        given = [each for each in typing.get_args(hint) if each is not type(None)]
        hint = given[0] if len(given) == 1 else object
    if hint is not None:
        return hint
    if type(default) is list and len(item_types := {*map(type, default)}) == 1:
        return types.GenericAlias(list, item_types.pop())
    if default is None or default is inspect.Parameter.empty:
        return None
    return type(default)


def _call(callee: str, words: list[str]) -> str:
    """Write a call as a formatter would in the body of a function."""
    if len(callee) + len(line := ", ".join(words)) <= 82:
        return f"{callee}({line})"
    inside = line if len(line) <= 80 else ",\n        ".join(words) + ","
    return f"{callee}(\n        {inside}\n    )"


class Needs(NamedTuple):
    """What the script's code needs of its environment."""

    ranks: bool  # This is true if the script reads torchrun's variables.
    own_store: bool  # This is true if the script chooses its own port for the rendezvous.
    variables: list[str]  # These variables hold secrets, so the script's user must set them.
    command_line: list[str] | None  # If the code reads `sys.argv`, it must find these words there.
    hash_seed: str  # This is the notebook's seed, if the code may depend on the order of a set.


class _Conversion(NamedTuple):
    """How argparse turns an option's text into a value."""

    arguments: str  # The text of the arguments for `add_argument`, such as "type=int".
    help: str


def _words_for(flag: str, value: object, how: str) -> list[str] | None:
    """Return the words that give an option this value, or None if none do.

    `how` is the `arguments` of the option's conversion.
    """
    if "BooleanOptionalAction" in how:
        return [flag if value else f"--no-{flag[2:]}"] if type(value) is bool else None
    if "nargs" in how:
        return [flag, *map(str, value)] if type(value) is list else None
    if how.startswith("type=literal"):
        text = repr(value)
        is_literal = values.is_plain(value) and not any(w in text for w in ("inf", "nan", "range("))
        if not is_literal:
            return None
        return [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    type_name = how.removeprefix("type=").partition(",")[0]
    is_path = isinstance(value, pathlib.PurePath) and type_name.startswith("Path")
    if not is_path and type(value).__name__ != type_name:
        return None
    return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


class Main:
    """The writer of a script's main function, and of the command that runs the script."""

    def __init__(self, name: str, notebook: Notebook, header: Header, call: LatestCall) -> None:
        self.notes: list[str] = []
        self.words: list[str] = []  # These options make the script repeat the latest call.
        self.is_exact = call.is_known  # This is true if `words` repeat the call exactly.
        self._name, self._notebook, self._header, self._call = name, notebook, header, call
        self._function = notebook.reach.scope[name]
        self._literal = ""
        self._parser, self._options = header.unused("parser"), header.unused("options")
        self._parameters = header.unused("parameters")
        self._lines: list[str] = []
        self._has_ranks = False

    def _literal_parser(self) -> str:
        """Return the name of the script's function that parses a literal, choosing it at first."""
        self._literal = self._literal or self._header.unused("literal")
        return self._literal

    def _conversion(self, value_type: object) -> _Conversion | None:
        """Return the conversion for a type, or None if no text can give such a value."""
        origin, inner = typing.get_origin(value_type), typing.get_args(value_type)
        if value_type is bool:
            argparse = self._header.name_of("argparse")
            return _Conversion(f"action={argparse}.BooleanOptionalAction", "on or off")
        if isinstance(value_type, type) and value_type in (int, float, str, complex):
            return _Conversion(f"type={value_type.__name__}", value_type.__name__)
        if isinstance(value_type, type) and issubclass(value_type, pathlib.PurePath):
            return _Conversion(f"type={self._header.name_of('pathlib', 'Path')}", "path")
        if origin is list and inner and inner[0] in (int, float, str):
            name = inner[0].__name__
            return _Conversion(f'type={name}, nargs="*"', f"any number of {name}")
        if origin is typing.Literal and {*map(type, inner)} in ({int}, {str}):
            choices = ", ".join(values.quoted(c) if type(c) is str else str(c) for c in inner)
            name = type(inner[0]).__name__
            return _Conversion(f"type={name}, choices=[{choices}]", "one of these")
        if value_type in (None, object, Any) or (origin or value_type) in (tuple, list, dict, set):
            return _Conversion(f"type={self._literal_parser()}", "a Python literal")
        return None

    def _add_option(self, key: str, conversion: _Conversion, default: str) -> str:
        """Add an option for a parameter, and return the expression for its parsed value."""
        flags = dict.fromkeys(f'"--{each}"' for each in (key.replace("_", "-"), key))
        words = [*flags, conversion.arguments, default, f'help="{conversion.help}"']
        self._lines.append(_call(f"{self._parser}.add_argument", words))
        return f"{self._options}.{key}"

    def _expression_for(self, given: Given) -> str:
        literal = None if given.name else values.literal(given.value, None)
        return literal.text.replace("\n", "\n    ") if literal else given.name

    def _note_given(self, key: str, given: Given, is_option: bool) -> None:
        """Add a note that tells the user which value a parameter gets."""
        if given.expression:
            what = f"is `{given.expression}`, as the latest call wrote it"
        elif given.name and given.is_copy:
            what = "is the value that the latest call had"
        elif given.name:
            what = f"is the notebook's `{given.name}` as it is now; the latest call had that object"
            self.is_exact &= not given.has_changed
        else:
            what = f"is `{self._expression_for(given):.60}`, as in the latest call"
        self.notes.append(f"`{key}` {what}{', unless you give it' if is_option else ''}.")

    def _from_latest_call(self, parameter: inspect.Parameter, hint: object, given: Given) -> str:
        """Return what to pass for a parameter whose argument in the latest call is known."""
        key, has_default = parameter.name, parameter.default is not parameter.empty
        expression = self._expression_for(given)
        sample = parameter.default if has_default else given.value
        conversion = self._conversion(_type_of(hint, sample))
        is_plain = values.is_plain(given.value) or isinstance(given.value, pathlib.PurePath)
        # argparse converts a default that is text, and nobody has seen this expression's value.
        simple = "int", "float", "str", "on or off"
        if given.expression and conversion and conversion.help in simple:
            self._note_given(key, given, is_option=True)
            return self._add_option(key, conversion, f"default={expression}")
        if given.expression or not conversion or not is_plain:
            self._note_given(key, given, is_option=False)
            return expression
        is_secret = self._notebook.secrets.in_text(str(given.value))
        flag = f"--{key.replace('_', '-')}"
        words = None if is_secret else _words_for(flag, given.value, conversion.arguments)
        if has_default and words:
            if values.literal(given.value, None) != values.literal(parameter.default, None):
                self.words += words
            return self._add_option(key, conversion, self._own_default(key))
        if type(given.value) is str and not conversion.arguments.startswith("type=str"):
            conversion = _Conversion("type=str", "str")  # argparse converts a default that is text.
        self._note_given(key, given, is_option=True)
        return self._add_option(key, conversion, f"default={expression}")

    def _own_default(self, key: str) -> str:
        return f"default={self._parameters}[{values.quoted(key)}].default"

    def _argument_for(self, parameter: inspect.Parameter, hint: object) -> str:
        """Return what to pass for a parameter, or "" to leave it its default."""
        key, given = parameter.name, self._call.given.get(parameter.name)
        has_default = parameter.default is not parameter.empty
        variable = self._call.from_launcher.get(key)
        is_number = given is None or bool(given.lost) or type(given.value) is int
        if not (variable or has_default) and is_number and key in _FROM_LAUNCHER:
            variable = _FROM_LAUNCHER[key]
            alone = 1 if key == "world_size" else 0  # A rank that runs alone has this value.
            if given and not given.lost and (given.value != alone or self._call.nprocs > 1):
                self.words += [f"--{key.replace('_', '-')}={given.value}"]
        if variable:
            self._has_ranks = True
            default = f'default={self._header.name_of("os")}.environ["{variable}"]'
            return self._add_option(key, _Conversion("type=int", "int"), default)
        if given and not given.lost:
            return self._from_latest_call(parameter, hint, given)
        conversion = self._conversion(_type_of(hint, parameter.default))
        if given:
            self.is_exact = False
            self.notes.append(f"`{key}` is not known: {given.lost}.")
        if has_default and conversion:
            return self._add_option(key, conversion, self._own_default(key))
        if has_default:
            is_positional = parameter.kind is parameter.POSITIONAL_ONLY
            return self._own_default(key).removeprefix("default=") if is_positional else ""
        if conversion and (not given or given.may_be_text):
            self.is_exact = False
            self.words += [f"--{key.replace('_', '-')}", key.upper()]
            return self._add_option(key, conversion, "required=True")
        why = given.lost if given else "no call is known that gave it a value"
        raise self._notebook.refuse(
            global_(self._name),
            f"no option's text can stand for its parameter `{key}`, and {why}. Give the parameter "
            "a default, or call the function once with a global variable for it",
        )

    def _arguments(self) -> list[str]:
        """Return the text of each argument with which the main function calls the exported one."""
        hints: dict[str, object] = {}
        with contextlib.suppress(Exception):  # An annotation may be anything.
            hints = typing.get_type_hints(self._function)
        parameters = inspect.signature(self._function).parameters
        others = {key: given for key, given in self._call.given.items() if key not in parameters}
        has_rest = any(key.startswith("*") for key in others)
        positional, named = [], []
        for key, each in parameters.items():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            value = self._argument_for(each, hints.get(key))
            if each.kind is each.POSITIONAL_ONLY or (has_rest and each.kind < each.VAR_POSITIONAL):
                positional.append(value)
            elif value:
                named.append(f"{key}={value}")
        for key, given in others.items():
            if given.lost:
                raise self._notebook.refuse(global_(self._name), f"for `{key}`, {given.lost}")
            self._note_given(key, given, is_option=False)
            if key.startswith("*"):
                positional.append(self._expression_for(given))
            else:
                named.append(f"**{{{values.quoted(key)}: {self._expression_for(given)}}}")
        return positional + named

    def _pass_on(self, words: list[str]) -> None:
        """Add the words that the function's own parser is to find, without any secret."""
        for before, word in zip(["", *words], words, strict=False):
            option, equals, value = word.partition("=")
            if not equals:
                option, value = before, word
            if secrets.is_secret(option.lstrip("-"), value) or self._notebook.secrets.in_text(word):
                self.is_exact = False
                self.words.append(f"{option}=SECRET" if equals else "SECRET")
            else:
                self.words.append(word)

    def text(self, needs: Needs) -> str:
        """Return the end of the script: its main function, and the lines that start the work."""
        header, name, parser = self._header, self._name, self._parser
        given = self._arguments()
        argparse, result = header.name_of("argparse"), header.unused("result")
        main = header.unused("command_line" if "main" in header.taken else "main")
        settings = [
            f"description={name}.__doc__",
            f"formatter_class={argparse}.ArgumentDefaultsHelpFormatter",
        ]
        if any('"--help"' in line for line in self._lines):
            settings.append('conflict_handler="resolve"')
        call = _call(f"{result} = {name}", given)
        if inspect.iscoroutinefunction(self._function):
            call = _call(f"{result} = {header.name_of('asyncio')}.run({name}", given) + ")"
        parsing = f"{parser}.parse_args()"
        if needs.command_line is not None:
            settings += ["allow_abbrev=False", f"add_help={bool(self._lines)}"]
            options = self._options if self._lines else header.unused("_")
            parsing = f"{options}, {header.name_of('sys')}.argv[1:] = {parser}.parse_known_args()"
            self._pass_on(needs.command_line)
        elif self._lines:
            parsing = f"{self._options} = {parsing}"
        body = [_call(f"{parser} = {argparse}.ArgumentParser", settings), *self._lines, parsing]
        if needs.variables:
            names = f"[{', '.join(map(values.quoted, needs.variables))}]"
            body.append(
                _NEEDS_VARIABLES.format(names=names, os=header.name_of("os"), parser=parser)
            )
        body += [call, f"if {result} is not None:\n        print({result})"]
        if f"{self._parameters}[" in "".join(body):
            signature = f"{header.name_of('inspect')}.signature({name})"
            body.insert(0, f"{self._parameters} = {signature}.parameters")
        text = f"def {main}():\n"
        if self._literal and f"type={self._literal}" in "".join(body):
            text = _LITERAL.format(name=self._literal, ast=header.name_of("ast")) + text
        if needs.ranks or self._has_ranks:
            text += _ONE_RANK.format(os=header.name_of("os"))
            if needs.own_store:
                text += _OWN_STORE.format(os=header.name_of("os"))
        text += "".join(f"    {line}\n" for line in body)
        text += "\n\n"
        if names := ", ".join(self._notebook.initializers):
            each = header.unused("set_up")
            text += _INITIALIZERS.format(each=each, names=names, os=header.name_of("os"))
        return f'{text}if __name__ == "__main__":\n    {main}()\n'

    def command(self, script: str, needs: Needs) -> str:
        """Return the shell's line that runs the script as the notebook last ran the function."""
        start = ["python"]
        if self._call.nprocs > 1 or (self._call.nprocs and (needs.ranks or self._has_ranks)):
            start = ["torchrun", "--standalone", f"--nproc-per-node={self._call.nprocs}"]
        variables = [f"PYTHONHASHSEED={needs.hash_seed}"] if needs.hash_seed else []
        for name, value in self._call.variables.items():
            is_secret = self._notebook.secrets.in_text(value) or secrets.is_secret(name, value)
            variables.append(f'{name}="${name}"' if is_secret else f"{name}={shlex.quote(value)}")
        # torchrun would take an option such as --n for an abbreviation of one of its own.
        dashes = ["--"] if self.words and start[0] == "torchrun" else []
        return " ".join([*variables, shlex.join([*start, *dashes, script, *self.words])])
