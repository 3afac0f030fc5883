"""Import hooks, and the tests that tell installed modules from the user's own."""

import functools
import importlib.util
import os
import site
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from os.path import isabs, normcase
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.abc import Loader

Hook = Callable[[ModuleType], None]

_hooks: dict[str, dict[object, Hook]] = {}
# This maps the user's modules to the files in which the notebook found them. The current working
# folder and sys.path may no longer lead there.
locations: dict[str, str] = {}
# This numbers modules in the order in which their imports began. sys.modules has the order in which
# they ended.
sought: dict[str, int] = {}


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    # Windows keeps native modules apart, and lists the prefix, which may be the user's project.
    folders = [os.path.join(sys.base_exec_prefix, "DLLs"), *{*folders} - {sys.prefix}]
    return tuple(normcase(folder) + os.sep for folder in folders)


def file_of(module: object) -> str | None:
    """Return a module's `__file__`, or None if it has none."""
    # `getattr` would make a lazy module load itself.
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) else None


def is_local_file(path: str | None) -> bool:
    """Tell whether an absolute path lies outside the standard library and installed packages."""
    if path is None or path.startswith(_library_folders()):  # Most paths need no further look.
        return False
    if not isabs(path) or (path := normcase(path)).startswith(_library_folders()):
        return False
    # A cluster's environment modules and layered environments add more such folders to sys.path.
    return not {"site-packages", "dist-packages"} & {*path.split(os.sep)}


def is_local(module: object) -> bool:
    return is_local_file(file_of(module))


def is_users(scope: dict[str, object]) -> bool:
    """Tell whether these are the globals of the notebook or of a local module."""
    if scope.get("__name__") == "__main__":
        return scope is vars(sys.modules["__main__"]) or "__file__" not in scope
    return isinstance(path := scope.get("__file__"), str) and is_local_file(path)


def is_users_module(name: str) -> bool:
    return name == "__main__" or is_local(sys.modules.get(name))


def is_installed(name: str) -> bool:
    """Tell whether this imported module belongs to Python or to an installed library."""
    if name not in sys.modules or name in ("__main__", "__mp_main__"):
        return False
    if (path := file_of(sys.modules[name])) is not None:
        return not is_local_file(path)
    package = name.rpartition(".")[0]
    return is_installed(package) if package else name in sys.stdlib_module_names


def has_run(module: object) -> bool:
    """Tell whether a module has come from an import, and that import has ended."""
    spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
    return type(spec) is ModuleSpec and vars(spec).get("_initializing") is not True


def when_imported(name: str, hook: Hook, key: object = None) -> None:
    """Call `hook(module)` when the module has been imported, or now if it already is.

    A later hook with the same key replaces one that is still waiting.
    """
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        install()
        _hooks.setdefault(name, {})[key or hook] = hook


class _Loader:
    """A wrapper for a module's loader, which calls the hooks after the module has run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        # The module must see its real loader, and not this wrapper.
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        self._loader.exec_module(module)
        module = sys.modules.get(self._spec.name, module)
        for hook in _hooks.pop(self._spec.name, {}).values():
            hook(module)


def loader_of(spec: ModuleSpec) -> object:
    """Return a spec's real loader, looking through the wrapper."""
    loader: object = spec.loader
    return loader._loader if type(loader) is _Loader else loader


def replace_loader(spec: ModuleSpec, loader: "Loader") -> None:
    """Replace a spec's real loader, and leave the wrapper in place if there is one."""
    present: object = spec.loader
    if type(present) is _Loader:
        present._loader = loader
    else:
        spec.loader = loader


class _Finder:
    """The meta path finder that applies `locations`, and wraps the loaders of hooked modules."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        sought.setdefault(name, len(sought))
        spec = None
        if name in locations and os.path.exists(locations[name]):
            spec = importlib.util.spec_from_file_location(name, locations[name])
        elif name in _hooks:
            finders = (f for f in sys.meta_path if f is not cls and hasattr(f, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec and name in _hooks and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def uninstall() -> None:
    _hooks.clear()
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
