"""The places inside installed modules whose changes are not sent, and are not reported.

A path covers all that is inside its place. An item or a member counts as its container.
tests/transfer/test_listed_state.py shows that each entry exists, and that workers give the
notebook's answers although it is not sent.
"""

import os
import sys
import types
from itertools import permutations
from typing import Any

from xspawn._base import imports
from xspawn._transfer.model import classes, paths, policy

# table.py sends these places through their library's API, or the shell sets them for itself.
SENT_ANOTHER_WAY = (
    "builtins._",
    "builtins.exit",
    "builtins.quit",
    "copyreg.dispatch_table",
    "jax._src.tree_util._registry",
    "logging._handlerList",
    "logging._levelToName",
    "logging._nameToLevel",
    "logging._warnings_showwarning",
    "matplotlib.rcParams",
    "numpy._core._multiarray_umath._extobj_contextvar",
    "numpy._core.printoptions.format_options",
    "os.environ",
    "os.environb",
    "pandas._config.config._global_config",
    "_sqlite3.adapters",
    "_sqlite3.converters",
    "torch._C.default_generator",
    "torch._GLOBAL_DEVICE_CONTEXT",
    "torch.fx._symbolic_trace._wrapped_fns_to_patch",
    "torch.multiprocessing._sharing_strategy",
    "torch.utils._device.CURRENT_DEVICE",
)

# These describe one process or one machine. Each process makes its own when it needs them.
PER_PROCESS = (
    "_ctypes._pointer_type_cache",
    "_pytest",
    "colorama.initialise",
    "ctypes._c_functype_cache",
    "cuda.pathfinder",
    "cupy._core",
    "cupy._environment",
    "cupy._util",
    "cupy.cuda",
    "cupy.fft._cache",
    "cupy_backends",
    "dask.threaded.default_pool",
    "inspect._filesbymodname",
    "inspect.modulesbyfile",
    "jax._src.compilation_cache",
    "jax._src.xla_bridge",
    "jaxlib",
    "mlflow.tracking.fluent._ACTIVE_MODEL_CONTEXT",
    "mlflow.tracking.fluent._active_run_stack",
    "mlflow.tracking.fluent._last_active_run_id",
    "mlflow.utils.logging_utils.should_suppress_logs_in_thread",
    "multiprocess.managers.BaseProxy._next_serial",
    "numexpr.expressions._context",
    "numexpr.necompiler",
    "platform",
    "rasterio._env._have_registered_drivers",
    "sklearn.utils._openmp_helpers._CPU_COUNTS",
    "sklearn.utils.parallel._threadpool_controller",
    "sqlalchemy.event.registry",
    "sys.last_type",
    "tempfile._name_sequence",
    "tempfile.tempdir",
    "threadpoolctl",
    "torch._TritonLibrary",
    "torch.autograd.profiler._cupti_monitor_checked",
    "torch.autograd.profiler._cupti_monitor_module",
    "torch.backends.mps",
    "torch.cuda._get_device_properties",
    "torch.library",
    "torch.mtia",
    "torch.multiprocessing.reductions.shared_cache",
    "torch.ops",
    "torch.utils._triton",
    "torch.utils.data._utils.signal_handling._SIGCHLD_handler_set",
    "torch.xpu",
    "tqdm.std.TqdmDefaultWriteLock",
    "xarray.backends.file_manager",
    "xarray.backends.locks",
)

# A library computes these again from what a worker has anyway.
DERIVED = (
    "astropy.extern.ply",
    "attr._make._CountingAttr.cls_counter",
    "cython_runtime",
    "dask.tokenize.normalize_token._lazy",
    "dateutil.tz.tz.gettz._GettzFunc__strong_cache",
    "encodings._cache",
    # `total_ordering` names these shared functions for the classes that get them.
    *(f"functools._{one}_from_{other}" for one, other in permutations(("lt", "le", "gt", "ge"), 2)),
    "jax._src.interpreters.partial_eval._cached_abstract_eval",
    "jax._src.lib.mlir",
    "jax._src.mesh.empty_abstract_mesh",
    "jax._src.mesh.empty_concrete_mesh",
    "matplotlib._api.deprecation.DECORATORS",
    "matplotlib._docstring",
    "matplotlib._fontconfig_pattern",
    "matplotlib._mathtext",
    "matplotlib.backend_bases",
    "matplotlib.mathtext.MathTextParser",
    "matplotlib.pyplot._backend_mod",
    "matplotlib.rcParamsDefault",
    "ml_dtypes._finfo.finfo._finfo_cache",
    "networkx.utils.backends._registered_algorithms",
    "networkx.utils.decorators",
    "numpy._core.getlimits.finfo._finfo_cache",
    "plotly.validator_cache",
    "pygments.formatters._formatter_cache",
    "pygments.formatters.html.HtmlFormatter._translate_parts",
    "pygments.lexers._lexer_cache",
    "pygments.token",
    "pytensor.tensor.basic.infer_shape_db._cached_default_query",
    "regex._main",
    "scipy._lib._array_api.xp_capabilities_table",
    "scipy.linalg.blas.get_blas_funcs.memo",
    "scipy.linalg.lapack.get_lapack_funcs.memo",
    "sqlalchemy.orm.clsregistry._fallback_dict",
    "sympy.core.cache",
    "sympy.integrals.meijerint._lookup_table",
    "sympy.multipledispatch",
    "sympy.utilities.lambdify",
    "torch._opaque_base",
    "torch._ops.cached_ops",
    "torch.fx._symbolic_trace.Tracer.trace",
    "torch.fx.graph_module._loader",
    "torch.fx.traceback",
    "torch.nn.modules.module.Module.___needs_generation_tag_patch",
    "torch.utils._stats",
    "zoneinfo._zoneinfo",
)

# Of these registries, only the members that involve the user's code are sent. A library adds the
# others when it needs them, and the objects in them hold caches.
SHALLOW_REGISTRIES = ("numba.core.typing.templates.builtin_registry",)

# The functools.lru_cache functions in these packages are pure, or describe this process.
PURE_CACHES = (
    *sys.stdlib_module_names,
    *(
        "importlib_metadata",
        "jax",
        "lightning",
        "lightning_fabric",
        "lightning_utilities",
        "matplotlib",
        "numpy",
    ),
    *("pandas", "pytorch_lightning", "scipy", "sklearn", "sympy", "torch"),
)

# The weak containers in these packages are caches, or list this process's own objects.
DERIVED_WEAK_CONTAINERS = (
    *PURE_CACHES,
    *("click", "cloudpickle", "dask", "dateutil", "distributed", "filelock", "joblib", "locket"),
    *("loguru", "mako", "multiprocess", "sqlalchemy", "tqdm"),
)

# These packages keep their graph rewriters as keys of dicts, and each compilation changes those
# objects. Such a dict's own changes are sent, but the dict is never sent whole for its keys' sake.
WITH_CACHING_KEYS = "pymc", "pytensor"

# Each pair is a class, and an attribute that its subclasses or instances get on their first use in
# any process.
DERIVED_ATTRIBUTES = (
    ("builtins.function", "__dynamo_disable"),
    *(("pygments.lexer.RegexLexer", name) for name in ("_all_tokens", "_tmpname", "_tokens")),
    ("tqdm.std.tqdm", "_lock"),
    ("tqdm.std.tqdm", "monitor"),
)

# A library puts instances of these types into other code's classes, on their first use in any
# process.
LAZY_MEMBERS = ("sqlalchemy.orm.attributes.InstrumentedAttribute",)

# A library wraps its own functions in these on their first use in any process.
LAZY_WRAPPERS = (
    "torch._dynamo.eval_frame.DisableContext.__call__.<locals>._fn",
    "torch._dynamo.mutation_guard.install_generation_tagging_init.<locals>.patched_init",
    "torch._dynamo.mutation_guard.install_generation_tagging_init.<locals>.patched_setstate",
    "torch.optim.optimizer.Optimizer.profile_hook_step.<locals>.wrapper",
)

_ENVIRONMENT = vars(os.environ).get("_data")
_PATHS = frozenset([*SENT_ANOTHER_WAY, *PER_PROCESS, *DERIVED])


def _prefixes(module: str, steps: paths.Steps) -> list[str]:
    """List the dotted names on the way to a place, as far as the first item or member."""
    names = module.split(".")
    for how, key in steps:
        if how not in ("attribute", "slot"):
            break
        names.append(str(key))
    return [".".join(names[:count]) for count in range(1, len(names) + 1)]


def is_listed(module: str, steps: paths.Steps) -> bool:
    """Tell whether the place at the end of these steps is listed, or inside one that is."""
    if policy.is_compilers(module):
        return True
    how = steps[-1][0] if steps else ""
    if how == "cached" and paths.package_of(module) in PURE_CACHES:
        return True
    if how == "weak" and paths.package_of(module) in DERIVED_WEAK_CONTAINERS:
        return True
    is_inside_a_member = any(way in ("item", "members") for way, _ in steps[:-1])
    if is_inside_a_member and is_shallow_registry(module, steps):
        return True
    return not _PATHS.isdisjoint(_prefixes(module, steps))


def is_environment(container: object) -> bool:
    """Tell whether a container is the dict behind `os.environ`, by whichever path it was found."""
    return container is _ENVIRONMENT


def is_native_registry(module: str, name: str) -> bool:
    """Tell whether a name is one under which pybind11 2 keeps a pointer, before Python 3.12."""
    return module == "builtins" and name.startswith("__pybind11_")


def is_shallow_registry(module: str, steps: paths.Steps) -> bool:
    return any(each in SHALLOW_REGISTRIES for each in _prefixes(module, steps))


def involves_users_code(value: Any, depth: int = 4) -> bool:
    """Tell whether a registry's member is, or holds, one of the user's definitions."""
    cls = type(value)
    if cls is staticmethod:
        return involves_users_code(value.__func__, depth)
    if cls is tuple:
        inner = value
    elif imports.is_users_module(paths.home_of(value)):
        return True
    else:
        is_leaf = issubclass(cls, types.FunctionType | types.ModuleType)
        own = vars(value) if issubclass(cls, type) else classes.own_attributes(value)
        inner = () if is_leaf else list(own.values())
    return depth > 0 and any(involves_users_code(each, depth - 1) for each in inner)


def is_derived(owner: object, attribute: str) -> bool:
    """Tell whether this attribute of a class or an instance is one of DERIVED_ATTRIBUTES."""
    cls: Any = owner if issubclass(type(owner), type) else type(owner)
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return any((name, attribute) in DERIVED_ATTRIBUTES for name in names)


def is_lazy_wrapper(value: object) -> bool:
    """Tell whether a value is one of LAZY_MEMBERS, or of LAZY_WRAPPERS around a library's code."""
    if f"{type(value).__module__}.{type(value).__qualname__}" in LAZY_MEMBERS:
        return True
    value = value.__func__ if type(value) is staticmethod else value
    if type(value) is not types.FunctionType or imports.is_users_module(paths.home_of(value)):
        return False
    module = value.__globals__.get("__name__")
    # networkx gives its wrappers new code at their first call.
    return module in DERIVED or f"{module}.{value.__code__.co_qualname}" in LAZY_WRAPPERS
