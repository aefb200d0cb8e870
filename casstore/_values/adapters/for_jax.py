"""The adapter for JAX arrays, PRNG keys and registered pytrees."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from casstore._format.dtypes import SUB_BYTE, TensorSpec
from casstore._format.tree import Segment
from casstore._repository.objects.sources import Source, Traits
from casstore._runtime.memory import DeviceSpan, Memory
from casstore._runtime.versions import require_version
from casstore._values.adapters.base import Adapter, Placement, Target
from casstore._values.adapters.for_numpy import dtype_name, numpy_dtype
from casstore._values.adapters.sources import GpuSource, host_source
from casstore.errors import DeviceError, MismatchError, UnsupportedValueError

_ZERO_COPY_ALIGNMENT = 64


def _require_jax() -> None:
    """Check the version at each use, because values without JAX arrays also import this module."""
    require_version("jax", error=UnsupportedValueError)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _gpu_of(sharding: Any) -> int | None:
    """Return the CUDA device number if the sharding is one GPU's memory, or else None."""
    if not isinstance(sharding, jax.sharding.SingleDeviceSharding):
        return None
    device: Any = next(iter(sharding.device_set))
    on_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return int(device.local_hardware_id) if on_cuda and sharding.memory_kind == "device" else None


def _device(gpu: int | None) -> Any:
    if gpu is None:
        return jax.local_devices(backend="cpu")[0]
    try:
        return next(d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == gpu)
    except (RuntimeError, StopIteration):
        raise DeviceError(f"JAX cannot use cuda:{gpu}: install its CUDA plugin") from None


def _span(array: Any, gpu: int) -> DeviceSpan:
    address = array.block_until_ready().unsafe_buffer_pointer() if array.size else 0
    return DeviceSpan(gpu, address, array.nbytes, array, array.block_until_ready)


def _with_traits(array: Any, traits: Traits) -> Any:
    if isinstance(implementation := traits.get("prng"), str):
        return jax.random.wrap_key_data(array, impl=implementation)
    if traits.get("weak_type"):
        # Restore the weak type, or `jit` would trace the function again for this argument.
        return jax.lax.convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return array


def _dtype_of(spec: TensorSpec) -> np.dtype[Any]:
    _require_jax()
    dtype = numpy_dtype(spec.dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise UnsupportedValueError(
            f"JAX would narrow {spec.dtype}: turn on jax_enable_x64, or use framework='numpy'"
        )
    return dtype


class JaxAdapter(Adapter):
    name = "jax"

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array | jax.ShapeDtypeStruct)

    def spec(self, array: Any) -> TensorSpec:
        _require_jax()
        if _is_key(array):
            array = jax.eval_shape(jax.random.key_data, array)
        return TensorSpec(dtype_name(np.dtype(array.dtype)), array.shape)

    def source(self, array: Any) -> Source:
        _require_jax()
        if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) or array.is_deleted():
            raise UnsupportedValueError(
                "the JAX array has no data, because it is abstract, traced or deleted: "
                "save a concrete array, outside of jit and before it is donated"
            )
        if not array.is_fully_addressable and not array.is_fully_replicated:
            raise UnsupportedValueError(
                "part of the JAX array is on other hosts: gather it first, "
                "with jax.experimental.multihost_utils.process_allgather"
            )
        traits: Traits = {}
        if _is_key(array):
            traits["prng"] = jax.random.key_impl(array)
            if not isinstance(traits["prng"], str):
                raise UnsupportedValueError(
                    "the PRNG key's implementation has no name: save jax.random.key_data(key)"
                )
            array = jax.random.key_data(array)
        elif array.weak_type:
            traits["weak_type"] = True
        spec = self.spec(array)
        # On a GPU, JAX packs sub-byte elements together, so they are copied through the host.
        if (gpu := _gpu_of(array.sharding)) is not None and spec.dtype not in SUB_BYTE:
            row_major = array.format.layout.major_to_minor == tuple(range(array.ndim))
            if row_major:
                return GpuSource(self.name, spec, traits, array, np.asarray, gpu, _span(array, gpu))
        if [device.platform for device in array.devices()] == ["cpu"]:
            return host_source(self.name, spec, traits, np.asarray(array))
        return _GatheredSource(self.name, spec, traits, array)

    def placement(self, gpu: int | None) -> Placement:
        return Placement(self, gpu)

    def placement_of(self, array: Any) -> Placement:
        gpu = _gpu_of(array.sharding)
        return Placement(self, gpu, other_device=array.sharding if gpu is None else None)

    def allocate(self, spec: TensorSpec, traits: Traits, placement: Placement) -> Target:
        dtype = _dtype_of(spec)
        if placement.gpu is not None and spec.dtype in SUB_BYTE:
            sharding = jax.sharding.SingleDeviceSharding(_device(placement.gpu))
            placement = Placement(self, other_device=sharding)
        if placement.gpu is not None:
            try:
                # With `device=` alone, JAX builds the array on the default device, then moves it.
                with jax.default_device(device := _device(placement.gpu)):
                    # JAX arrays are immutable, but nothing else has seen this one, so fill it.
                    array = jnp.zeros(spec.shape, dtype, device=device)
                return Target(_span(array, placement.gpu), lambda: _with_traits(array, traits))
            except jax.errors.JaxRuntimeError as error:
                raise DeviceError(f"cuda:{placement.gpu} cannot hold {spec}: {error}") from None
        padded = np.empty(spec.nbytes + _ZERO_COPY_ALIGNMENT, np.uint8)
        memory = padded[-padded.ctypes.data % _ZERO_COPY_ALIGNMENT :][: spec.nbytes]
        return self.wrap(memory, spec, traits, placement)

    def wrap(
        self, memory: Memory, spec: TensorSpec, traits: Traits, placement: Placement
    ) -> Target:
        dtype = _dtype_of(spec)

        def finish() -> Any:
            values = memory.view(dtype).reshape(spec.shape)
            place = placement.other_device
            if place is None and jax.default_backend() != "cpu":
                place = jax.sharding.SingleDeviceSharding(_device(None))
            if place is None:  # leave it uncommitted to a device, like any new JAX array
                return _with_traits(jax.device_put(values), traits)
            placed = jax.make_array_from_callback(spec.shape, place, values.__getitem__)
            return _with_traits(placed, traits)

        return Target(memory, finish)

    def memory_of(self, array: Any, placement: Placement) -> Memory | DeviceSpan | None:
        raise MismatchError("JAX arrays cannot be changed in place: use like= instead")


class _GatheredSource(Source):
    """An array on several devices or on a TPU. JAX gathers it on the host once, and caches it."""

    def __init__(self, kind: str, spec: TensorSpec, traits: Traits, array: Any) -> None:
        super().__init__(kind, spec, traits)
        self._array = array
        self._gathering = threading.Lock()

    def read_into(self, out: Memory, start: int) -> None:
        with self._gathering:
            gathered = np.asarray(self._array)
        host_source(self.kind, self.spec, self.traits, gathered).read_into(out, start)


class Pytree:
    """One node of a registered pytree: its children by field name, and its static data."""

    def __init__(self, value: object) -> None:
        is_leaf = iter([False])  # flatten only the root, which JAX asks about first
        self._structure: Any
        entries, self._structure = jax.tree_util.tree_flatten_with_path(
            value, lambda _: next(is_leaf, True)
        )
        self.is_leaf = bool(entries and not entries[0][0])
        self.children: dict[Any, Any] = {}
        if self.is_leaf:
            return
        _require_jax()
        for position, ((entry,), child) in enumerate(entries):
            names = (getattr(entry, field, None) for field in ("name", "key", "idx"))
            self.children[next((n for n in names if type(n) in (str, int)), position)] = child
        if len(self.children) != len(entries):
            raise UnsupportedValueError(
                "two children of the pytree have the same name: give each its own key"
            )
        self._type, self.static = self._structure.node_data()

    def unflatten(self, children: dict[Segment, Any], static: Any) -> Any:
        structure, values = self._structure, [children[name] for name in self.children]
        if static is self.static:
            return structure.unflatten(values)
        if not hasattr(structure, "from_node_data_and_children"):  # JAX 0.7
            from jax._src.tree_util import _registry

            return _registry[self._type].from_iter(static, values)
        registry, parts = jax.tree_util.default_registry, structure.children()
        structure = structure.from_node_data_and_children(registry, (self._type, static), parts)
        return structure.unflatten(values)


ADAPTER = JaxAdapter()
