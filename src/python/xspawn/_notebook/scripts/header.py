"""A script's imports, in the order that isort gives them."""

import enum
import sys
from collections.abc import Iterable
from typing import NamedTuple

from xspawn._base import imports


class Import(NamedTuple):
    """One import: `import module as alias`, or `from module import member as alias`."""

    module: str
    member: str = ""
    alias: str = ""


class _Section(enum.IntEnum):
    FUTURE = 0
    STANDARD = 1
    INSTALLED = 2
    LOCAL = 3


def _section(module: str) -> _Section:
    package = module.partition(".")[0]
    if package == "__future__":
        return _Section.FUTURE
    if package in sys.stdlib_module_names:
        return _Section.STANDARD
    return _Section.LOCAL if imports.is_local(sys.modules.get(package)) else _Section.INSTALLED


def _member_order(name: str) -> tuple[int, str, str]:
    """Return the key that sorts constants first, then classes, and then all other names."""
    if name.isupper() and len(name) > 1:
        group = 0
    elif name[0].isupper():
        group = 1
    else:
        group = 2
    return group, name.lower(), name


def _from(module: str, members: list[str]) -> str:
    line = f"from {module} import {', '.join(members)}"
    if len(line) <= 88:
        return line
    rows = "".join(f"    {member},\n" for member in members)
    return f"from {module} import (\n{rows})"


class Header:
    """The imports of one script, and the names that it has used up."""

    def __init__(self, taken: set[str]) -> None:
        self._imports: set[Import] = set()
        self.taken = taken  # The names that the script binds.

    def add(self, module: str, member: str = "", alias: str = "") -> None:
        parent, _, last = module.rpartition(".")
        if not member and alias == last and parent:
            module, member = parent, last
        self._imports.add(Import(module, member, "" if alias == (member or module) else alias))

    def unused(self, name: str) -> str:
        """Reserve a name for the script's own use, with underscores added until it is free."""
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def name_of(self, module: str, member: str = "") -> str:
        """Return the script's name for a module or its member, and import that if need be."""
        for each in sorted(self._imports):
            if (each.module, each.member) == (module, member):
                return each.alias or member or module
            if not (member or each.member or each.alias) and each.module.startswith(f"{module}."):
                return module
        usual = {"numpy": "np", "pandas": "pd"}.get(module, member or module)
        self.add(module, member, alias := self.unused(usual))
        return alias

    def _lines(self, own: list[Import]) -> list[str]:
        lines = []
        for each in own:
            if not each.member:
                suffix = f" as {each.alias}" if each.alias else ""
                lines.append(f"import {each.module}{suffix}")
        for module in dict.fromkeys(each.module for each in own if each.member):
            members = sorted(
                (e for e in own if e.module == module and e.member),
                key=lambda e: _member_order(e.member),
            )
            plain = [each.member for each in members if not each.alias]
            for each in members:
                if each.alias:
                    lines.append(f"from {module} import {each.member} as {each.alias}")
                elif each.member == plain[0]:
                    lines.append(_from(module, plain))
        return lines

    def _text_of(self, sections: Iterable[_Section]) -> str:
        ordered = sorted(self._imports, key=lambda each: (each.module.lower(), each))
        blocks = []
        for section in sections:
            if lines := self._lines([each for each in ordered if _section(each.module) is section]):
                blocks.append("\n".join(lines))
        return "\n\n".join(blocks)

    def text(self) -> str:
        return self._text_of(_Section)

    def standard_text(self) -> str:
        """Return only the imports from the standard library."""
        return self._text_of([_Section.FUTURE, _Section.STANDARD])

    def other_text(self) -> str:
        """Return only the imports of installed and local modules."""
        return self._text_of([_Section.INSTALLED, _Section.LOCAL])
