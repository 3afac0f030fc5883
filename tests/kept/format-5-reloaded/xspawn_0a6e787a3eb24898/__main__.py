"""Run as `python -m NAME ARGS...` or `torchrun -m NAME ARGS...`, this calls summary(*ARGS)."""

__import__("importlib").import_module("xspawn._kept").run(__package__, name='summary')
