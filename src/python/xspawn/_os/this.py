"""`system`, which is posix.py or windows.py. The two modules have the same names."""

import sys

if sys.platform == "win32":
    from xspawn._os import windows as system
else:
    from xspawn._os import posix as system

__all__ = ["system"]
