"""What a script has in place of xspawn, where that is missing."""

import ast

from xspawn._notebook.scripts.header import Header
from xspawn._notebook.scripts.plan import Plan

_FUNCTIONS = {"report": ("**numbers", "None"), "stopping": ("", "False")}


def _refuse_others(plan: Plan, name: str, member: str) -> None:
    for step in plan.steps:
        used = {member} if member and name in step.own.loads | step.deferred else set()
        for node in ast.walk(step.node) if not member else ():
            if type(node) is ast.Attribute and getattr(node.value, "id", "") == name:
                used.add(node.attr)
        if others := used - _FUNCTIONS.keys():
            why = f"it uses xspawn.{min(others)}, which a script lacks"
            raise plan.refuse(min(step.binds, default=name), why)


def guarded_import(plan: Plan, header: Header, name: str, member: str) -> str:
    """`name` is what the notebook calls the package, or that member of it."""
    _refuse_others(plan, name, member)
    line = f"from xspawn import {member}" if member else "import xspawn"
    line += f" as {name}" * (name != (member or "xspawn"))
    if member:
        instead = "\n    def {}({}):\n        return {}".format(name, *_FUNCTIONS[member])
    else:
        fields = (f"{key}={f'lambda {a}'.strip()}: {b}" for key, (a, b) in _FUNCTIONS.items())
        instead = f"    {name} = {header.name_of('types', 'SimpleNamespace')}({', '.join(fields)})"
    return f"try:\n    {line}\nexcept ImportError:\n{instead}"
