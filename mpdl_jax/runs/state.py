"""The arrays that a run's model consists of: its towers and discriminators, and what stays frozen under them."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.batches import randomness
from data_pipeline.template import Template
from mpdl_jax.method.mappings import X_TO_Y, Towers
from mpdl_jax.method.pieces import PAPER_DISCRIMINATORS
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.discriminators import Classifier
from mpdl_jax.models.layers import value_of
from mpdl_jax.models.matrices import FrozenMatrix, quantized
from mpdl_jax.models.pretrained import BaseModel
from mpdl_jax.models.tensors import joined, map_arrays
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.styles import tag_count


class Frozen(NamedTuple):
    """What a model reads and training never changes."""

    base: Backbone | None  # Only under LoRA adapters.
    own_embeddings: Float[Array, "vocabulary width"] | None  # The base model's, where its backbone is not kept.

    @property
    def embeddings(self) -> Any:
        return self.own_embeddings if self.base is None else value_of(self.base.embedding)


def style_discriminator(number: int) -> str:
    """The name of a target style's D_ỹ. No researcher's can have a hyphen."""
    return f"style-{number + 1}" if number else "style"


def initial_weights(config: Config, backbone: Backbone, template: Template) -> tuple[Towers[Tower], dict[str, Any]]:
    """Algorithm 1, line 1: the towers and the paper's discriminators. On the host, the towers share their memory."""
    model, width, rng = config.model, backbone.sizes.width, randomness(config.seed, "discriminators")
    tags = tag_count(config.data)
    tower = Tower.new(
        backbone, model.adapter_rank, randomness(config.seed, "adapters"), model.form, template.prefix, tags
    )
    names = (*PAPER_DISCRIMINATORS, *(style_discriminator(n) for n in range(1, len(config.data.target_names))))
    networks = {name: Classifier(config.method.discriminator, width, rng) for name in names}
    return Towers(tower.off_for(X_TO_Y.tag) if model.keep_base else tower, tower), networks


def put_base(base: BaseModel, bits: int, devices: Devices) -> Backbone:
    """One tensor at a time, from its file to the devices, in its final type."""

    def place(name: str, shape: tuple[int, ...]) -> Any:
        array, layout = joined(sizes, name, base.stored), _layout(sizes, bits, devices, name, shape)
        kind, *scaled = (part.dtype for part in jax.tree.leaves(layout))
        parts = quantized(array) if scaled else [array.astype(kind, copy=False)]
        return devices.put(
            jax.tree.unflatten(jax.tree.structure(layout), parts), jax.tree.map(lambda part: part.sharding, layout)
        )

    sizes = base.architecture
    return map_arrays(sizes, place)


def base_layout(architecture: Architecture, bits: int, devices: Devices) -> Backbone:
    """Each array's shape, type and sharding."""
    return map_arrays(architecture, partial(_layout, architecture, bits, devices))


def _layout(architecture: Architecture, bits: int, devices: Devices, name: str, shape: tuple[int, ...]) -> Any:
    in_block = name.startswith("blocks.")
    if len(shape) == 1 or (architecture.wide_tables and not in_block):
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=devices.replicated)
    sharded = devices.shard_base and in_block and shape[0] % devices.count == 0
    described = partial(jax.ShapeDtypeStruct, sharding=devices.by_rows if sharded else devices.replicated)
    parts: Any = (described(shape, devices.platform.compute_type), None)
    if bits == 8:
        parts = described(shape, np.int8), described(shape[:1], np.float32)
    return FrozenMatrix(parts[0], parts[1], sharded)
