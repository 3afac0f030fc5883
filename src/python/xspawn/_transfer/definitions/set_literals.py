"""The order of the set literals in a function's code, which `marshal` would change."""

import marshal
import types
from collections.abc import Iterator

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.values import reducers


def _sets_in(code: types.CodeType) -> Iterator[frozenset[object]]:
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _sets_in(constant)
        elif type(constant) is frozenset:
            yield constant


@stored
def _load_code(marshalled: bytes, layouts: list[bytes]) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    for members, layout in zip(_sets_in(code), layouts, strict=True):
        _core.lay_out_set(members, layout)
    return code


def pack_code(code: types.CodeType) -> object:
    """Return what unpickles as the marshalled code, or as the code itself if that has sets."""
    marshalled, layouts = marshal.dumps(code), list(map(_core.set_layout, _sets_in(code)))
    return reducers.Ready((_load_code, (marshalled, layouts))) if layouts else marshalled
