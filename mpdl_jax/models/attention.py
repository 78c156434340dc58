"""Attention, and the writing of its KV cache."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mpdl_jax.models.layers import as_saved, saved
from mpdl_jax.models.products import einsum
from mpdl_jax.runtime.platform import FLOAT32, Platform

MASKED = -1e30  # Finite, so that a row with nothing to attend to gives no NaN.
MANY_QUERIES = 48  # From here on, a CPU gains by rounding attention's operands to the compute type.


def to_cache(heads: Float[Array, "*shape"], platform: Platform) -> Array:
    """In the compute type. A CPU keeps its bits, or it would convert the whole cache at every token."""
    heads = heads.astype(platform.compute_type)
    return (
        jax.lax.bitcast_convert_type(heads, jnp.uint16) if platform.compute_type != platform.activation_type else heads
    )


def from_cache(heads: Array, platform: Platform) -> Float[Array, "*shape"]:
    floats = jax.lax.bitcast_convert_type(heads, platform.compute_type) if heads.dtype == jnp.uint16 else heads
    return floats.astype(platform.activation_type)


@jax.custom_batching.custom_vmap
def write_slot(
    cache: Float[Array, "*rows all_heads slots size"],
    new: Float[Array, "*rows heads length size"],
    first_head: Int[ArrayLike, ""],
    slot: Int[Array, "*length"],
) -> Float[Array, "*rows all_heads slots size"]:
    """Left to itself, XLA transposes the keys, and then cannot make one GPU kernel of a step's attention."""
    if slot.ndim:  # Each position has a slot of its own.
        heads = first_head + jnp.arange(new.shape[-3])[:, None]
        return cache.at[..., heads, slot, :].set(new, mode="drop")
    written = jax.lax.dynamic_update_slice(cache, new, (*[0] * (cache.ndim - 3), first_head, slot, 0))
    return with_layout_constraint(written, Layout(tuple(range(cache.ndim))))


@write_slot.def_vmap
def _write_slot_of_each(_: int, mapped: list[bool], *arguments: Array) -> tuple[Array, bool]:
    """JAX's own rule makes a scatter, which costs a GPU one more kernel in every block."""
    assert mapped == [True, True, False, False]
    return write_slot(*arguments), True


def read_slots(
    cache: Float[Array, "rows all_heads slots size"],
    first_head: Int[ArrayLike, ""],
    heads: int,
    slots: Int[Array, " keys"] | None,
) -> Float[Array, "rows heads keys size"]:
    if slots is None:
        return jax.lax.dynamic_slice_in_dim(cache, first_head, heads, 1)
    return cache[:, first_head + jnp.arange(heads)[:, None], slots]


def attend(
    queries: Float[Array, "rows heads length size"],
    keys: Float[Array, "rows key_heads keys size"],
    values: Float[Array, "rows key_heads keys size"],
    mask: Bool[Array, "rows length keys"],
    drop: Callable[[Array], Array] = lambda weights: weights,
    platform: Platform = FLOAT32,
) -> Float[Array, "rows heads length size"]:
    """The query heads that share one head of keys count as more positions, so the keys are never repeated."""
    rows, heads, length, size = queries.shape
    grouped = queries.reshape(rows, keys.shape[1], -1, size)
    kind = platform.compute_type if length >= MANY_QUERIES else platform.activation_type
    multiply = partial(_on_a_cpu if platform.cpu_kernels else _plainly, kind)
    scores = multiply(True, grouped, keys).reshape(rows, heads, length, -1)
    weights = drop(_softmax(jnp.where(mask[:, None], scores * size**-0.5, MASKED), kind))
    mixed = multiply(False, weights.reshape(*grouped.shape[:3], -1), values).reshape(queries.shape)
    return saved(mixed, kind)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(scores: Float[Array, "*rows keys"], kind: str) -> Float[Array, "*rows keys"]:
    return jax.nn.softmax(scores)


@_softmax.defjvp
def _from_its_result(kind: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """So the backward pass needs no scores."""
    weights = as_saved(jax.nn.softmax(primals[0]), kind)
    return weights, weights * (tangents[0] - (weights * tangents[0]).sum(-1, keepdims=True))


def _plainly(kind: str, turned: bool, first: Array, second: Array, precise: bool = False) -> Array:
    """`first` times `second`, or if `turned` times its transpose. Those are scores, which need float32."""
    subscripts, result = ("rhqs,rhks->rhqk", jnp.float32) if turned else ("rhqk,rhks->rhqs", kind)
    return einsum(subscripts, first.astype(kind), second.astype(kind), jnp.float32 if precise else result).astype("f4")


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _on_a_cpu(kind: str, turned: bool, first: Float[Array, "rows heads queries inner"], second: Array) -> Array:
    return _plainly(kind, turned, first, second, precise=True)


def _pull_back(kind: str, turned: bool, operands: tuple[Array, Array], errors: Array) -> tuple[Array, Array]:
    """A CPU has 16-bit kernels only for the first gradient."""
    first, second = operands
    to_second = einsum("rhqk,rhqs->rhks", *((errors, first) if turned else (first, errors)))
    return _on_a_cpu(kind, not turned, errors, second), to_second


_on_a_cpu.defvjp(lambda *arguments: (_on_a_cpu(*arguments), arguments[2:]), _pull_back)


def attend_fused(
    queries: Float[Array, "rows heads length size"],
    keys: Float[Array, "rows key_heads keys size"],
    values: Float[Array, "rows key_heads keys size"],
    mask: Bool[Array, "rows length keys"],
) -> Float[Array, "rows heads length size"]:
    """cuDNN's kernel: 16-bit, even lengths, no dropout."""
    queries, keys, values = (array.swapaxes(1, 2) for array in (queries, keys, values))
    mixed = jax.nn.dot_product_attention(queries, keys, values, mask=mask[:, None], implementation="cudnn")
    return mixed.swapaxes(1, 2)
