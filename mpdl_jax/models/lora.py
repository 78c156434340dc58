"""LoRA adapters whose ranks are gated by the mapping's tag: ΔW = up · diag(tag · tags) · down.

So the rows of one batch can run different mappings, and any one mapping merges exactly into the base's weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from data_pipeline.packing import TAGS
from mpdl_jax.models.backbone import Backbone, Block, Steering
from mpdl_jax.models.layers import Linear, linears_of, project, with_linears

GATE_SPREAD = 0.5  # Gates start near 1 but unlike, so that the first gradient already tells the mappings apart.


class Adapter(NamedTuple):
    """For the same `Linear` of every block. A whole model has few arrays, which makes its programs quick to launch."""

    down: Float[Array, "*blocks rank inputs"]
    up: Float[Array, "*blocks outputs rank"]
    tags: Float[Array, "*blocks tags rank"]

    def gates(self, tags: Float[Array, "*rows tags"]) -> Float[Array, "*rows rank"]:
        return (tags[..., None] * self.tags).sum(-2)  # Unlike a matrix product, this costs a GPU no kernel.


Adapters = dict[str, Adapter]  # By the name of the block's Linear.


class Adapted(NamedTuple):
    """Stands in for a `Linear`."""

    linear: Linear
    adapter: Adapter
    tags: Float[Array, "rows length tags"]

    def __call__(self, inputs: Float[Array, "rows length inputs"], weights_first: bool) -> Array:
        low = project(inputs, self.adapter.down) * self.adapter.gates(self.tags)
        return self.linear(inputs, weights_first) + project(low, self.adapter.up)


def new_adapters(backbone: Backbone, rank: int, rng: np.random.Generator) -> Adapters:
    """On the host. `up` is zero, so every mapping starts as the base model."""

    def new(outputs: int, inputs: int) -> Adapter:
        down = rng.uniform(-1, 1, (blocks, rank, inputs)) / inputs**0.5
        tags = rng.normal(0.5, GATE_SPREAD, (blocks, TAGS, rank))  # A mapping has two of the four tags.
        return jax.tree.map(np.float32, Adapter(down, np.zeros((blocks, outputs, rank)), tags))  # type: ignore[arg-type]

    blocks = len(backbone.blocks)
    return {
        name: new(*jax.tree.leaves(linear.weight)[0].shape) for name, linear in linears_of(backbone.blocks[0]).items()
    }


def off_for(adapters: Adapters, tag: tuple[float, ...]) -> Adapters:
    """With zeros in the gates that `tag` reads, so that its mapping is the base model."""
    kept = np.equal(tag, 0)[:, None]
    return {name: adapter._replace(tags=adapter.tags * kept) for name, adapter in adapters.items()}


def adapting(adapters: Adapters, tags: Float[Array, "rows length tags"], compute_type: Any) -> Steering:
    def apply(block: Block, own: Adapters, tags: Array) -> Block:
        return with_linears(block, lambda name, linear: Adapted(linear, own[name], tags))

    cast = {
        name: Adapter(a.down.astype(compute_type), a.up.astype(compute_type), a.tags) for name, a in adapters.items()
    }
    arrays, structure = jax.tree.flatten(cast)
    return Steering(
        apply, [jax.tree.unflatten(structure, own) for own in zip(*map(jnp.unstack, arrays), strict=True)], tags
    )


def concatenate_adapters(several: Sequence[Adapters]) -> Adapters:
    """One set with all their ranks. It takes their tags side by side, and a row leaves the other sets' at zero."""

    def join(*each: Adapter) -> Adapter:
        down, up, tags = zip(*each, strict=True)
        return Adapter(jnp.concatenate(down, 1), jnp.concatenate(up, 2), jax.vmap(jax.scipy.linalg.block_diag)(*tags))

    return {name: join(*(adapters[name] for adapters in several)) for name in several[0]}


def merged(backbone: Backbone, adapters: Adapters, tag: Float[ArrayLike, " tags"]) -> Backbone:
    """On the host: a plain model that runs one mapping."""

    def merge(number: int, block: Block) -> Block:
        def add(name: str, linear: Linear) -> Linear:
            down, up, tags = (np.asarray(array[number]) for array in adapters[name])
            return linear.with_weight(linear.weight[...] + (up * (np.asarray(tag, np.float32) @ tags)) @ down)

        return with_linears(block, add)

    plain = jax.tree.map(lambda array: array, backbone)
    plain.blocks = nnx.data([merge(*numbered) for numbered in enumerate(backbone.blocks)])
    return plain
