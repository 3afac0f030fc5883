"""What a script needs besides values: libraries' settings, variables and random generators."""

import ast
import os
import re
import sys

from xspawn._base import imports
from xspawn._errors import NotExported
from xspawn._notebook.scripts.log import GENERATORS
from xspawn._notebook.scripts.plan import Plan
from xspawn._notebook.scripts.steps import Step, Unknown
from xspawn._transfer.state import intent
from xspawn._transfer.state.statements import chain_of

# Any code may be affected by what is set in these.
_EVERYWHERE = {"warnings", "sys", "copyreg", "codecs", "locale", "builtins", "abc"}
_DRAWING = {
    "random": set[str](),
    "numpy": {"sklearn", "scipy"},
    "torch": {"torch", "transformers", "lightning", "pytorch_lightning"},
}


def modules_used(plan: Plan) -> set[str]:
    named = {plan.past.imported_as(name, plan.past.now) for name in plan.ways}
    named |= plan.found.own_modules | plan.found.imports | {*plan.imports.values()}
    named.update(module for each in plan.saved.values() for module in each.modules)
    named.update(package for step in plan.steps for package in plan.judge.packages(step))
    packages = [*{re.split("[.:]", name)[0] for name in named if name} - {"__main__", ""}]
    for package in packages:
        if imports.is_local(module := sys.modules.get(package)):
            homes = (intent.home_of(each).partition(".")[0] for each in list(vars(module).values()))
            packages += {*homes} - {*packages, "__main__", "builtins"}
    return {*packages}


def shape_of(step: Step) -> str:
    """The same for two runs of a statement of which the user has changed a value."""
    node = step.node
    if step.own.binds:
        return f"{type(node).__name__} {sorted(step.own.binds)}"
    match node:
        case ast.Assign(targets=targets):
            return " = ".join(map(ast.unparse, targets))
        case ast.Expr(ast.Call(callee, args, keywords)):
            keys = [ast.unparse(each) for each in args[:-1]] + [str(each.arg) for each in keywords]
            return f"{ast.unparse(callee)}({keys})"
    return ast.unparse(node)


def _is_replaced(step: Step, later: Step) -> bool:
    is_setter = type(step.node) is ast.Assign or any(
        re.match("set|use$", chain_of(call.func).name) for call in step.own.calls[:1]
    )
    return is_setter and shape_of(step) == shape_of(later) and not step.own.binds


def add_settings(plan: Plan) -> dict[Step, set[str]]:
    """Returns them, each with the packages that it sets up."""
    used = modules_used(plan) | _EVERYWHERE
    sites: dict[tuple[str, int], set[str]] = {}
    for title, site in plan.notebook.watch.ledger.listing():
        sites.setdefault((site.cell, site.line), set()).add(re.split(r"[.\[ ]", title)[0])
    found: dict[Step, set[str]] = {}
    for step in plan.past.all:
        above = plan.notebook.lines_above.get(step.ran.file, 0)
        lines = range(step.node.lineno + above, (step.node.end_lineno or 0) + above + 1)
        packages = set().union(*(sites.get((step.ran.cell, line), ()) for line in lines))
        if step.own.calls or step.own.writes:
            packages |= step.ran.sets_up - {"builtins"}  # How figures are shown is kept there.
        is_seeding = len(step.own.calls) == 1 and plan.judge.seeds(step) and not step.runs
        # Before xspawn was loaded, or in a magic, it is known only from its text.
        if not step.ran.file and type(step.node) in (ast.Expr, ast.Assign) and not step.own.binds:
            callees = [chain_of(call.func).name for call in step.own.calls[:1]]
            if step.own.writes or any(map(intent.is_verb, callees)):
                packages |= plan.judge.packages(step) - {"os", "sys"}
        if (
            packages & used
            and not is_seeding
            and not step.is_import
            and "get_ipython" not in step.own.loads
        ):
            found[step] = packages & used
    for step, packages in list(found.items()):
        later = next(
            (each for each in found if each.index > step.index and _is_replaced(step, each)), None
        )
        between = [
            s for s in plan.steps if later and step.index < s.index < later.index and s.own.calls
        ]
        if later and not any(plan.judge.packages(each) & packages for each in between):
            del found[step]
            continue
        try:
            plan.take(plan.follow([step], is_strict=False))
        except Unknown as unknown:
            text = f"what {step.place} has set in {min(packages)} cannot be exported: {unknown}."
            raise NotExported(text) from None
    plan.finish()
    return found


def imports_for_their_effect(plan: Plan) -> list[str]:
    """Those that the notebook has made, that set up a library which the script uses, and that none
    of the script's own imports brings with it."""
    used, effects = modules_used(plan), plan.notebook.watch.tracking.effects
    found = []
    for module in plan.notebook.imports:
        package = module.partition(".")[0]
        changed = {
            p for name, each in effects.items() if name.partition(".")[0] == package for p in each
        }
        is_local = imports.is_local(sys.modules.get(module))
        changed -= set() if is_local else sys.stdlib_module_names
        if module in sys.modules and package not in used | {"xspawn"} and changed & used:
            found.append(module)
    return found


def variables_set(plan: Plan) -> dict[str, str]:
    """Those of the environment that a cell names, and that have changed since the start."""
    before, texts = (
        plan.notebook.log.first_variables,
        {each.source for each in plan.notebook.log.entries},
    )
    earlier = {each.source for each in plan.notebook.log.entries if not each.file}
    found = {}
    for name, value in os.environ.items():
        pattern = rf"""['"(]{re.escape(name)}\b"""
        is_changed = before.get(name) != value and any(re.search(pattern, text) for text in texts)
        if is_changed or any(re.search(rf"{pattern}.\] *=[^=]", text) for text in earlier):
            found[name] = value
    return found


def add_generators(plan: Plan) -> list[str]:
    """A function that draws goes on from the notebook's state. Returns the generators whose state
    must be saved, since the script's statements do not lead to it."""
    used, now, saved = modules_used(plan), plan.past.now, []
    units = [each for step in plan.steps for each in step.own.functions]
    reseeded = set().union(
        *(plan.judge.seeded_by(call, now) for each in units for call in each.calls)
    )
    words = plan.found.attributes | plan.found.named
    for generator in GENERATORS:
        may_draw = _DRAWING[generator] & used or {
            "random": "random" in used,
            "numpy": {"numpy", "pandas"} & used and {"random", "sample"} & words,
        }.get(generator)
        seeders = {step for step in plan.past.all if generator in plan.judge.seeds(step)}
        if not may_draw or not seeders or generator in reseeded:
            continue
        try:
            chain = plan.follow_generator(generator)
        except Unknown:
            chain = None
        if chain and all(
            step in seeders or step.is_import or step.is_definition for step in chain.steps
        ):
            plan.take(chain)
        else:
            saved.append(generator)
    plan.finish()
    return saved
