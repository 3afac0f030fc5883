"""Objects inside modules whose content the tracker cannot see, such as arrays and iterators.

To learn whether a large one has changed, the tracker would have to read it when its module is
imported. So such an object counts as changed, and is read only when work is handed over.
"""

import ast
import collections
import io
import itertools
import pickle
import random
import sys
import weakref
from typing import Any

from xspawn import _core
from xspawn._transfer.model import classes, paths
from xspawn._transfer.values import reducers

# This has, by id, the generators of the `random` module that were last given a seed or a state.
_seeded: dict[int, weakref.ref[random.Random]] = {}


def note_seeding(generator: random.Random, is_seeded: bool) -> None:
    """Record whether a `random.Random` was seeded, which it does not remember itself."""
    address, known = id(generator), _seeded
    if not is_seeded:
        known.pop(address, None)
    elif address not in known:
        known[address] = weakref.ref(generator, lambda _: known.pop(address, None))


def _class_names(obj: object) -> set[str]:
    return {f"{base.__module__}.{base.__qualname__}" for base in type(obj).__mro__}


def is_seeded_by_the_system(bits: Any) -> bool:
    """Tell whether a numpy bit generator was made without a seed.

    numpy then draws 128 bits of entropy, and a user's seed is far shorter.
    """
    entropy = getattr(bits._seed_seq, "entropy", None)
    return type(entropy) is int and entropy >> 96 != 0


def is_stuck_iterator(obj: object) -> bool:
    """Tell whether an opaque object is an iterator that cannot be sent, such as a generator."""
    if not _core.is_native_iterator(obj) or type(obj) is itertools.count:
        return False
    try:
        obj.__reduce__()
    except (TypeError, RuntimeError, DeprecationWarning):
        return True
    return False


def content_of(obj: Any, has_surely_changed: bool = False) -> tuple[str, tuple[object, ...]] | None:
    """Return a place's `how` and content for an object, or None if workers keep their own."""
    names = _class_names(obj)
    if "_random.Random" in names:
        return ("whole", (obj,)) if id(obj) in _seeded else None
    if "numpy.random._generator.Generator" in names:
        return None if is_seeded_by_the_system(obj.bit_generator) else ("whole", (obj,))
    if "numpy.random.mtrand.RandomState" in names:
        return None if is_seeded_by_the_system(obj._bit_generator) else ("whole", (obj,))
    if "torch._C.Generator" in names:
        is_own = obj.device.type == "cpu" and obj.initial_seed() < 2**32
        return ("whole", (obj,)) if is_own else None
    if isinstance(obj, io.IOBase) and obj.closed:
        return None
    if type(obj) is itertools.count:
        return "count", (repr(obj),)  # Python 3.14 cannot pickle one.
    if "numpy.ndarray" in names:
        # A read-only array counts as a constant, unless its own memory is known to have changed.
        is_constant = not obj.flags.writeable and not (has_surely_changed and obj.base is None)
        # A mapped file is the same in every process.
        is_mapped = type(_memory_behind(obj)).__name__ == "mmap"
        return None if is_mapped or is_constant else ("whole", (obj,))
    return "whole", (obj,)


def _memory_behind(array: Any) -> object:
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _is_shared(array: Any) -> bool:
    """Tell whether an array lies in memory that other processes see too."""
    if array.base is None:
        return False
    address, _ = array.__array_interface__["data"]
    return any(each["start"] <= address < each["end"] for each in _core.shared_regions())


def _position_of(text: str) -> tuple[float, float]:
    """Read a counter's next number and its step from its repr."""
    start, _, step = text.removeprefix("count(").removesuffix(")").partition(",")
    return ast.literal_eval(start), ast.literal_eval(step.strip() or "1")


def advance(counter: "itertools.count[float]", text: str) -> None:
    """Advance a counter to the owner's, whose repr is `text`. One that is ahead stays there."""
    (now, step), (wanted, _) = _position_of(repr(counter)), _position_of(text)
    if step:
        steps = max(round((wanted - now) / step), 0)
        collections.deque(itertools.islice(counter, steps), maxlen=0)


def refill(holder: Any, members: Any) -> None:
    """Replace the content of a list, deque, set or dict, without a subclass's hooks."""
    cls = type(holder)
    classes.native(cls, "clear")(holder)
    if issubclass(cls, dict):
        for key, value in members.items():
            paths.write(holder, "item", key, value)
    else:
        classes.native(cls, "update" if issubclass(cls, set) else "extend")(holder, members)


def put_whole(old: Any, new: Any) -> bool:
    """Give an object the state of another, in place. Return False where that cannot be done."""
    names = _class_names(old)
    if "numpy.random._generator.Generator" in names:
        old.bit_generator.state = new.bit_generator.state
    elif "numpy.random.mtrand.RandomState" in names or "torch._C.Generator" in names:
        old.set_state(new.get_state())
    elif "_random.Random" in names:
        old.setstate(new.getstate())
    elif "torch.Tensor" in names:
        old.data = new.data
        if "torch.nn.parameter.UninitializedTensorMixin" in names:
            old.__class__ = type(new)  # A lazy layer does the same at its first call.
    elif "numpy.ndarray" in names:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        if _is_shared(old) and _is_shared(new):
            return True  # To copy would undo what another process is writing there just now.
        # A subclass may refuse an assignment, or convert it.
        base = sys.modules["numpy"].ndarray
        if not old.flags.writeable:
            old.flags.writeable = True
        base.view(old, base)[...] = base.view(new, base)
        if not new.flags.writeable:
            old.flags.writeable = False
        if attributes := classes.own_attributes(new):
            classes.own_attributes(old).update(attributes)
    elif "array.array" in names or "builtins.bytearray" in names:
        old[:] = new
    elif isinstance(old, list | dict | set | collections.deque):
        refill(old, new)
    elif "_queue.SimpleQueue" in names:
        reducers.refill_queue(old, reducers.waiting_in(new))
    elif _core.is_native_iterator(old):
        return False
    elif "torch.jit._script.RecursiveScriptModule" in names:
        attributes = dict(vars(new))
        vars(old).clear()  # These include the native methods that it has looked up.
        vars(old).update(attributes)
    elif hasattr(old, "__setstate__"):
        old.__setstate__(new.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2])
    elif type(old) is type(new) and classes.own_attributes(new):
        classes.own_attributes(old).clear()
        classes.own_attributes(old).update(classes.own_attributes(new))
    else:
        return False
    return True
