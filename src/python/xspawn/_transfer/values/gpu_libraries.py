"""The values of CuPy, numba's CUDA target and Triton, whose own pickles hold raw CUDA handles.

Another process would crash on such a handle, or read whatever it has at that address. Arrays
therefore go through host memory, and kernels go without what they have compiled. Read against
CuPy 14, numba-cuda 0.5 and Triton 3.6.
"""

import collections
import importlib
import sys
from typing import Any

from xspawn._stored import stored
from xspawn._transfer.values import reducers
from xspawn._transfer.values.reducers import Reduced

# An instance of one of these classes is no more than a CUDA handle, so it cannot be sent.
_HANDLES = (
    *("cupy.cuda.function.Function", "cupy.cuda.function.Module", "cupy.cuda.memory.BaseMemory"),
    *("cupy.cuda.stream.Event", "cupy.cuda.stream._BaseStream"),
    *("cupy.random._generator.RandomState", "triton.compiler.compiler.CompiledKernel"),
    *(f"numba.cuda.cudadrv.driver.{name}" for name in ("Event", "MemoryPointer", "Stream")),
)


@stored
def _new_cupy_array(memory: Any, offset: int, layout: tuple[Any, ...]) -> object:
    """Make an array over another array's memory. A numpy array's is first copied to the GPU."""
    cupy = importlib.import_module("cupy")
    shape, dtype, strides = layout
    return cupy.ndarray(shape, dtype, cupy.asarray(memory).data + offset, strides)


def _has_no_gaps(array: Any) -> bool:
    """Tell whether an array's items fill the memory from its first item on, in whichever order."""
    expected = array.itemsize
    for stride, size in sorted(zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _reduce_cupy_array(array: Any) -> Reduced | None:
    """Reduce an array so that a view shares the memory of its base, as CuPy's pickle does not."""
    cupy = sys.modules["cupy"]
    owner = array if array.base is None else array.base
    are_plain = type(array) is cupy.ndarray and type(owner) is cupy.ndarray
    if not (are_plain and array.size and _has_no_gaps(owner)):
        return None
    layout = array.shape, array.dtype, array.strides
    if owner is not array:
        return _new_cupy_array, (owner, array.data.ptr - owner.data.ptr, layout)
    return _new_cupy_array, (cupy.ndarray(array.nbytes, "uint8", array.data).get(), 0, layout)


def _emptied(parts: object, cache: object) -> Any:
    """Replace a dict by an empty one, at any depth of tuples."""
    if type(parts) is tuple:
        return tuple(_emptied(each, cache) for each in parts)
    return {} if parts is cache else parts


def _reduce_elementwise_kernel(kernel: Any) -> Reduced:
    reduced: Reduced = _emptied(kernel.__reduce__(), kernel._elementwise_kernel_memo)
    return reduced


def _with_fresh(kernel: object, **attributes: object) -> Reduced:
    """Reduce a kernel with these attributes in place of its own."""
    return reducers.with_attributes(object.__new__, (type(kernel),), {**vars(kernel), **attributes})


def _reduce_triton_kernel(kernel: Any) -> Reduced:
    return _with_fresh(kernel, device_caches=collections.defaultdict(kernel.create_binder))


@stored
def _new_numba_array(values: object) -> object:
    return importlib.import_module("numba.cuda").to_device(values)


reducers.register("cupy.ndarray", _reduce_cupy_array)
reducers.register("cupy._core._kernel.ElementwiseKernel", _reduce_elementwise_kernel)
reducers.register(
    "cupy._core.fusion.Fusion", lambda kernel: _with_fresh(kernel, _memo={}, new_fusion=None)
)
reducers.register(
    "cupyx.jit._interface._JitRawKernel", lambda kernel: _with_fresh(kernel, _cache={})
)
reducers.register("triton.runtime.jit.JITFunction", _reduce_triton_kernel)
reducers.register(
    "numba.cuda.cudadrv.devicearray.DeviceNDArray",
    lambda array: (_new_numba_array, (array.copy_to_host(),)),
)
for _name in _HANDLES:
    reducers.register(_name, reducers.refuse)
# A value with a remark is also never loaded by a template.
for _rebuild in (_new_cupy_array, _new_numba_array):
    reducers.remarks[_rebuild] = lambda *_: "copied through host memory, to each worker's GPU"
