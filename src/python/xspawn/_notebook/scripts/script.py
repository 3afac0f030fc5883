"""A plan, as the text of a script and the files beside it."""

import ast
import bisect
import importlib.metadata
import itertools
import linecache
import operator
import os
import re
import sys
from pathlib import Path
from typing import Any

from xspawn._base import imports
from xspawn._errors import NotExported
from xspawn._notebook.scripts import doubts, layout, stand_ins, surroundings, values
from xspawn._notebook.scripts.arguments import LatestCall
from xspawn._notebook.scripts.command_line import Main, Needs
from xspawn._notebook.scripts.effects import Effects
from xspawn._notebook.scripts.header import Header, Import
from xspawn._notebook.scripts.layout import Piece
from xspawn._notebook.scripts.plan import ScriptPlan
from xspawn._notebook.scripts.reach import global_, is_local
from xspawn._notebook.scripts.saved_files import SavedFiles
from xspawn._notebook.scripts.steps import Step
from xspawn._transfer.digests import Target

# The getter and the setter of each global generator's state.
_STATES = {
    "random": ("getstate", "setstate"),
    "numpy": ("random.get_state", "random.set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
    "torch.cuda": ("cuda.get_rng_state", "cuda.set_rng_state"),
}
# torchrun sets these, and without it the script's main function does.
_OF_LAUNCHERS = [
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
]
_RANK_WORDS = {"init_process_group", "RANK", "LOCAL_RANK", "WORLD_SIZE"}


def _sets_own_port(text: str) -> bool:
    """Tell whether the code puts its own rendezvous in the place of torchrun's."""
    has_fallback = re.search(
        r"""(setdefault\(|get\(|getenv\()["']MASTER_PORT|_PORT["'] not in""", text
    )
    sets_variable = re.search(r"""MASTER_PORT["']\] *=[^=]|MASTER_PORT=|MASTER_PORT["']:""", text)
    return bool((sets_variable and not has_fallback) or "tcp://" in text)


class Script:
    """The text of a script, its files, and the notes for the user. Making one writes nothing."""

    def __init__(
        self,
        plan: ScriptPlan,
        settings: surroundings.Settings,
        name: str,
        path: Path,
        call: LatestCall,
        states: list[str],
    ) -> None:
        """Compose the script. `states` names the global generators whose state is to be saved."""
        self._plan, self._path, self._notebook = plan, path, plan.notebook
        self.settings = settings
        self.folder = path.with_name(f"{path.stem}_data")
        self.notes: list[str] = []
        self.packages = surroundings.packages_used(plan)
        self._named = {n for step in plan.steps for n in step.needs | step.deferred | step.binds}
        self._named |= {target.path[0] for target in plan.ways if not target.module}
        aliases = {each.alias for _, each in plan.imports if each.alias != each.module}
        modules = {each.alias for _, each in plan.imports} - aliases
        self._header = Header((self._named | aliases) - modules)
        self._saved = SavedFiles(self.folder.name, self._header)
        self.files = self._saved.contents
        self._preamble: list[str] = []
        pieces = [*self._import_pieces(), *self._step_pieces(), *self._value_pieces()]
        self._pieces = layout.in_order(pieces) + [self._state_of(each) for each in states]
        body, self._offsets = layout.joined(self._pieces)
        early, withheld = self._variable_lines()
        local = [sys.modules[each] for each in self._notebook.reach.modules if is_local(each)]
        sources = ("".join(linecache.getlines(str(each.__file__))) for each in local)
        code = "\n".join([body, *sources])
        has_ranks = bool(_RANK_WORDS & self._notebook.reach.words)
        words = self._notebook.reach.words
        required = [each for each in withheld if each in words or each in re.findall(r"\w+", body)]
        needs = Needs(
            has_ranks, _sets_own_port(code), required, self._command_line(), self._hash_seed()
        )
        # The script ends with a call of the function, after one for the initializers if it has any.
        self.calls = 2 if self._notebook.initializers else 1
        main = Main(name, self._notebook, self._header, call)
        ending = main.text(needs)
        self.command = main.command(self._as_typed(path), needs)
        self._is_exact = main.is_exact
        self.notes += main.notes
        self.text = self._compose(name, early, body, ending)
        self._first_line = self.text[: self.text.rindex(body)].count("\n") + 1
        self._last_line = self._first_line + body.count("\n")
        self._vet()

    def _functions(self) -> list[Effects]:
        return [each for step in self._plan.steps for each in step.own.functions]

    def _command_line(self) -> list[str] | None:
        """Return the words that a cell has put into `sys.argv`, if a function reads that."""
        if not any(map(doubts.reads_command_line, self._functions())):
            return None
        steps = self._notebook.steps.all
        is_set = any("argv" in step.own.attributes and "sys" in step.changes for step in steps)
        return [str(word) for word in sys.argv[1:]] if is_set else []

    def _hash_seed(self) -> str:
        """Return the notebook's hash seed, if it is known and a function may need it."""
        if not any(map(self._notebook.derivations.doubts.orders_a_set, self._functions())):
            return ""
        first = self._notebook.history.past.first_variables
        seed = str(sys._xoptions.get("xspawn_hash_seed") or first.get("PYTHONHASHSEED"))
        if seed.isdigit():
            return seed
        self.notes.append("It may take an order from a set, and that differs in each process.")
        return ""

    @property
    def folder_constant(self) -> str:
        return self._saved.constant

    @staticmethod
    def _as_typed(path: Path) -> str:
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def piece_at(self, line: int) -> Piece | None:
        """Return the piece of the body that has this line, or None for a line outside the body."""
        if not self._first_line <= line <= self._last_line:
            return None
        return self._pieces[bisect.bisect_right(self._offsets, line - self._first_line) - 1]

    def first_own_line(self) -> int:
        """Return the first line that runs the user's code: a statement, or a local module."""
        for node in ast.parse(self.text).body:
            words = re.findall(r"\w+", self.line(node.lineno))
            is_import = isinstance(node, ast.Import | ast.ImportFrom | ast.Expr)
            if is_import and any(imports.is_local(sys.modules.get(each)) for each in words[1:2]):
                return min(node.lineno, self._first_line)
        return self._first_line

    def line(self, number: int) -> str:
        return self.text.split("\n")[number - 1].strip()

    def _must_stay_in_place(self, moment: int, source: Import) -> bool:
        """Tell whether an import would give something else at the top of the script."""
        earlier = [step for step in self._plan.steps if step.index < moment]
        if any(source.alias in step.binds for step in earlier):
            return True
        if any(
            at < moment and each.alias == source.alias and each != source
            for at, each in self._plan.imports
        ):
            return True
        if not source.member:
            return False
        # `from module import member` copies the member, which an earlier setting may have replaced.
        reach = self._notebook.reach
        is_local_data = (
            is_local(source.module)
            and global_(source.alias) not in reach.slots
            and not callable(reach.scope.get(source.alias))
        )
        for step in earlier:
            if step not in self.settings.derivations:
                continue
            if step.own.stores and source.member in step.own.attributes:
                return True
            if is_local_data and source.alias not in step.needs:
                return True
        return False

    def _import_pieces(self) -> list[Piece]:
        """Put the imports into the header, and return those whose place matters."""
        pieces = []
        for moment, source in sorted(self._plan.imports):
            if source.module.partition(".")[0] == "xspawn":
                text = stand_ins.guarded_import(self._plan, self._header, source)
                if text not in self._preamble:
                    self._preamble.append(text)
            elif self._must_stay_in_place(moment, source):
                alone = Header(set())
                alone.add(*source)
                pieces.append(Piece(alone.text(), moment, moment, {"<all>"}, {source.alias}))
            else:
                self._header.add(*source)
        self._add_unnamed_imports()
        return pieces

    def _add_unnamed_imports(self) -> None:
        """Add the imports that bind no name of their own: submodules, features and set-up."""
        plan = self._plan
        code = [each for step in plan.steps for each in (step.own, *step.own.functions)]
        attributes = {word for each in code for word in each.attributes}
        roots = {each.module for _, each in plan.imports if not each.member}
        for step in self._notebook.steps.all:
            if isinstance(step.node, ast.ImportFrom) and step.node.module == "__future__":
                for alias in step.node.names:
                    self._header.add("__future__", alias.name)
        for module in self._notebook.history.imports:
            parts = module.split(".")
            prefixes = roots & {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
            if module not in sys.modules or not prefixes:
                continue
            # Follow the dotted name for as long as the code mentions its parts.
            depth = known = max(prefixes, key=len).count(".") + 1
            while depth < len(parts) and parts[depth] in attributes:
                depth += 1
            is_hidden = parts[0] in self._header.taken
            if depth > known and not is_hidden and not self._comes_with_parent(parts[:depth]):
                self._header.add(".".join(parts[:depth]))
        if "display" in self._named and "display" not in self._notebook.reach.scope:
            self._preamble.append("display = print")
        if effective := surroundings.imports_for_their_effect(plan):
            load = self._header.name_of("importlib", "import_module")
            lines = ["# These set up other libraries.", *(f'{load}("{m}")' for m in effective)]
            self._preamble.append("\n".join(lines))
            self.packages.update(each.partition(".")[0] for each in effective)

    def _comes_with_parent(self, parts: list[str]) -> bool:
        """Tell whether the script has this submodule without a further import."""
        name = ".".join(parts)
        imported = (f"{each.module}.{each.member}." for _, each in self._plan.imports)
        is_always_there = name in ("os.path", "numpy.random", "numpy.linalg", "torch.nn")
        return is_always_there or any(each.startswith(f"{name}.") for each in imported)

    def _step_pieces(self) -> list[Piece]:
        firsts: dict[str, int] = {}
        for step in self._notebook.steps.all:
            firsts.setdefault(layout.shape_of(step), step.index)
        pieces = []
        for step in self._plan.steps:
            # A library's setting writes "<all>", which any step that uses anything reads.
            reads = set(step.needs)
            if step.own.calls or step.needs:
                reads.add("<all>")
            writes = step.binds | {name for name in step.changes if not self._is_module(name)}
            seeds, draws = self._notebook.derivations.random_use_of(step)
            writes |= {f"<{name} numbers>" for name in seeds | draws}
            if step in self.settings.derivations:
                writes.add("<all>")
            first_moment = firsts.get(layout.shape_of(step), step.index)
            pieces.append(
                Piece(layout.text_of(step), step.index, first_moment, reads, writes, step)
            )
        return pieces

    def _is_module(self, name: str) -> bool:
        return type(self._notebook.reach.scope.get(name)) is type(sys)

    def _expression_for(self, target: Target) -> str:
        if not target.module:
            return str(target)
        return ".".join([self._header.name_of(target.module), *target.path])

    def _piece_for(self, targets: tuple[Target, ...], value: str, reads: set[str]) -> Piece:
        """Return an assignment, placed after the steps that make what it reads or replaces."""
        steps, plan = self._notebook.steps, self._plan
        names = {target.path[0] for target in targets if not target.module}
        binders = [steps.binder(name, steps.now) for name in names | reads]
        earlier: list[Step] = [each for each in binders if each]
        earlier += [step for step in plan.steps if names & (step.binds | step.changes)]
        moment = max((step.index for step in earlier), default=-1) + 0.5
        first_moment: float = next((step.index for step in steps.all if step.binds & names), moment)
        writes = set(names)
        if not all(target.is_global for target in targets):
            moment = first_moment = steps.now
            writes.add("<all>")
        text = f"{', '.join(map(self._expression_for, targets))} = {value}"
        return Piece(text, moment, first_moment, {*reads, "<all>"}, writes, targets=targets)

    def _value_pieces(self) -> list[Piece]:
        pieces = []
        for target, literal in sorted(self._plan.literals.items()):
            text = literal.text
            if literal.variables:
                text = text.replace(values.OS, self._header.name_of("os"))
            pieces.append(self._piece_for((target,), text, set()))
        for targets, saved in sorted(self._plan.saved.items()):
            stem = re.sub(r"\W+", "_", "_and_".join(map(str, targets)))[:100]
            loading = self._saved.add(stem, saved)
            pieces.append(self._piece_for(targets, loading, saved.definitions))
        return pieces

    def _state_of(self, generator: str) -> Piece:
        """Return the statement that restores a global generator's present state from a file."""
        getter, setter = _STATES[generator]
        package = generator.partition(".")[0]
        state = operator.attrgetter(getter)(sys.modules[package])()
        name = f"{generator.replace('.', '_')}_random_state"
        loading = self._saved.add(name, values.save(state, {}, {}))
        self.notes.append(
            f"{generator}'s random numbers go on from the notebook's, by a saved state."
        )
        self.packages.add(package)
        text = "# Random numbers go on from where the notebook was.\n"
        text += f"{self._header.name_of(package)}.{setter}({loading})"
        return Piece(text, 0, 0)

    def _variable_lines(self) -> tuple[list[str], list[str]]:
        """Return the lines that set the environment's variables, and the variables left unset."""
        lines, withheld = [], []
        for name, value in sorted(surroundings.variables_set(self._notebook).items()):
            if name in _OF_LAUNCHERS and "init_process_group" in self._notebook.reach.words:
                continue
            if self._notebook.secrets.in_text(value):
                self.notes.append(f"{name} may be a secret, and its value is not in the script.")
                withheld.append(name)
            else:
                place = f"{self._header.name_of('os')}.environ[{values.quoted(name)}]"
                lines.append(f"{place} = {values.quoted(value)}")
        return lines, withheld

    def _path_lines(self, local: dict[str, str]) -> list[str]:
        """Return the lines that put the folders of local modules on `sys.path`."""
        header, lines = self._header, []
        for folder in sorted({*local.values()} - {str(self._path.parent)}):
            relative = values.quoted(os.path.relpath(folder, self._path.parent))
            here = f"{header.name_of('pathlib', 'Path')}(__file__).parent"
            lines.append(f"{header.name_of('sys')}.path.insert(0, str({here} / {relative}))")
        return lines

    def _requirements(self) -> tuple[list[str], dict[str, str]]:
        """Return packages with their versions, and local modules with the folders they are in."""
        versions, local = set(), {}
        for package in sorted(self.packages - sys.stdlib_module_names - {"xspawn"}):
            module: Any = sys.modules.get(package)
            if imports.is_local(module):
                folder = Path(module.__file__).parent
                is_package = hasattr(module, "__path__")
                local[package] = str(folder.parent if is_package else folder)
            elif folders := self._folders_of_namespace(module):
                local[package] = str(Path(folders[0]).parent)
            elif names := self._notebook.distributions.get(package):
                versions.add(f"{names[0]} {importlib.metadata.version(names[0])}")
            elif module and not package.startswith("_"):
                versions.add(f"{package} {getattr(module, '__version__', '')}".strip())
        return sorted(versions, key=str.lower), local

    @staticmethod
    def _folders_of_namespace(module: object) -> list[str]:
        """Return the user's folders of a package that has no `__init__.py`."""
        folders = [] if imports.file_of(module) else list(getattr(module, "__path__", ()))
        return [each for each in folders if imports.is_local_file(os.path.join(each, ""))]

    def _summary(self, name: str, needs: str) -> str:
        """Return the script's docstring."""
        how = "This repeats the notebook's latest run:" if self._is_exact else "To run it:"
        self.notes.append(f"{how} {self.command}")
        command = self.command.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
        lines = [f"Runs {name}. Exported from a notebook.", how, f"    {command}", needs]
        return '"""' + "\n\n".join(lines) + '\n"""'

    def _compose(self, name: str, early: list[str], body: str, main: str) -> str:
        """Join the parts of the script. The `early` lines come before any library is imported."""
        header = self._header
        versions, local = self._requirements()
        early = early + self._path_lines(local)
        blocks = self._preamble + self._saved.preamble()
        needs = ", ".join(["Python {}.{}".format(*sys.version_info), *versions])
        self.notes.append(
            f"It needs {needs}" + (f", and your {', '.join(local)}." if local else ".")
        )
        start = [header.text()]
        if early:
            start = [header.standard_text(), "\n".join(early), header.other_text()]
        parts = [text for text in (self._summary(name, needs), *start, *blocks, body, main) if text]
        text = parts[0]
        for earlier, later in itertools.pairwise(parts):
            # Two blank lines stand around a definition, which shows in the nearest unindented line.
            last = re.findall(r"(?m)^[^\s#)\]}].*", earlier)[-1]
            first = re.findall(r"(?m)^[^\s#].*", later)[0]
            is_wide = any(re.match(r"(def|class|async def) |@", line) for line in (last, first))
            text += ("\n\n\n" if is_wide else "\n\n") + later
        return text

    def _vet(self) -> None:
        """Raise NotExported if the script is invalid, has a secret, or hides one of its imports."""
        try:
            compile(self.text, str(self._path), "exec", dont_inherit=True)
        except SyntaxError as error:
            line = (error.text or self.line(error.lineno or 1)).strip()
            raise NotExported(f"`{line}` cannot stand in a script: {error.msg}.") from None
        if secret := self._notebook.secrets.in_source(self.text, ast.parse(self.text)):
            raise NotExported(f"the script would spell out a secret ({secret.origin}).")
        for step in self._plan.steps:
            if any("get_ipython" in each.loads for each in step.own.functions):
                why = "it uses a magic or a ! command, which only IPython has"
                raise self._notebook.refuse(global_(min(step.binds, default="it")), why)
        if self._path.stem in self.packages:
            hidden = self._path.stem
            raise NotExported(
                f"{self._path.name} would hide the module {hidden}, which it imports."
            )
