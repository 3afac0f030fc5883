"""Carrying definitions, values and modules' state to workers: `_transfer/`."""
