"""This system's base class for workers: multiprocessing's Popen without its way of starting."""

import sys

if sys.platform == "win32":
    from xspawn._os.windows_child import Child
else:
    from xspawn._os.posix_child import Child

__all__ = ["Child"]
