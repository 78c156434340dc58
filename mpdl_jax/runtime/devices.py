"""The device mesh, and how arrays get onto it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mpdl_jax.runtime.platform import Platform, choose_platform, host_memory

Tree = TypeVar("Tree")
AXIS = "data"
REPLICATED, BY_ROWS = PartitionSpec(), PartitionSpec(AXIS)
_maximum = jax.jit(jax.numpy.max)


@dataclass(frozen=True)
class Devices:
    mesh: Mesh
    platform: Platform
    shard_base: bool = False  # Whether each device holds only a part of a frozen base.

    @classmethod
    def of(cls, devices: Sequence[Any], compute_type: str = "auto") -> Self:
        return cls(Mesh(np.array(devices), (AXIS,)), choose_platform(devices[0], compute_type))

    @property
    def count(self) -> int:
        return self.mesh.size

    @cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, REPLICATED)

    @cached_property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, BY_ROWS)

    @cached_property
    def local(self) -> list[int]:
        """The places in the mesh of this host's devices."""
        return [number for number, device in enumerate(self.mesh.devices) if device in self.mesh.local_devices]

    def with_plain_attention(self) -> Self:
        return replace(self, platform=replace(self.platform, fused_attention=False))

    def first(self) -> Self:
        return replace(self, mesh=Mesh(self.mesh.devices[:1], (AXIS,)))

    def memory_limit(self) -> int:
        """The bytes that JAX may use on one device."""
        reported = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        return reported or host_memory() // len(self.local)

    def sliced(self, array: Any) -> NamedSharding:
        """A matrix is cut along its first axis that divides evenly. Vectors are too small to matter."""
        axes = [axis for axis, size in enumerate(array.shape) if size % self.count == 0 and array.ndim > 1]
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axes[0], AXIS) if axes else REPLICATED)

    def round_up(self, rows: int) -> int:
        return -(-rows // self.count) * self.count

    def put(self, tree: Tree, sharding: NamedSharding | Any) -> Tree:
        """Every host passes the same arrays and copies only its own part. `sharding` is one, or a tree."""

        def put_one(array: Any, where: NamedSharding) -> jax.Array:
            array = np.asarray(array)
            # A copy, since a CPU device would otherwise share memory with the caller, and donate it.
            return jax.make_array_from_callback(array.shape, where, lambda part: np.array(array[part], order="C"))

        one = isinstance(sharding, NamedSharding)
        return jax.tree.map(put_one, tree, jax.tree.map(lambda _: sharding, tree) if one else sharding)

    def put_local(self, tree: Tree) -> Tree:
        """`tree` has the rows of this host's devices alone, and the result has every host's."""
        if not self.mesh.is_multi_process:
            return jax.device_put(tree, self.by_rows)
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self.by_rows), tree)

    def highest(self, number: int) -> Any:
        """Of every host's `number`. With several hosts it is an array, which is ready when all have got here."""
        if not self.mesh.is_multi_process:
            return number
        return _maximum(self.put_local(np.full(len(self.local), number, np.int32)))

    def map_in_threads(self, function: Callable[[Any], Tree], items: Sequence[Any]) -> list[Tree]:
        """`function` of each item. XLA runs what one thread queues in order, and what two threads queue at once.

        JAX's context managers are thread-local, so those around this call may not hold in `function`.
        """
        if not self.platform.tower_threads or self.count > 1 or len(items) < 2:  # Collectives must keep their order.
            return list(map(function, items))
        with ThreadPoolExecutor(len(items)) as pool:
            return list(pool.map(lambda item: jax.block_until_ready(function(item)), items))

    def shard_map(self, function: Callable[..., Any], *inputs: Any, out: PartitionSpec = BY_ROWS) -> Callable[..., Any]:
        """Runs `function` on every device, on its own part of the inputs."""
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=out, check_vma=False)


def device_bytes(tree: Any) -> int:
    """What its arrays, or their layouts, take on one device."""
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(tree))


def layout(tree: Tree, sharding: NamedSharding) -> Tree:
    """Shapes in place of arrays, to compile with."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree)
