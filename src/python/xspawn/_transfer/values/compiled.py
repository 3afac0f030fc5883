"""The objects with native handles that numba and torch make from the notebook's code and data.

Read against numba 0.68 and torch 2.13.
"""

import importlib
import inspect
import sys
import types
import weakref
from typing import Any

from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.model import classes
from xspawn._transfer.values import reducers
from xspawn._transfer.values.reducers import Reduced


@stored
def _new_typed(name: str, types: tuple[object, ...]) -> object:
    """Make an empty numba Dict or List. `types` is empty if the original had no type yet."""
    container = getattr(importlib.import_module("numba.typed"), name)
    if not types:
        return container()
    return container.empty(*types) if name == "Dict" else container.empty_list(*types)


def _reduce_typed_dict(mapping: Any) -> Reduced:
    form = mapping._dict_type
    types = (form.key_type, form.value_type) if form else ()
    return _new_typed, ("Dict", types), None, None, iter(list(mapping.items()))


def _reduce_typed_list(items: Any) -> Reduced:
    types = (items._list_type.item_type,) if items._list_type else ()
    return _new_typed, ("List", types), None, iter(list(items))


_jitclasses = weakref.WeakValueDictionary[type, type]()


@stored
def _new_jitclass(plain: type, fields: list[tuple[str, object]]) -> type:
    """Compile a plain class with numba, once for each class."""
    if (made := _jitclasses.get(plain)) is None:
        made = importlib.import_module("numba.experimental").jitclass(plain, fields)
        _jitclasses[plain] = made
    return made


new_jitclass = _new_jitclass


def reduce_jitclass(cls: Any) -> Reduced | None:
    if type(cls).__name__ != "JitClassType":
        return None
    return _new_jitclass, (cls.__bases__[0], list(cls.class_type.struct.items()))


@stored
def _new_jit_instance(cls: Any, fields: dict[str, object]) -> object:
    """Make an instance of a jitclass without its constructor, which has run in the notebook."""
    numba, methods = sys.modules["numba"], cls.class_type.jit_methods
    constructor, methods["__init__"] = methods["__init__"], numba.njit(lambda self: None)
    try:
        made = numba.njit(lambda: cls())()
    finally:
        methods["__init__"] = constructor
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def _reduce_jit_instance(box: Any) -> Reduced:
    form = box._numba_type_.class_type
    made = (each for each in classes.all_classes() if type(each).__name__ == "JitClassType")
    [cls] = (each for each in made if vars(each).get("class_type") is form)
    return _new_jit_instance, (cls, {name: getattr(box, name) for name in form.struct})


@stored
def _new_operator(
    name: str, schema: str, function: object, tags: list[str], kernels: dict[str | None, object]
) -> object:
    """Define a custom torch operator, unless this process has defined it from the same function."""
    library = importlib.import_module("torch._library.custom_ops")
    known = library.OPDEFS.get(name)
    if known is not None and known._init_fn is function:
        return known
    args = [*name.split("::"), schema, function]
    if tags:  # Older versions of torch take no such argument.
        args.append([getattr(sys.modules["torch"].Tag, tag) for tag in tags])
    made = library.CustomOpDef(*args)
    for device, kernel in kernels.items():
        made.register_kernel(device)(kernel)
    return made


def _reduce_operator(operator: Any) -> Reduced:
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
        for device, wrapper in operator._backend_fns.items()
    }
    tags = [tag.name for tag in getattr(operator, "_tags", ())]
    names = "_abstract_fn", "_setup_context_fn", "_backward_fn"
    made = operator._qualname, operator._schema, operator._init_fn, tags, kernels
    return reducers.with_attributes(_new_operator, made, {n: getattr(operator, n) for n in names})


def users_operators(library: types.ModuleType) -> list[object]:
    """List the user's custom operators.

    They travel as a setting, because `torch.ops` leads to them without any of the notebook's names.
    """
    operators = list(library.OPDEFS.values())
    return [each for each in operators if imports.is_users_module(each._init_fn.__module__)]


def _reduce_module(module: object) -> Reduced | None:
    """Reduce a parametrized module, which refuses pickle only because its class is generated."""
    is_parametrized = "parametrizations" in vars(module).get("_modules", ())
    return reducers.by_attributes(module) if is_parametrized else None


reducers.register("numba.typed.typeddict.Dict", _reduce_typed_dict)
reducers.register("numba.typed.typedlist.List", _reduce_typed_list)
reducers.register("_box.Box", _reduce_jit_instance)
reducers.register("torch._library.custom_ops.CustomOpDef", _reduce_operator)
reducers.register("torch.nn.modules.module.Module", _reduce_module)
