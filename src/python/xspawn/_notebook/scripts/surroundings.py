"""What a script needs besides values: libraries' settings, variables and random generators."""

import ast
import os
import re
import sys

from xspawn._base import imports
from xspawn._notebook.scripts import secret_texts
from xspawn._notebook.scripts.derivations import Derivation, Effort, Unknown
from xspawn._notebook.scripts.effects import DEFINITIONS, last_word, root_of
from xspawn._notebook.scripts.layout import shape_of
from xspawn._notebook.scripts.plan import Notebook, ScriptPlan
from xspawn._notebook.scripts.reach import is_local
from xspawn._notebook.scripts.steps import Step

GENERATORS = ("random", "numpy", "torch")
# Any code may be affected by what is set in these.
_EVERYWHERE = {"warnings", "logging", "sys", "copyreg", "codecs", "locale", "builtins", "dotenv"}
_SETTER = re.compile(
    r"(?i)_?(set|use|register|unregister|enable|disable|config|basicconfig|add_|rc$|filterwarn|"
    r"simplefilter|load_dotenv|field_size_limit|activate|pandas$)"
)
# These packages draw random numbers only if the code asks them to.
_NEVER_DRAWING = {"numpy", "pandas", "xspawn"}


def packages_used(plan: ScriptPlan) -> set[str]:
    """Return the top-level packages that the script imports, or that its files need."""
    modules = {*plan.notebook.reach.modules, *(source.module for _, source in plan.imports)}
    modules.update(module for each in plan.saved.values() for module in each.modules)
    return {name.partition(".")[0] for name in modules} - {"__main__", "", "None"}


class Settings:
    """The statements that seem to have set up the libraries and local modules of a script."""

    def __init__(self, plan: ScriptPlan, changed_in: dict[str, set[str]]) -> None:
        """Find the settings, and add them to the plan.

        `changed_in` gives, by package, the cells that are known to have changed something.
        """
        self.derivations: dict[Step, Derivation] = {}
        # These steps stay in the script only if the check sees them change something.
        self.on_trial: set[Step] = set()
        # This maps each step whose setting cannot be repeated to the reason.
        self.left_out: dict[Step, str] = {}
        self._plan, self._steps = plan, plan.notebook.steps
        self._changed_in = changed_in
        used: set[str] = set()
        # What a setting needs may bring in further packages.
        while not used >= packages_used(plan) | _EVERYWHERE:
            used |= packages_used(plan) | _EVERYWHERE
            for step in self._candidates(used):
                self._take(step)
            plan.settle()

    def _package_at(self, name: str, step: Step) -> str:
        """Return the package that a name is imported from at this step, or ""."""
        source = self._steps.import_of(name, step.index + 1)
        return source.module.partition(".")[0] if source else ""

    def _evidently_sets(self, step: Step) -> set[str]:
        """Return the packages that the step assigns into, or whose setter it calls."""
        found: set[str] = set()
        if step.own.binds and not step.is_definition:  # The step is there for its value.
            return found
        for code in step.active:
            setters = [call for call in code.calls if _SETTER.match(last_word(call.func))]
            names = code.stores | {root_of(call.func) for call in setters}
            if "rcParams" in code.attributes or "options" in code.attributes:
                names |= code.touches
            found.update(self._package_at(name, step) for name in names)
        words = {word for code in step.active for word in code.attributes}
        if words & {"environ", "path", "argv", "stdout", "stderr"}:
            found -= {"os", "sys"}  # Variables and the search path have lines of their own.
        is_drawing = step.words & {"plot", "show", "figure", "subplots", "imshow"}
        has_other_work = len(step.active) > 1 and (step.own.has_loop or is_drawing)
        return set() if has_other_work else found - {""}

    def _may_set(self, step: Step) -> set[str]:
        """Return the packages for which the step is worth a trial."""
        label, lessons = self._steps.cells[step.cell].label, self._plan.lessons
        packages = self._steps.packages_of(step)
        for name in step.own.stores | step.own.touches:
            binder = self._steps.binder(name, step.index)
            if binder:
                packages |= self._steps.packages_of(binder)
        if step.is_import or not (step.own.words or step.own.stores):
            return set()
        found = packages & lessons.wide_packages
        is_bare_call = isinstance(step.node, ast.Expr) and step.changes
        if is_bare_call or (step.is_definition and step.own.calls):
            found |= {each for each in packages if label in self._changed_in.get(each, ())}
        return found

    def _reads_variables_in(self, step: Step) -> bool:
        """Tell whether the step fills the environment from a file."""
        stores = any(
            "environ" in each.attributes and each.stores | each.touches for each in step.code
        )
        is_from_file = "open" in step.words or "read_text" in step.words
        is_from_file |= any(map(self._plan.notebook.secrets.is_from_outside, step.needs))
        return stores and is_from_file and secret_texts.reads_outside(step)

    def _candidates(self, used: set[str]) -> list[Step]:
        """Return the steps that may set something in these packages. Doubtful ones go on trial."""
        plan, found = self._plan, list[Step]()
        may_run = plan.notebook.derivations.may_run
        for step in self._steps.all:
            if step in plan.lessons.idle_settings or "get_ipython" in step.own.loads:
                continue
            packages = self._evidently_sets(step) & used
            is_local_call = any(map(is_local, packages)) and not step.own.stores
            if plan.notebook.derivations.random_use_of(step).seeds and len(step.words) == 1:
                continue  # The step only seeds a generator.
            if not may_run and (any(map(is_local, packages)) or len(step.active) > 1):
                continue
            if (packages and not is_local_call) or (may_run and self._reads_variables_in(step)):
                found.append(step)
            elif may_run and (packages or self._may_set(step) & used):
                found.append(step)
                self.on_trial.add(step)
        return [step for step in found if not self._is_replaced(step, found)]

    def _is_replaced(self, step: Step, others: list[Step]) -> bool:
        """Tell whether a later step sets the same, with no statement of the script in between."""
        words = step.own.words
        is_setter = all(re.match("set|use|filterwarn|simplefilter", word) for word in words)
        is_loader = self._reads_variables_in(step)
        for later in (each for each in others if each.index > step.index):
            is_same = ast.dump(step.node) == ast.dump(later.node) and (is_setter or is_loader)
            is_newer = shape_of(step) == shape_of(later) and not step.own.binds
            if is_same or (is_newer and all(re.match("set|use", word) for word in words)):
                between = (s for s in self._plan.steps if step.index < s.index < later.index)
                return not any(each.own.calls and each not in others for each in between)
        return False

    def _take(self, step: Step) -> None:
        """Add a setting to the plan with all that it needs, or note why it is left out."""
        plan, derivations = self._plan, self._plan.notebook.derivations
        if step in self.derivations or step in self.left_out:
            return
        try:
            if step in derivations.failed:
                raise Unknown("it fails in a new process")
            derivation = derivations.follow(
                [step], Effort.COSTLY, None if derivations.may_run else {step}
            )
        except Unknown as unknown:
            if step not in self.on_trial:
                self.left_out[step] = str(unknown)
            return
        # A function that the step puts into a library looks up its globals later.
        derivation.wanted |= {name for name in step.deferred if plan.notebook.reach.is_there(name)}
        self.derivations[step] = derivation
        plan.take(derivation)


def imports_for_their_effect(plan: ScriptPlan) -> list[str]:
    """Return the notebook's imports that set up a library of the script's, and that it lacks."""
    history = plan.notebook.history
    used, effects = packages_used(plan), history.watch.tracking.effects
    found = []
    for module in history.imports:
        package = module.partition(".")[0]
        changed: set[str] = set()
        for name, effect in effects.items():
            if name.partition(".")[0] == package:
                changed |= effect.packages
        if not imports.is_local(sys.modules.get(module)):
            changed -= sys.stdlib_module_names
        if module in sys.modules and package not in used | {"xspawn"} and changed & used:
            found.append(module)
    return found


def variables_set(notebook: Notebook) -> dict[str, str]:
    """Return the environment's variables that have been set, and that the user's code names."""
    first, found = notebook.history.past.first_variables, {}
    text = "\n".join(cell.source for cell in notebook.steps.cells)
    for name, value in os.environ.items():
        pattern = rf"""['"(, ]{re.escape(name)}\b"""
        is_named = name in notebook.reach.words or re.search(pattern, text)
        is_changed = first.get(name) != value and is_named
        # A cell that ran before xspawn was loaded shows only in its text.
        if is_changed or re.search(rf"""environ\[{pattern}.\] *=[^=]|'env', '{name}[= ]""", text):
            found[name] = value
    return found


def _is_seeded_first(plan: ScriptPlan, generator: str, name: str) -> bool:
    """Tell whether the function seeds the generator before it does anything else."""
    steps, doubts = plan.notebook.steps, plan.notebook.derivations.doubts
    binder = steps.binder(name, steps.now)
    if not (binder and isinstance(binder.node, DEFINITIONS)):
        return False
    for node in binder.node.body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        call = node.value if isinstance(node, ast.Expr) else None
        if not isinstance(call, ast.Call) or not (seeded := doubts.seeded_by(call, steps.now)):
            return False
        if generator in seeded:
            return True
    return False


def generators_that_go_on(plan: ScriptPlan, name: str) -> list[str]:
    """Return the global generators that the notebook has seeded, and the function may draw from."""
    notebook, used = plan.notebook, packages_used(plan)
    others = {each for each in used - sys.stdlib_module_names if not is_local(each)}
    words = {word for word in notebook.reach.words if re.search("rand|sample|shuffle|choice", word)}
    sources = {source.module for _, source in plan.imports}
    may_draw = {
        "random": "random" in used or others - _NEVER_DRAWING - {"torch", "scipy", "sklearn"},
        "numpy": words or "numpy.random" in sources or others - _NEVER_DRAWING - {"torch"},
        "torch": others - _NEVER_DRAWING - {"scipy", "sklearn", "matplotlib"},
    }
    return [
        generator
        for generator in GENERATORS
        if generator in sys.modules
        and may_draw[generator]
        and (generator == "random" or used & (others | {"numpy"}))
        and notebook.derivations.since_seeding(generator, notebook.steps.now)
        and not _is_seeded_first(plan, generator, name)
    ]


def add_seeds(plan: ScriptPlan, generators: list[str]) -> None:
    """Add the statement that seeded a generator, if nothing seems to have drawn from it since."""
    derivations = plan.notebook.derivations
    if derivations.may_run:
        for generator in generators:
            seeder, *draws = derivations.since_seeding(generator, plan.notebook.steps.now)
            if not (draws or derivations.random_use_of(seeder).draws or seeder.own.binds):
                derivation = Derivation()
                derivations.add_if_possible(derivation, seeder, Effort.USUAL)
                plan.take(derivation)
    plan.settle()
