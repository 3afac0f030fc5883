"""A script's imports, in the order that isort gives them."""

import sys
from typing import NamedTuple

from xspawn._base import imports


class Import(NamedTuple):
    module: str
    member: str = ""
    alias: str = ""


def _section(module: str) -> int:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return 0 if package == "__future__" else 1
    return 3 if imports.is_local(sys.modules.get(package)) else 2


def _member_order(name: str) -> tuple[int, str, str]:
    return (
        0 if name.isupper() and len(name) > 1 else 1 if name[0].isupper() else 2,
        name.lower(),
        name,
    )


def _from(module: str, members: list[str]) -> str:
    line = f"from {module} import {', '.join(members)}"
    return (
        line
        if len(line) <= 88
        else f"from {module} import (\n" + "".join(f"    {m},\n" for m in members) + ")"
    )


class Header:
    def __init__(self, taken: set[str]) -> None:
        self._imports: set[Import] = set()
        self.taken = taken  # The names that the script binds.

    def add(self, module: str, member: str = "", alias: str = "") -> None:
        parent, _, last = module.rpartition(".")
        if not member and alias == last and parent:
            module, member = parent, last
        self._imports.add(Import(module, member, "" if alias == (member or module) else alias))

    def unused(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def name_of(self, module: str, member: str = "") -> str:
        """For the script's own lines. It is imported if need be."""
        for each in sorted(self._imports):
            if each[:2] == (module, member):
                return each.alias or member or module
            if not (member or each.member or each.alias) and each.module.startswith(f"{module}."):
                return module
        usual = {"numpy": "np", "pandas": "pd"}.get(module, member or module)
        self.add(module, member, alias := self.unused(usual))
        return alias

    def _lines(self, own: list[Import]) -> list[str]:
        lines = [
            f"import {e.module}" + f" as {e.alias}" * bool(e.alias) for e in own if not e.member
        ]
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

    def text(self, is_early: bool | None = None) -> str:
        """`is_early` chooses the standard library's, or the others."""
        ordered = sorted(self._imports, key=lambda each: (each.module.lower(), each))
        sections = {None: (0, 1, 2, 3), True: (0, 1), False: (2, 3)}[is_early]
        parts = (self._lines([e for e in ordered if _section(e.module) == n]) for n in sections)
        return "\n\n".join("\n".join(lines) for lines in parts if lines)
