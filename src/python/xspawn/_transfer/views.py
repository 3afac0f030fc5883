"""Small views of large arrays.

Such a view goes as a copy of what it shows, unless the worker can also see the same memory another
way: then both go as views of the whole, so that a write through one shows in the other.
"""


class Views:
    def __init__(self) -> None:
        self._first: dict[int, int] = {}  # By the address of a base, that of its first viewer.
        self._copied: set[int] = set()
        self._joined: set[int] = set()
        self.found_too_late = False

    def sees_whole(self, view: object, base: object, is_small: bool) -> bool:
        """Note that `view`, which may be the base itself, is being sent. Say if the base must go."""
        key = id(base)
        if self._first.setdefault(key, id(view)) != id(view):
            self._joined.add(key)
            self.found_too_late |= key in self._copied
            self._copied.discard(key)
        if is_small and key not in self._joined:
            self._copied.add(key)
            return False
        return True


current = Views()  # That of the shipper which is packing.
