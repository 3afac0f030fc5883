"""transformers: a Trainer in a notebook's worker shows its table there. Read against 5.17."""

from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import assign


@needs("is_in_notebook")
def adapt(import_utils: Any) -> None:
    if roles.is_for_notebook():
        assign(import_utils, "is_in_notebook", lambda: True)
