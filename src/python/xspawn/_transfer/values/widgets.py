"""Widgets, which go like any other object, apart from the comm that ties each to the front end.

Read against ipywidgets 8.1 and comm 0.2.
"""

import importlib
from typing import TYPE_CHECKING

from xspawn._stored import stored
from xspawn._transfer.values import reducers
from xspawn._transfer.values.reducers import Reduced

if TYPE_CHECKING:
    from comm.base_comm import BaseComm


@stored
def _same_comm(target: str, comm_id: str) -> object:
    """Return a comm that sends to the notebook's widget, but neither opens nor closes it."""
    comm = importlib.import_module("comm").create_comm(target, comm_id=comm_id, primary=False)
    comm._closed = True
    return comm


def _reduce_comm(comm: "BaseComm") -> Reduced:
    return _same_comm, (comm.target_name, comm.comm_id)


reducers.register("comm.base_comm.BaseComm", _reduce_comm)
reducers.remarks[_same_comm] = lambda *_: "a widget arrives with its present values"
