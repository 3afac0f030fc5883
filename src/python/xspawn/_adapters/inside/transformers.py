"""The transformers adapter: a Trainer in a notebook's worker shows its table in the cell.

Read against transformers 5.17.
"""

from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import assign


@needs("is_in_notebook")
def adapt(import_utils: ModuleType) -> None:
    if roles.is_for_notebook():
        assign(import_utils, "is_in_notebook", lambda: True)
