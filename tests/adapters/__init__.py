"""The patched libraries: `_adapters/`."""
