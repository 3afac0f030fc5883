"""The stand-in for a value that could not be sent. It fails when used, and says why."""

import traceback
import weakref
from collections.abc import Iterator
from typing import NoReturn

from xspawn._base import weak
from xspawn._errors import NotSent
from xspawn._stored import stored
from xspawn._transfer.model import moments

_CURES = {
    "class": "Move its definition to a .py file beside the notebook, and import it from there.",
    "generator": "Turn it into a list first, or make it inside the worker.",
    "module": "Import it inside the function, or make it importable for the worker.",
    "Pool": "A worker cannot use the notebook's pool; let it make its own.",
    "ProcessPoolExecutor": "A worker cannot use the notebook's executor; let it make its own.",
}
_USUAL_CURE = "Create it inside the worker instead: in the function, or in a pool's initializer."


def is_torn(why: str) -> bool:
    """Tell whether an error's text says that a container changed while it was being pickled."""
    return "during iteration" in why


def cure_for(type_name: str, why: str) -> str:
    """Return the advice for a value of this type that could not be sent for this reason."""
    if is_torn(why) and moments.users_threads():
        return "Another thread was changing it. Stop that thread first, or send a copy."
    return _CURES.get(type_name.rpartition(".")[2], _USUAL_CURE)


def type_name(obj: object) -> str:
    """Name an object's type for a message."""
    if issubclass(cls := type(obj), type):
        return "class"
    plain = cls.__module__ in ("builtins", "__main__")
    return cls.__qualname__ if plain else f"{cls.__module__}.{cls.__qualname__}"


def message(subject: str, holds: str, why: str) -> str:
    """Say that a binding could not be sent, why, and what to do about it.

    `subject` is the binding's title with its cell, and `holds` is the name of the type at fault.
    """
    fact = f"{subject} holds a {holds}, which could not be sent to this worker ({why})."
    return f"{fact} {cure_for(holds, why)}"


@stored
class Unsendable:
    """A stand-in that raises NotSent at any use. The loop below adds its special methods."""

    __slots__ = ("__weakref__", "_message")

    def __init__(self, text: str) -> None:
        object.__setattr__(self, "_message", text)
        _alive[id(self)] = self

    def __getattribute__(self, name: str) -> object:
        if name == "__reduce_ex__":
            return object.__getattribute__(self, name)
        # Libraries probe every object that they meet for special attributes, which is no use of it.
        if name.startswith("__") and name not in ("__class__", "__array_struct__"):
            raise AttributeError(message_of(self))
        raise NotSent(message_of(self))

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<not sent: {message_of(self)}>"


_alive = weakref.WeakValueDictionary[int, Unsendable]()


def message_of(stand_in: Unsendable) -> str:
    """Return the text of the error that a stand-in raises."""
    text: str = object.__getattribute__(stand_in, "_message")
    return text


def _named_in_frames(error: BaseException) -> Iterator[object]:
    """List the variables of the code that an exception has left, from the innermost frame."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        yield from list(frame.f_locals.values())
        yield from map(frame.f_globals.get, frame.f_code.co_names)


def as_not_sent(error: BaseException) -> BaseException:
    """Return NotSent if an exception complains of a stand-in, and else that exception.

    Native code checks the type of an argument without calling it, and so raises its own error.
    """
    if not _alive or isinstance(error, NotSent):
        return error
    text = " ".join(each for each in error.args if type(each) is str)
    messages = [message_of(each) for each in weak.values(_alive)]
    found = [each for each in messages if each in text]
    if not found and Unsendable.__name__ in text:
        named = [message_of(each) for each in _named_in_frames(error) if type(each) is Unsendable]
        found = named or messages
    if not found:
        return error
    ours = NotSent("\n".join(list(dict.fromkeys(found))[:3]))
    ours.__cause__ = error
    return ours.with_traceback(error.__traceback__)


def _fail(self: Unsendable, *args: object, **kwargs: object) -> NoReturn:
    raise NotSent(message_of(self))


_BINARY = [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "divmod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]
_REFLECTED = [f"r{name}" for name in _BINARY]
_OTHER = [
    "setattr",
    "delattr",
    "call",
    "bool",
    "len",
    "iter",
    "next",
    "reversed",
    "contains",
    "getitem",
    "setitem",
    "delitem",
    "enter",
    "exit",
    "aenter",
    "aexit",
    "await",
    "aiter",
    "anext",
    "str",
    "bytes",
    "format",
    "int",
    "float",
    "complex",
    "index",
    "round",
    "neg",
    "pos",
    "abs",
    "invert",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "fspath",
    "buffer",
    "reduce_ex",
    "copy",
    "deepcopy",
]
for _name in (*_BINARY, *_REFLECTED, *_OTHER):
    setattr(Unsendable, f"__{_name}__", _fail)
