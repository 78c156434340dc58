"""LoRA adapters whose ranks are gated by the mapping's tag: ΔW = up · diag(tag · tags) · down.

So the rows of one batch can run different mappings, and any one mapping merges exactly into the base's weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.backbone import Backbone, Block, Steering
from mpdl_jax.models.layers import Linear, linears_of, saved, with_linears
from mpdl_jax.models.products import project
from mpdl_jax.models.tensors import blank_backbone, joined, split
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.runtime.platform import Platform

MANY_TOKENS = 128  # From here on, a CPU gains by converting the adapters to the compute type.
GATE_SPREAD = 0.5  # Gates start near 1 but unlike, so that the first gradient already tells the mappings apart.


class Adapter(NamedTuple):
    """For the same `Linear` of every block. A whole model has few arrays, which makes its programs quick to launch."""

    down: Float[Array, "*blocks rank inputs"]
    up: Float[Array, "*blocks outputs rank"]
    tags: Float[Array, "*blocks tags rank"]

    def gates(self, tags: Float[Array, "*rows tags"], platform: Platform) -> Float[Array, "*rows rank"]:
        if platform.cpu_kernels:
            return tags @ self.tags
        return (tags[..., None] * self.tags).sum(-2)  # Unlike a matrix product, this costs a GPU no kernel.


Adapters = dict[str, Adapter]  # By the name of the block's Linear.
LowRank = dict[str, tuple[np.ndarray, np.ndarray]]  # `up` and `down`, by the name of the weight that they change.


class Adapted(NamedTuple):
    """Stands in for a `Linear`."""

    linear: Linear
    adapter: Adapter
    tags: Float[Array, "rows length tags"]

    def __call__(self, inputs: Float[Array, "rows length inputs"], platform: Platform) -> Array:
        is_few = inputs[..., 0].size < MANY_TOKENS
        own = replace(platform, compute_type=platform.activation_type) if is_few else platform
        low = saved(project(inputs, self.adapter.down, own), "float32") * self.adapter.gates(self.tags, platform)
        outputs = self.linear.product(inputs, platform) + project(low, self.adapter.up, own)
        return saved(outputs, platform.compute_type)


def new_adapters(backbone: Backbone, rank: int, rng: np.random.Generator, count: int) -> Adapters:
    """On the host. `up` is zero, so every mapping starts as the base model. `count` is that of the tags."""

    def new(outputs: int, inputs: int) -> Adapter:
        down = rng.uniform(-1, 1, (blocks, rank, inputs)) / inputs**0.5
        tags = rng.normal(0.5, GATE_SPREAD, (blocks, count, rank))  # A mapping has two tags.
        return jax.tree.map(np.float32, Adapter(down, np.zeros((blocks, outputs, rank)), tags))  # type: ignore[arg-type]

    blocks = len(backbone.blocks)
    return {name: new(*linear.matrix.shape) for name, linear in linears_of(backbone.blocks[0]).items()}


def off_for(adapters: Adapters, tag: tuple[float, ...]) -> Adapters:
    """With zeros in the gates that `tag` reads, so that its mapping is the base model."""
    count = next(iter(adapters.values())).tags.shape[-2]
    kept = np.pad(np.equal(tag, 0), (0, count - len(tag)), constant_values=True)[:, None]
    return {name: adapter._replace(tags=adapter.tags * kept) for name, adapter in adapters.items()}


def adapting(adapters: Adapters, tags: Float[Array, "rows length tags"], platform: Platform) -> Steering:
    def apply(block: Block, own: Adapters, tags: Array) -> Block:
        return with_linears(block, lambda name, linear: Adapted(linear, own[name], tags))

    kind = platform.activation_type
    cast = {name: Adapter(a.down.astype(kind), a.up.astype(kind), a.tags) for name, a in adapters.items()}
    return Steering(apply, cast, tags)


def concatenate_adapters(several: Sequence[Adapters]) -> Adapters:
    """One set with all their ranks. It takes their tags side by side, and a row leaves the other sets' at zero."""

    def join(*each: Adapter) -> Adapter:
        down, up, tags = zip(*each, strict=True)
        return Adapter(jnp.concatenate(down, 1), jnp.concatenate(up, 2), jax.vmap(jax.scipy.linalg.block_diag)(*tags))

    return {name: join(*(adapters[name] for adapters in several)) for name in several[0]}


def low_rank(adapters: Adapters, tag: tuple[float, ...]) -> LowRank:
    """On the host: one mapping as plain LoRA, with its gates in `up`."""
    return {
        f"blocks.{block}.{name}.weight": (up * (np.asarray(tag, np.float32) @ tags), down)
        for name, adapter in jax.device_get(adapters).items()
        for block, (down, up, tags) in enumerate(zip(*adapter, strict=True))
    }


def merged_tensors(
    sizes: Architecture, stored: Mapping[str, Any], adapted: LowRank
) -> Iterator[tuple[str, np.ndarray]]:
    """On the host, one at a time, in float32: those of a plain model that runs one mapping."""
    for name in named_arrays(blank_backbone(sizes)):
        array = joined(sizes, name, stored).astype(np.float32)
        if name in adapted:
            array += np.matmul(*adapted[name])
        yield from split(sizes, name, array).items()
