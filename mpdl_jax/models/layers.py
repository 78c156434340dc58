"""The parts of a Transformer block. Products run in the weights' type; sums and norms in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mpdl_jax.runtime.devices import Tree

MASKED = -1e30  # Finite, so that a row with nothing to attend to gives no NaN.
FEW_ROWS = 128


def project(
    inputs: Float[Array, "*rows inputs"],
    weight: Float[Array, "outputs inputs"],
    weights_first: bool = False,
    precise: bool = False,
) -> Float[Array, "*rows outputs"]:
    """Unless `precise`, the product is rounded to the weights' type, which keeps its gradient's products in it too."""
    flat, kind = inputs.reshape(-1, inputs.shape[-1]).astype(weight.dtype), jnp.float32 if precise else weight.dtype
    if weights_first and len(flat) <= FEW_ROWS and weight.dtype == jnp.float32:
        # The CPU kernel repacks its right operand on every call, so the small one goes there.
        # The barriers keep XLA from swapping them back.
        columns = jax.lax.optimization_barrier(flat.T)
        outputs = jax.lax.optimization_barrier(jnp.matmul(weight, columns, preferred_element_type=kind)).T
    else:
        outputs = jnp.einsum("ri,oi->ro", flat, weight, preferred_element_type=kind)
    return outputs.astype(jnp.float32).reshape(*inputs.shape[:-1], -1)


class Linear(nnx.Module):
    def __init__(self, weight: Float[ArrayLike, "outputs inputs"], bias: Float[ArrayLike, " outputs"] | None) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    @classmethod
    def zeros(cls, inputs: int, outputs: int, bias: bool = True) -> "Linear":
        return cls(jnp.zeros((outputs, inputs)), jnp.zeros(outputs) if bias else None)

    @property
    def compute_type(self) -> jnp.dtype:
        """Of the products around it: attention's and the adapters'."""
        return self.weight[...].dtype

    def with_weight(self, weight: Float[ArrayLike, "outputs inputs"]) -> "Linear":
        return Linear(weight, None if self.bias is None else self.bias[...])

    def __call__(
        self, inputs: Float[Array, "*rows inputs"], weights_first: bool = False
    ) -> Float[Array, "*rows outputs"]:
        outputs = project(inputs, self.weight[...], weights_first)
        return outputs if self.bias is None else outputs + self.bias[...]


class MixedLinear(Linear):
    """Frozen 16-bit weights among float32 work. XLA uses a CPU's AMX only for products that give float32."""

    @classmethod
    def of(cls, linear: Linear) -> "MixedLinear":
        return cls(linear.weight[...], None if linear.bias is None else linear.bias[...])

    @property
    def compute_type(self) -> jnp.dtype:
        return jnp.dtype(jnp.float32)

    def __call__(
        self, inputs: Float[Array, "*rows inputs"], weights_first: bool = False
    ) -> Float[Array, "*rows outputs"]:
        outputs = _project_frozen(inputs, self.weight[...])
        return outputs if self.bias is None else outputs + self.bias[...]


@jax.custom_vjp
def _project_frozen(
    inputs: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*rows outputs"]:
    return project(inputs, weight, precise=True)


def _pull_back(weight: Float[Array, "outputs inputs"], cotangent: Float[Array, "*rows outputs"]) -> tuple[Array, None]:
    """JAX's own rule leaves the cotangent in float32, and XLA then converts the weight, as it does a transposed one."""
    flat = cotangent.reshape(-1, len(weight)).astype(weight.dtype)
    return jnp.matmul(flat, weight, preferred_element_type=jnp.float32).reshape(*cotangent.shape[:-1], -1), None


_project_frozen.defvjp(lambda inputs, weight: (_project_frozen(inputs, weight), weight), _pull_back)


def linears_of(block: Any) -> dict[str, Linear]:
    return {name: part for name, part in sorted(vars(block).items()) if isinstance(part, Linear)}


def with_linears(tree: Tree, change: Callable[[str, Linear], Any]) -> Tree:
    """A copy in which `change(name, linear)` stands for each `Linear`."""

    def visit(path: jax.tree_util.KeyPath, node: Any) -> Any:
        return change(jax.tree_util.keystr(path[-1:], simple=True), node) if isinstance(node, Linear) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda node: isinstance(node, Linear))


def cast_linears(tree: Tree, compute_type: str) -> Tree:
    """Tables and norms stay in float32, so that the gradients of a row that is read often are summed in it."""

    def cast(_: str, linear: Linear) -> Linear:
        return (
            linear if isinstance(linear, MixedLinear) else linear.with_weight(linear.weight[...].astype(compute_type))
        )

    return with_linears(tree, cast)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))
        self.epsilon = epsilon

    def __call__(self, states: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        centred = states - states.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)
        return centred * scale * self.weight[...] + self.bias[...]


def split_heads(states: Float[Array, "rows length width"], size: int) -> Float[Array, "rows heads length size"]:
    return states.reshape(*states.shape[:2], -1, size).swapaxes(1, 2)


@jax.custom_batching.custom_vmap
def write_slot(
    cache: Float[Array, "*heads slots size"], new: Float[Array, "*heads length size"], slot: Int[Array, "*length"]
) -> Float[Array, "*heads slots size"]:
    """Left to itself, XLA transposes the keys, and then cannot make one GPU kernel of a step's attention."""
    if slot.ndim:  # Each position has a slot of its own.
        return cache.at[..., slot, :].set(new, mode="drop")
    written = jax.lax.dynamic_update_slice_in_dim(cache, new, slot, cache.ndim - 2)
    return with_layout_constraint(written, Layout(tuple(range(cache.ndim))))


@write_slot.def_vmap
def _write_slot_of_each(_: int, mapped: list[bool], cache: Array, new: Array, slot: Array) -> tuple[Array, bool]:
    """JAX's own rule makes a scatter, which costs a GPU one more kernel in every block."""
    assert mapped == [True, True, False]
    return write_slot(cache, new, slot), True


def attend(
    queries: Float[Array, "rows heads length size"],
    keys: Float[Array, "rows key_heads keys size"],
    values: Float[Array, "rows key_heads keys size"],
    mask: Bool[Array, "rows length keys"],
    drop: Callable[[Array], Array] = lambda weights: weights,
) -> Float[Array, "rows heads length size"]:
    """The query heads that share one head of keys count as more positions, so the keys are never repeated."""
    rows, heads, length, size = queries.shape
    grouped = queries.reshape(rows, keys.shape[1], -1, size)
    scores = jnp.einsum("rhqs,rhks->rhqk", grouped, keys, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores.reshape(rows, heads, length, -1) * size**-0.5, MASKED))
    weights = drop(weights).astype(values.dtype).reshape(scores.shape)
    return jnp.einsum("rhqk,rhks->rhqs", weights, values).reshape(queries.shape)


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
