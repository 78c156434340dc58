"""The k largest of each row, exactly, without sorting the row.

On a GPU, XLA has a top-k kernel only up to k = 16. Above that it sorts the whole vocabulary at every token.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def top_k(
    values: Float[Array, "rows size"], k: int, blocks: tuple[int, ...]
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Values and their places, the largest first. All of them lie in the k blocks with the largest maxima.

    For GPT-2, k = 20 and blocks of 128 and 8, it sorts 393 maxima, then 320, and then 160 values.
    """
    rows, size = values.shape
    if not blocks:
        # XLA finds its kernel only behind one slice of a sort. Merged with a caller's slices, the sort would stay.
        # One barrier around both results would crash its partitioner.
        best, places = map(jax.lax.optimization_barrier, jax.lax.top_k(values, k))
        return best, places
    block, smaller = blocks[0], blocks[1:]
    if size < 2 * k * block:
        return top_k(values, k, smaller)
    blocked = jnp.pad(values, ((0, 0), (0, -size % block)), constant_values=-jnp.inf).reshape(rows, -1, block)
    _, chosen = jax.lax.top_k(blocked.max(2), k)
    best, places = top_k(jnp.take_along_axis(blocked, chosen[..., None], 1).reshape(rows, -1), k, smaller)
    return best, jnp.take_along_axis(chosen, places // block, 1) * block + places % block
