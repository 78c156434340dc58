"""A deep model's blocks as one loop, so that compiling takes no longer for eighty of them than for twenty."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpdl_jax.models.layers import SAVED, Linear, linears_of, with_linears
from mpdl_jax.models.matrices import BlockMatrix, is_frozen


def loop_over_blocks(
    run: Callable[..., tuple[Array, Any]],
    blocks: Sequence[Any],
    per_block: Any,
    cache: Any,
    in_place: bool,
    states: Float[Array, "rows length width"],
    rematerialize: bool,
) -> tuple[Float[Array, "rows length width"], Any]:
    """`run(number, block, own, cached, states)` gives the next states, and a pair of keys and values.

    If it writes `in_place`, it gets and gives the whole cache, and else only its block's heads.
    The backward pass recomputes all but the products, or with `rematerialize` those too.
    """
    frozen = {
        name: tuple(getattr(block, name).matrix for block in blocks)
        for name, linear in linears_of(blocks[0]).items()
        if is_frozen(linear.matrix)
    }
    if frozen:
        blocks = with_linears(blocks, lambda _, linear: linear.with_weight(0))
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *blocks)

    def step(carry: tuple[Array, Any], own: tuple[Int[Array, ""], Any, Any, Any]) -> tuple[tuple[Array, Any], Any]:
        (states, whole), (number, block, steering, cached) = carry, own

        def with_matrix(name: str, linear: Linear) -> Linear:
            return linear.with_weight(BlockMatrix(number, frozen[name]))

        block = with_linears(block, with_matrix) if frozen else block
        states, pair = run(number, block, steering, whole if in_place else cached, states)
        return ((states, pair), None) if in_place else ((states, None), pair)

    def by_block(part: Array) -> Array:
        return part.reshape(len(part), len(blocks), -1, *part.shape[2:]).swapaxes(0, 1)

    def joined(part: Array) -> Array:
        return part.swapaxes(0, 1).reshape(part.shape[1], -1, *part.shape[3:])

    policy = None if rematerialize else jax.checkpoint_policies.save_only_these_names(SAVED)
    each = (jnp.arange(len(blocks)), stacked, per_block, None if in_place else jax.tree.map(by_block, cache))
    body = jax.checkpoint(step, prevent_cse=False, policy=policy)
    (states, whole), new = jax.lax.scan(body, (states, cache if in_place else None), each)
    return states, whole if in_place else jax.tree.map(joined, new)
