"""A guess at whether code may call `xspawn.stopping`, for the time before its first call.

A wrong yes only makes the stop button wait for a second press.
"""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import cast


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def may_ask(code: CodeType, scope: dict[str, object]) -> bool:
    """Tell whether the code, or a function or class that it reaches, names `xspawn.stopping`.

    Only definitions of the code's own module, whose globals are `scope`, are searched.
    """
    package = sys.modules["xspawn"]
    waiting, seen = [code], {code}
    while waiting:
        names = set(_names_in(waiting.pop()))
        if {"xspawn", "stopping"} <= names:  # The code may import xspawn itself.
            return True
        for value in [scope[name] for name in names if name in scope]:
            if value is package.stopping or (value is package and "stopping" in names):
                return True
            if issubclass(type(value), ModuleType):
                continue
            cls = cast(type, value) if issubclass(type(value), type) else type(value)
            methods = [each for base in cls.__mro__ for each in vars(base).values()]
            for function in (value, *methods):
                is_own = type(function) is FunctionType and function.__globals__ is scope
                if is_own and function.__code__ not in seen:
                    seen.add(function.__code__)
                    waiting.append(function.__code__)
    return False
