"""Which objects the tracker enters. src/python/state_policy.hpp copies these lists.

Every name is that of a module or a class, in full. Nothing is judged by how it is spelled.
"""

# The state in these modules belongs to one process.
BOUND_TO_PROCESS = ("torch.cuda", "torch.distributed", "accelerate.state")

# These are the front ends. They replace such things as `input` and `sys.displayhook` for their own
# use.
SHELLS = (
    *("xspawn", "IPython", "ipykernel", "ipywidgets", "comm", "zmq", "jupyter_client"),
    *("jupyter_core", "jedi", "parso", "prompt_toolkit", "stack_data", "executing", "asttokens"),
    *("debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle", "matplotlib_inline"),
)

# The data in these modules and their submodules describes one process, is derived, or is sent by
# table.py. Only a function or class that is put in one of them, as by `mock.patch`, follows, and a
# number or string that is added to one of their classes.
MACHINERY = (
    *("sys", "posix", "importlib", "_frozen_importlib", "_frozen_importlib_external"),
    *("zipimport", "site", "linecache", "asyncio", "selectors", "signal", "threading"),
    *("multiprocessing", "concurrent", "loky", "joblib.externals", "subprocess", "atexit"),
    *("weakref", "_weakrefset", "bdb", "pdb", "six", "sysconfig", "typing", "typing_extensions"),
    *("abc", "enum", "re", "warnings", "_warnings", "_py_warnings", "_csv", "random"),
    *("numpy.random", "torch.random", "matplotlib.pyplot", "matplotlib._pylab_helpers"),
    "matplotlib.backends",
    *BOUND_TO_PROCESS,
    *SHELLS,
)

# These modules change only what they have compiled, or have prepared for compiling. Much of that
# state is native, and half of it is worse than none. Only the user's own functions and classes that
# are put in such a module follow.
COMPILERS = (
    *("llvmlite", "numba", "torch._decomp", "torch._dynamo", "torch._export", "torch._functorch"),
    *("torch._guards", "torch._higher_order_ops", "torch._inductor", "torch._jit_internal"),
    *("torch._library", "torch._logging", "torch._native", "torch._prims", "torch._refs"),
    *("torch._sources", "torch._subclasses", "torch.fx.experimental", "torch.jit"),
    "triton",
)
# These parts of the compilers hold the user's settings and registrations, and are tracked like any
# other module.
PARTS_OF_COMPILERS = (
    *("numba.core.config", "numba.core.datamodel", "numba.core.imputils", "numba.core.pythonapi"),
    *("numba.core.typing.templates", "numba.core.typing.typeof"),
    *("torch._dynamo.backends.registry", "torch._dynamo.config", "torch._functorch.config"),
    *("torch._inductor.config", "torch.fx.experimental._config", "triton.knobs"),
)

# The objects of these modules exist to be shared between processes. One that a local module makes
# at its import is never the same as a worker's own; see modules/outlines.py.
SHARING = tuple(
    f"multiprocessing.{name}"
    for name in (
        *("connection", "heap", "managers", "queues"),
        *("shared_memory", "sharedctypes", "synchronize"),
    )
)

# The tracker records nothing in these modules.
UNTRACKED = ("__main__", "__mp_main__", *SHELLS)

# Python keeps these attributes for itself, or derives them from the others.
BOOKKEEPING = (
    *("__abstractmethods__", "__all__", "__annotate__", "__annotate_func__", "__annotations__"),
    *("__annotations_cache__", "__builtins__", "__cached__", "__dataclass_fields__", "__doc__"),
    *("__dataclass_params__", "__loader__", "__path__", "__signature__", "__slotnames__"),
    *("__spec__", "__warningregistry__", "_abc_impl", "_value2member_map_"),
    *("__dict__", "__weakref__"),
)

# The tracker cannot see the content of these classes, but a pickle can. opaque.py sends them, and
# also the iterators of `builtins` and `itertools`.
GENERATOR_CLASSES = (
    "_random.Random",
    "numpy.random.mtrand.RandomState",
    "numpy.random._generator.Generator",
)
OPAQUE_CLASSES = (
    *GENERATOR_CLASSES,
    *("array.array", "bytearray", "numpy.ndarray", "_io.BytesIO", "_io.StringIO"),
    "_queue.SimpleQueue",
    *("pandas.core.generic.NDFrame", "torch.Tensor", "torch._C.Generator"),
    "torch.jit._script.RecursiveScriptModule",
)

# The tracker records the weak references in these, and weak_containers.py follows them.
WEAK_CLASSES = "weakref.WeakKeyDictionary", "weakref.WeakValueDictionary", "_weakrefset.WeakSet"

# Instances of these are entered even if their class is in MACHINERY, or in COMPILERS as that of a
# compiled model is.
ENTERED_CLASSES = "threading.Event", "torch.nn.modules.module.Module"

# Instances of these never change, or are handles of one process, or are sent by table.py.
UNENTERED_CLASSES = (
    *("classmethod_descriptor", "code", "frame", "getset_descriptor"),
    *("member_descriptor", "method_descriptor", "slice", "traceback", "wrapper_descriptor"),
    *("_collections._tuplegetter", "collections._tuplegetter", "re.Pattern"),
    *("inspect.Parameter", "inspect.Signature", "types.GenericAlias", "types.UnionType"),
    *("numpy.dtype", "numpy.ufunc", "numpy._ArrayFunctionDispatcher", "random.SystemRandom"),
    *("_io._IOBase", "ctypes.CDLL", "threading.Thread", "weakref.ReferenceType"),
    *("weakref.ProxyType", "weakref.CallableProxyType", "logging.Filterer", "logging.Manager"),
    *("torch._ops.OperatorBase", "torch._ops.OpOverloadPacket", "torch._ops._OpNamespace"),
    "sympy.core.basic.Basic",
    # SQLAlchemy completes a mapping at its first query in each process, and half of that breaks it.
    *("sqlalchemy.orm.attributes.QueryableAttribute", "sqlalchemy.orm.decl_api.registry"),
    *("sqlalchemy.orm.instrumentation.ClassManager", "sqlalchemy.orm.mapper.Mapper"),
    *("sqlalchemy.sql.schema.MetaData", "sqlalchemy.sql.visitors.Visitable"),
)

_MACHINERY_PREFIXES = tuple(f"{name}." for name in (*MACHINERY, *UNTRACKED))
_COMPILER_PREFIXES = tuple(f"{name}." for name in COMPILERS)
_PART_PREFIXES = tuple(f"{name}." for name in PARTS_OF_COMPILERS)
_UNTRACKED_PREFIXES = tuple(f"{name}." for name in UNTRACKED)
_SHELL_PREFIXES = tuple(f"{name}." for name in SHELLS)


def is_machinery(module: str) -> bool:
    """Tell whether the data in a module stays in its own process."""
    return f"{module}.".startswith(_MACHINERY_PREFIXES)


def is_compilers(module: str) -> bool:
    """Tell whether a module holds only what its library has compiled."""
    name = f"{module}."
    return name.startswith(_COMPILER_PREFIXES) and not name.startswith(_PART_PREFIXES)


def is_untracked(module: str) -> bool:
    """Tell whether the tracker leaves a module out altogether."""
    return f"{module}.".startswith(_UNTRACKED_PREFIXES)


def is_shells(module: str) -> bool:
    """Tell whether a module belongs to a front end, such as IPython or xspawn itself."""
    return f"{module}.".startswith(_SHELL_PREFIXES)
