"""The parts of a Transformer block. Products run in the weights' type; sums and norms in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Float

from mpdl_jax.models.matrices import FrozenMatrix, Matrix, is_frozen
from mpdl_jax.models.products import project
from mpdl_jax.runtime.devices import Tree
from mpdl_jax.runtime.platform import FLOAT32, Platform

SAVED = "saved"


class Linear(nnx.Module):
    def __init__(self, weight: Matrix | ArrayLike, bias: Float[ArrayLike, " outputs"] | None) -> None:
        self.weight: Any = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    @classmethod
    def zeros(cls, inputs: int, outputs: int, bias: bool = True) -> "Linear":
        return cls(jnp.zeros((outputs, inputs)), jnp.zeros(outputs) if bias else None)

    @property
    def matrix(self) -> Any:
        return value_of(self.weight)

    def with_weight(self, weight: Matrix | ArrayLike) -> "Linear":
        return Linear(weight, None if self.bias is None else value_of(self.bias))

    def __call__(
        self, inputs: Float[Array, "*rows inputs"], platform: Platform = FLOAT32
    ) -> Float[Array, "*rows outputs"]:
        return saved(self.product(inputs, platform), platform.compute_type)

    def product(self, inputs: Float[Array, "*rows inputs"], platform: Platform) -> Float[Array, "*rows outputs"]:
        outputs = project(inputs, self.matrix, platform)
        return outputs if self.bias is None else outputs + self.bias[...]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def saved(outputs: Float[Array, "*shape"], kind: str) -> Float[Array, "*shape"]:
    """Marks what a backward pass keeps, in this type, and does not compute again."""
    return outputs


def as_saved(outputs: Float[Array, "*shape"], kind: str) -> Float[Array, "*shape"]:
    """As bits, since a CPU would convert all blocks' 16-bit floats at every turn of a loop."""
    bits = jax.lax.bitcast_convert_type(outputs.astype(kind), f"uint{8 * jnp.dtype(kind).itemsize}")
    return jax.lax.bitcast_convert_type(checkpoint_name(bits, SAVED), kind).astype(jnp.float32)


saved.defjvp(lambda kind, primals, tangents: (as_saved(primals[0], kind), tangents[0]))


def value_of(parameter: nnx.Param) -> Any:
    """Unlike `parameter[...]`, it also gives what is no array."""
    return jax.tree.leaves(parameter, lambda node: node is not parameter)[0]


def linears_of(block: Any) -> dict[str, Linear]:
    return {name: part for name, part in sorted(vars(block).items()) if isinstance(part, Linear)}


def with_linears(tree: Tree, change: Callable[[str, Linear], Any]) -> Tree:
    """A copy in which `change(name, linear)` stands for each `Linear`."""

    def visit(path: jax.tree_util.KeyPath, node: Any) -> Any:
        return change(jax.tree_util.keystr(path[-1:], simple=True), node) if isinstance(node, Linear) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda node: isinstance(node, Linear))


def cast_linears(tree: Tree, compute_type: str, frozen: bool = False) -> Tree:
    """Tables and norms stay in float32, so that the gradients of a row that is read often are summed in it."""

    def cast(_: str, linear: Linear) -> Linear:
        if is_frozen(linear.matrix):
            return linear
        matrix = linear.matrix.astype(compute_type)
        return linear.with_weight(FrozenMatrix(matrix) if frozen else matrix)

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
