"""The device mesh, the compute type that suits it, and how arrays get onto it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mpdl_jax.model.layers import attend_fused

Tree = TypeVar("Tree")
AXIS = "data"
WHOLE, BY_ROWS = PartitionSpec(), PartitionSpec(AXIS)


@dataclass(frozen=True)
class Devices:
    mesh: Mesh
    compute_type: str
    platform: str

    @classmethod
    def of(cls, devices: Sequence[Any], compute_type: str = "auto") -> Self:
        chosen = best_compute_type(devices[0]) if compute_type == "auto" else compute_type
        return cls(Mesh(np.array(devices), (AXIS,)), chosen, devices[0].platform)

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, WHOLE)

    @property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, BY_ROWS)

    @property
    def has_fused_attention(self) -> bool:
        return self.platform == "gpu" and self.compute_type != "float32" and _cudnn_works(self.compute_type)

    def sliced(self, array: Any) -> NamedSharding:
        """A matrix is cut along its first axis that divides evenly. Vectors are too small to matter."""
        axes = [axis for axis, size in enumerate(array.shape) if size % self.count == 0 and array.ndim > 1]
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axes[0], AXIS) if axes else WHOLE)

    def round_up(self, rows: int) -> int:
        return -(-rows // self.count) * self.count

    def cast(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda array: array.astype(self.compute_type), tree)

    def put(self, tree: Tree, sharding: NamedSharding | Any) -> Tree:
        """Every host passes the same arrays and copies only its own part. `sharding` is one, or a tree."""

        def put_one(array: Any, where: NamedSharding) -> jax.Array:
            array = np.asarray(array)
            # A copy, since a CPU device would otherwise share memory with the caller, and donate it.
            return jax.make_array_from_callback(array.shape, where, lambda part: np.array(array[part], order="C"))

        one = isinstance(sharding, NamedSharding)
        return jax.tree.map(put_one, tree, jax.tree.map(lambda _: sharding, tree) if one else sharding)

    def assemble(self, make_share: Callable[[int], Tree]) -> Tree:
        """Joins one share for each device along the first axis. A host makes only its own devices' shares."""
        local = [number for number, device in enumerate(self.mesh.devices) if device in self.mesh.local_devices]
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *map(make_share, local))
        if not self.mesh.is_multi_process:
            return jax.device_put(joined, self.by_rows)
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self.by_rows), joined)

    def each(self, function: Callable[..., Any], *inputs: PartitionSpec) -> Callable[..., Any]:
        """Runs `function` on every device by itself, with no communication, and joins the results by rows."""
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=BY_ROWS, check_vma=False)


def best_compute_type(device: Any) -> str:
    if device.platform == "cpu":
        return "float32"
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if generation.isdigit() and int(generation) < 8:  # Before Ampere, NVIDIA has no native bfloat16.
        return "float16" if int(generation) == 7 else "float32"
    return "bfloat16"


@cache
def _cudnn_works(compute_type: str) -> bool:
    """Support depends on the card and on cuDNN's version, so try it, gradient included."""
    heads, mask = jnp.ones((2, 2, 96, 64), compute_type), jnp.ones((2, 96, 96), bool)
    try:
        gradient = jax.jit(jax.grad(lambda heads: attend_fused(heads, heads, heads, mask).sum()))(heads)
        return bool(jnp.isfinite(gradient).all())
    except (RuntimeError, NotImplementedError, ValueError):
        return False
