"""The stand-in for a value that could not be sent. It fails when used, and says why."""

from typing import Any, NoReturn

from xspawn._errors import NotSent
from xspawn._stored import stored

_CURES = {
    "class": "Move its definition to a .py file beside the notebook, and import it from there.",
    "generator": "Turn it into a list first, or make it inside the worker.",
    "module": "Import it inside the function, or make it importable for the worker.",
    "Pool": "A worker cannot use the notebook's pool; let it make its own.",
    "ProcessPoolExecutor": "A worker cannot use the notebook's executor; let it make its own.",
}
_USUAL_CURE = "Create it inside the worker instead: in the function, or in a pool's initializer."


def is_torn(why: str) -> bool:
    return "during iteration" in why


def cure_for(type_name: str, why: str) -> str:
    if is_torn(why):
        return "Another thread was changing it. Stop that thread first, or send a copy."
    return _CURES.get(type_name.rpartition(".")[2], _USUAL_CURE)


def type_name(obj: object) -> str:
    if issubclass(cls := type(obj), type):
        return "class"
    plain = cls.__module__ in ("builtins", "__main__")
    return cls.__qualname__ if plain else f"{cls.__module__}.{cls.__qualname__}"


def message(subject: str, holds: str, why: str) -> str:
    """`subject` is a binding's title with its cell; `holds` is the name of a type."""
    fact = f"{subject} holds a {holds}, which could not be sent to this worker ({why})."
    return f"{fact} {cure_for(holds, why)}"


@stored
class Unsendable:
    __slots__ = ("__weakref__", "_message")

    def __init__(self, text: str) -> None:
        object.__setattr__(self, "_message", text)

    def __getattribute__(self, name: str) -> Any:
        if name == "__reduce_ex__":
            return object.__getattribute__(self, name)
        # Libraries probe every object that they meet for such hooks.
        if name.startswith("__") and name not in ("__class__", "__array_struct__"):
            raise AttributeError(message_of(self))
        raise NotSent(message_of(self))

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<not sent: {message_of(self)}>"


def message_of(stand_in: Unsendable) -> str:
    text: str = object.__getattribute__(stand_in, "_message")
    return text


def _fail(self: Unsendable, *args: object, **kwargs: object) -> NoReturn:
    raise NotSent(message_of(self))


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER = (
    "setattr delattr call bool len iter next reversed contains getitem setitem delitem enter exit "
    "aenter aexit await aiter anext str bytes format int float complex index round neg pos abs "
    "invert eq ne lt le gt ge fspath reduce_ex copy deepcopy"
)
for _name in f"{_BINARY} r{_BINARY.replace(' ', ' r')} {_OTHER}".split():
    setattr(Unsendable, f"__{_name}__", _fail)
