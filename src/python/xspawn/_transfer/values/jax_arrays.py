"""JAX's arrays, which must not start its back end before `jax.distributed.initialize()` is called.

Where that call may come, an array is made on a CPU client of our own, which JAX does not count as
a back end. It is an ordinary array that is committed to no device, so JAX copies it to the device
of each computation. Read against JAX 0.10.
"""

import contextlib
import functools
import importlib
import os
import types
from typing import Any

from xspawn._stored import stored
from xspawn._transfer.values import gpu_choice, reducers


class Arrival:
    """The reasons for which arrays must not start JAX's back end in this process."""

    # This is true if the arriving code mentions `initialize`, and so may call
    # `jax.distributed.initialize`.
    calls_initialize = False

    def may_join_others(self) -> bool:
        """Tell whether this process may yet call `jax.distributed.initialize()`."""
        has_peers = gpu_choice.local_rank() is not None and os.environ.get("WORLD_SIZE") != "1"
        return has_peers or self.calls_initialize


arrival = Arrival()


@functools.cache
def _private_device() -> object:
    client = importlib.import_module("jax._src.lib").xla_client.make_cpu_client(num_devices=1)
    return client.devices()[0]


def _put(jax: types.ModuleType, values: Any, is_weak: bool, device: object) -> object:
    """Make an array on a device, without committing it to that device."""
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    look = jax.core.ShapedArray(values.shape, values.dtype, weak_type=is_weak)
    place = jax.sharding.SingleDeviceSharding(device)
    put = jax._src.interpreters.pxla.batched_device_put
    return put(look, place, [values], [device], committed=False)


def _may_use_back_end(jax: types.ModuleType) -> bool:
    source = jax._src
    is_started = source.xla_bridge.backends_are_initialized()
    return bool(is_started or source.distributed.global_state.client)


@stored
def _new_jax_array(values: object, is_weak: bool) -> object:
    jax = importlib.import_module("jax")
    if arrival.may_join_others():
        # Another version of JAX may lack these parts, and then it starts its back end.
        with contextlib.suppress(AttributeError, TypeError):
            if not _may_use_back_end(jax):
                return _put(jax, values, is_weak, _private_device())
    array = jax.device_put(values)
    # No public function of JAX's gives an array a weak type.
    return _put(jax, values, is_weak, array.device) if is_weak else array


def _reduce(array: Any) -> reducers.Reduced:
    return _new_jax_array, (importlib.import_module("numpy").array(array), array.weak_type)


reducers.register("jaxlib._jax.ArrayImpl", _reduce)
# The class had this name before JAX 0.6.
reducers.register("jaxlib.xla_extension.ArrayImpl", _reduce)
# A value with a remark is also never loaded by a template.
reducers.remarks[_new_jax_array] = lambda *_: "copied through host memory"
