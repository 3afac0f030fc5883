"""The refusal of a map that would fail for every item, because a value cannot be sent."""

import dis
import types
from collections.abc import Iterator, Mapping

from xspawn._errors import NotSent
from xspawn._ranks.call import SendableCall
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.model import registry, unsendable
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.model.origin import subject_of
from xspawn._transfer.modules import initializers


def _globals_only_read(function: types.FunctionType) -> set[str]:
    steps = [step for step in dis.get_instructions(function) if "GLOBAL" in step.opname]
    bound = {step.argval for step in steps if step.opname != "LOAD_GLOBAL"}
    return {step.argval for step in steps} - bound


def _used_outright(function: object) -> Iterator[Key]:
    """Yield the free variables and the globals that the function's own code reads."""
    record = registry.find(function)
    if type(function) is not types.FunctionType or record is None:
        return
    yield from ((variable.uid, "content") for variable in record.variables)
    # An initializer may bind a global in the worker.
    if (scope := registry.find(function.__globals__)) and not initializers.registered:
        yield from ((scope.uid, name) for name in sorted(_globals_only_read(function)))


def require(call: SendableCall, bindings: Mapping[Key, PackedValue]) -> None:
    """Raise NotSent if the function, or a value that its own code reads, cannot be sent at all.

    A value that only a helper function uses, or of which only a part cannot be sent, fails later,
    where it is used.
    """
    own = call.uid, "fn"
    for key in (own, *_used_outright(call.function)):
        packed = bindings.get(key)
        if packed and packed.problems and (packed.is_unsent or key == own):
            holds, why = packed.problems[0]
            uid, name = key
            subject = "it" if key == own else subject_of(registry.by_uid[uid], name)
            raise NotSent(
                f"the map's function cannot be sent to its workers: {subject} holds a {holds} "
                f"({why}). {unsendable.cure_for(holds, why)}"
            )
