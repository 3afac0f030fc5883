"""Extracted from a notebook by xspawn. The definitions' text is in source.py."""

__import__("importlib").import_module("xspawn._kept").load(
    globals(), python=(3, 12), entry='0c8c9bbbe18b.1', name='summary'
)
