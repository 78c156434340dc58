"""The forms that a weight matrix takes when it gets no gradient: 16 or 8 bits, whole or split among the devices."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from mpdl_jax.runtime.devices import BY_ROWS, REPLICATED

INT8_MAX = 127
ROWS_AT_ONCE = 256  # While quantising, so that the float32 copy stays in the CPU's cache.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenMatrix:
    values: Shaped[Array, "outputs inputs"]
    scales: Float[Array, " outputs"] | None = None  # Of int8 values.
    sharded: bool = field(default=False, metadata={"static": True})  # Each device holds some of the outputs.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def size(self) -> int:
        return self.values.size

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        """A table's rows, in float32. Flax reads a whole parameter as `[...]`."""
        if rows is ...:
            return self
        # Or XLA would convert the whole table before a token loop.
        values, rows = jax.lax.optimization_barrier((self.values, rows))
        found = values[rows].astype(jnp.float32)
        return found if self.scales is None else found * self.scales[rows][..., None]


class BlockMatrix(NamedTuple):
    """The matrix of whichever block a loop has reached. A slice of one stacked array would be a copy."""

    number: Int[Array, ""]
    matrices: tuple[FrozenMatrix, ...]


Matrix = Float[Array, "outputs inputs"] | FrozenMatrix | BlockMatrix


def quantized(matrix: Float[np.ndarray, "outputs inputs"]) -> tuple[Int[np.ndarray, "outputs inputs"], np.ndarray]:
    """On the host: int8 values, and a scale for each row."""
    values, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), np.float32)
    for start in range(0, len(matrix), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        wide = matrix[rows].astype(np.float32)
        scales[rows] = np.maximum(np.abs(wide).max(1), 1e-30) / INT8_MAX
        values[rows] = np.rint(wide / scales[rows, None])
    return values, scales


def is_frozen(node: Any) -> bool:
    return isinstance(node, FrozenMatrix)


def is_sharded(tree: Any) -> bool:
    return any(is_frozen(node) and node.sharded for node in jax.tree.leaves(tree, is_frozen))


def partition_specs(tree: Any) -> Any:
    """How weights enter `shard_map`."""
    return jax.tree.map(lambda node: BY_ROWS if is_sharded(node) else REPLICATED, tree, is_leaf=is_frozen)
