"""Where interpreter.cpp enters the kernel's Python. It is installed as xspawn._shell."""

from xspawn._kernel.app import start

__all__ = ["start"]
