"""The hooks in IPython, and the magics: `_notebook/`.

The name `notebook` would hide Jupyter's package, since tests/ is on the import path.
"""
