"""The local module that the package beside this file imports."""

import weakref

BY_NAME = weakref.WeakValueDictionary()
