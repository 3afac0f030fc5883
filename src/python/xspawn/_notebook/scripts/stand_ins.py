"""The code that a script has in place of xspawn, for machines that lack it."""

import ast

from xspawn._notebook.scripts.doubts import STAND_INS
from xspawn._notebook.scripts.header import Header, Import
from xspawn._notebook.scripts.plan import ScriptPlan
from xspawn._notebook.scripts.reach import global_


def _refuse_others(plan: ScriptPlan, source: Import) -> None:
    """Raise NotExported if a step uses a part of xspawn for which there is no stand-in."""
    for step in plan.steps:
        if source.member:
            used = {source.member} if source.alias in step.own.loads | step.deferred else set()
        else:
            attributes = (node for node in ast.walk(step.node) if isinstance(node, ast.Attribute))
            used = {
                each.attr for each in attributes if getattr(each.value, "id", "") == source.alias
            }
        if others := used - STAND_INS.keys():
            why = f"it uses xspawn.{min(others)}, which a script lacks"
            raise plan.notebook.refuse(global_(min(step.binds, default=source.alias)), why)


def guarded_import(plan: ScriptPlan, header: Header, source: Import) -> str:
    """Return an import of xspawn, or of a member of it, that also works without xspawn."""
    _refuse_others(plan, source)
    name, member = source.alias, source.member
    line = f"from xspawn import {member}" if member else "import xspawn"
    if name != (member or "xspawn"):
        line += f" as {name}"
    if member:
        stand_in = STAND_INS[member]
        instead = f"\n    def {name}({stand_in.parameters}):\n        return {stand_in.result}"
    else:
        fields = "report=lambda **numbers: None, stopping=lambda: False"
        if plan.notebook.initializers:
            fields = f"\n        {fields}, initializer=lambda fn: fn\n    "
        instead = f"    {name} = {header.name_of('types', 'SimpleNamespace')}({fields})"
    return f"try:\n    {line}\nexcept ImportError:\n{instead}"
