"""The choice of `system`, which is posix.py or windows.py. Both have the same names."""

import sys

if sys.platform == "win32":
    from xspawn._os import windows as system
else:
    from xspawn._os import posix as system

__all__ = ["system"]
