"""Exported scripts: `_notebook/scripts/`."""
