"""The arrays that a run's model consists of: its towers and discriminators, and what stays frozen under them."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.batches import randomness
from data_pipeline.template import Template
from mpdl_jax.method.mappings import X_TO_Y, Towers
from mpdl_jax.method.pieces import PAPER_DISCRIMINATORS
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.discriminators import Classifier
from mpdl_jax.models.layers import MixedLinear, with_linears
from mpdl_jax.models.pretrained import BaseModel
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.platform import Platform
from mpdl_jax.settings.config import Config


class Frozen(NamedTuple):
    """What a model reads and training never changes."""

    base: Backbone | None  # Only under LoRA adapters.
    own_embeddings: Float[Array, "vocabulary width"] | None  # The base model's, where its backbone is not kept.

    @property
    def embeddings(self) -> Any:
        return self.own_embeddings if self.base is None else jax.tree.leaves(self.base.embedding)[0]


def initial_weights(config: Config, backbone: Backbone, template: Template) -> tuple[Towers[Tower], dict[str, Any]]:
    """Algorithm 1, line 1: the towers and the paper's discriminators. On the host, the towers share their memory."""
    model, width, rng = config.model, backbone.sizes.width, randomness(config.seed, "discriminators")
    tower = Tower.new(backbone, model.adapter_rank, randomness(config.seed, "adapters"), model.form, template.prefix)
    networks = {name: Classifier(config.method.discriminator, width, rng) for name in PAPER_DISCRIMINATORS}
    return Towers(tower.off_for(X_TO_Y.tag) if model.keep_base else tower, tower), networks


def put_frozen(kept: BaseModel | Float[np.ndarray, "vocabulary width"], devices: Devices) -> Frozen:
    """`kept` is the whole base under adapters, which is emptied into the devices, or else only its embeddings."""
    if isinstance(kept, BaseModel):
        base = kept.move_backbone(lambda array: devices.put(_frozen(array, devices.platform), devices.replicated))
        return Frozen(in_compute_type(base, devices.platform), None)
    return devices.put(Frozen(None, kept), devices.replicated)  # type: ignore[arg-type]


def in_compute_type(backbone: Backbone, platform: Platform) -> Backbone:
    cast = jax.tree.map(lambda array: _frozen(array, platform), backbone)
    return with_linears(cast, lambda _, linear: MixedLinear.of(linear)) if platform.amx else cast


def _frozen(array: Any, platform: Platform) -> Any:
    """A frozen model's tables get no gradient, so they are cast like its other matrices."""
    kind = "bfloat16" if platform.amx else platform.compute_type
    return array.astype(kind if array.ndim > 1 else "float32", copy=False)
