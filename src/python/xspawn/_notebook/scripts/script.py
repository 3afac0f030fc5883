"""A plan, as the text of a script and the files beside it."""

import ast
import importlib.metadata
import itertools
import os
import re
import sys
from pathlib import Path
from typing import Any

from xspawn._base import imports
from xspawn._errors import NotExported
from xspawn._notebook.scripts import layout, stand_ins, surroundings, values
from xspawn._notebook.scripts.command_line import Main
from xspawn._notebook.scripts.effects import bound_by
from xspawn._notebook.scripts.header import Header
from xspawn._notebook.scripts.layout import Piece
from xspawn._notebook.scripts.plan import Plan
from xspawn._notebook.scripts.saved_files import SavedFiles
from xspawn._notebook.scripts.steps import Step

# The module, its getter and its setter.
_STATES = {
    "random": ("random", "getstate", "setstate"),
    "numpy": ("numpy", "random.get_state", "random.set_state"),
    "torch": ("torch", "get_rng_state", "set_rng_state"),
}


class Script:
    def __init__(self, plan: Plan, name: str, path: Path, last: dict[str, ast.expr]) -> None:
        self._plan, self._path = plan, path
        self.folder = path.with_name(f"{path.stem}_data")
        self.notes: list[str] = []
        self._settings = surroundings.add_settings(plan)
        generators = surroundings.add_generators(plan)
        self.packages = surroundings.modules_used(plan)
        self._named = {n for step in plan.steps for n in step.own.loads | step.deferred} | {name}
        self._named |= {each.id for each in last.values() if type(each) is ast.Name}
        bound = {
            n for s in plan.steps for n in s.binds if plan.past.imported_as(n, s.index + 1) != n
        }
        self._header = Header({*plan.ways, *self._named, *bound})
        self._saved = SavedFiles(self.folder.name, self._header)
        self.files = self._saved.contents
        self._preamble: list[str] = []
        pieces = layout.pieces_of(
            plan, {s for s in plan.steps if not self._hoist(s)}, self._settings
        )
        self._add_unseen_imports()
        pieces += self._value_pieces() + [self._state_of(each) for each in generators]
        body = layout.joined(layout.in_order(pieces))
        words = plan.found.attributes | plan.found.named | plan.found.words
        needs_ranks = bool({"init_process_group", "RANK", "LOCAL_RANK", "WORLD_SIZE"} & words)
        main = Main(name, plan.values[name], self._header).text(last, plan.values, needs_ranks)
        self.text = self._compose(name, body, main)
        self._check()

    def _hoist(self, step: Step) -> bool:
        """Moves an import to the header, unless its place matters."""
        node = step.node
        if not isinstance(node, ast.Import | ast.ImportFrom):
            return False
        module = getattr(node, "module", None) or ""
        wanted = [a for a in node.names if {*bound_by(a)} & (self._named | self._plan.ways.keys())]
        others = [each for each in self._plan.steps if each is not step]
        is_late = module and any(
            each.index < step.index and module.partition(".")[0] in packages and each.own.writes
            for each, packages in self._settings.items()
        )
        is_contested = any(
            self._plan.past.imported_as(n, each.index + 1)
            != self._plan.past.imported_as(n, step.index + 1)
            for alias in wanted
            for n in bound_by(alias)
            for each in others
            if n in each.binds
        )
        if is_late or is_contested:
            return False
        for alias in wanted:
            if (module or alias.name).partition(".")[0] == "xspawn":
                names = bound_by(alias)[0], alias.name if module else ""
                text = stand_ins.guarded_import(self._plan, self._header, *names)
                self._preamble = sorted({*self._preamble, text})
            elif module:
                self._header.add(module, alias.name, alias.asname or "")
            else:
                self._header.add(alias.name, alias=alias.asname or "")
        return True

    def _add_unseen_imports(self) -> None:
        plan = self._plan
        for name, dotted in plan.imports.items():
            module, _, member = dotted.partition(":")
            self._header.add(module, member, name)
        for step in plan.past.all:
            if getattr(step.node, "module", "") == "__future__":
                for alias in vars(step.node)["names"]:
                    self._header.add("__future__", alias.name)
        if "display" in self._named and "display" not in plan.values:
            self._preamble.append("display = print")
        if effective := surroundings.imports_for_their_effect(plan):
            load = self._header.name_of("importlib", "import_module")
            self._preamble.append(
                "\n".join(
                    ["# These set up other libraries.", *(f'{load}("{m}")' for m in effective)]
                )
            )
            self.packages.update(each.partition(".")[0] for each in effective)

    def _value_pieces(self) -> list[Piece]:
        plan, pieces = self._plan, []
        for name, text in sorted(plan.literals.items()):
            text = text.replace("\0", self._header.name_of("os")) if "\0" in text else text
            pieces.append(layout.for_values(plan, (name,), f"{name} = {text}", set()))
        changed = {
            name for step in plan.steps for each in step.own.functions for name in each.writes
        }
        for names, saved in sorted(plan.saved.items()):
            if saved.has_views and changed & {*names}:
                raise plan.refuse(
                    min(changed & {*names}),
                    "it is changed in place, and a file would not keep its views",
                )
            text = f"{', '.join(names)} = {self._saved.add('_and_'.join(names)[:100], saved)}"
            pieces.append(layout.for_values(plan, names, text, saved.definitions))
        return pieces

    def _state_of(self, generator: str) -> Piece:
        module, getter, setter = _STATES[generator]
        state = eval(f"module.{getter}()", {"module": sys.modules[module]})
        loading = self._saved.add(f"{generator}_random_state", values.save(state))
        self.notes.append(
            f"{generator}'s random numbers go on from the notebook's, by a saved state."
        )
        text = "# Random numbers go on from where the notebook was.\n"
        text += f"{self._header.name_of(module)}.{setter}({loading})"
        return Piece(
            text, now := self._plan.past.now + 1, now, writes={f"<{generator} numbers>", "<all>"}
        )

    def _before_libraries(self, local: dict[str, str]) -> list[str]:
        header, lines = self._header, []
        for name, value in sorted(surroundings.variables_set(self._plan).items()):
            if self._plan.secrets.find(value):
                self.notes.append(f"{name} looks like a secret, and is left for you to set.")
            else:
                place = f"{header.name_of('os')}.environ[{values.quoted(name)}]"
                lines.append(f"{place} = {values.quoted(value)}")
        for folder in sorted({*local.values()} - {str(self._path.parent)}):
            relative = values.quoted(os.path.relpath(folder, self._path.parent))
            here = f"{header.name_of('pathlib', 'Path')}(__file__).parent"
            lines.append(f"{header.name_of('sys')}.path.insert(0, str({here} / {relative}))")
        return lines

    def _needs(self) -> tuple[list[str], dict[str, str]]:
        """Packages with their versions, and local modules with the folders that they are in."""
        known, versions, local = importlib.metadata.packages_distributions(), set(), {}
        for package in sorted(self.packages - sys.stdlib_module_names - {"xspawn"}):
            module: Any = sys.modules.get(package)
            if imports.is_local(module):
                local[package] = str(Path(module.__file__).parents[hasattr(module, "__path__")])
            elif names := known.get(package):
                versions.add(f"{names[0]} {importlib.metadata.version(names[0])}")
            else:
                versions.add(f"{package} {getattr(module, '__version__', '')}".strip())
        return sorted(versions, key=str.lower), local

    def _compose(self, name: str, body: str, main: str) -> str:
        header, (versions, local) = self._header, self._needs()
        early, blocks = self._before_libraries(local), self._preamble + self._saved.preamble()
        needs = ", ".join(["Python {}.{}".format(*sys.version_info), *versions])
        own = ", ".join(local)
        self.notes.append(f"It needs {needs}{f', and your {own}' * bool(own)}.")
        read = sorted(
            {path for step in self._plan.steps for path in self._plan.judge.files.get(step, ())}
        )
        self.notes += [f"It reads {', '.join(read)}."] * bool(read)
        summary = f'"""Runs {name}. Exported from a notebook, with {needs}."""'
        if len(summary) > 88:
            summary = f'"""Runs {name}. Exported from a notebook.\n\n{needs}\n"""'
        start = (
            [header.text(True), "\n".join(early), header.text(False)] if early else [header.text()]
        )
        parts = [Piece(text, 0, 0) for text in (summary, *start, *blocks, body, main) if text]
        text = parts[0].text
        for earlier, later in itertools.pairwise(parts):
            last = re.findall(r"(?m)^[^\s#)\]}].*", earlier.text)[-1]
            first = re.findall(r"(?m)^[^\s#].*", later.text)[0]
            is_wide = any(re.match(r"(def|class|async def) |@", line) for line in (last, first))
            text += "\n" * (2 + is_wide) + later.text
        return text

    def _check(self) -> None:
        if variable := self._plan.secrets.find(self.text):
            raise NotExported(
                f"the script would spell out a secret ({variable}), in a comment or a default."
            )
        try:
            compile(self.text, str(self._path), "exec", dont_inherit=True)
        except SyntaxError as error:
            raise NotExported(
                f"`{(error.text or '').strip()}` cannot stand in a script: {error.msg}."
            ) from None
