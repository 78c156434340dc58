"""Everything that training changes. With the step number and any frozen base, it is all that a resumed run needs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import ArrayLike, Float, Int

from data_pipeline.batches import randomness
from data_pipeline.errors import UserError
from data_pipeline.template import Template
from mpdl_jax.method.mappings import Towers
from mpdl_jax.method.pieces import PAPER_DISCRIMINATORS, Discriminator
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.discriminators import Classifier
from mpdl_jax.models.tensors import blank_backbone
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.checkpoints import OPTIMIZER, OWN_DISCRIMINATORS, WEIGHTS
from mpdl_jax.runs.state import Frozen, base_layout, initial_weights
from mpdl_jax.runtime.devices import Devices, layout
from mpdl_jax.settings.config import Config

INITIAL_LOSS_SCALE = 2.0**14


class Optimizer(NamedTuple):
    towers: optax.ScaleByAdamState
    discriminators: dict[str, optax.ScaleByAdamState]  # D_x starts later, so each needs its own step count.
    loss_scale: Float[ArrayLike, ""]  # Used in float16 only.
    applied_in_a_row: Int[ArrayLike, ""]
    skipped_in_a_row: Int[ArrayLike, ""]


class TrainState(NamedTuple):
    towers: Towers[Tower]
    discriminators: dict[str, Any]  # Their networks.
    optimizer: Optimizer


def initial_state(
    config: Config, backbone: Backbone, template: Template, discriminators: Mapping[str, Discriminator] | None = None
) -> TrainState:
    """It is made on the host, where the zeros take no memory."""
    (towers, networks), width = initial_weights(config, backbone, template), backbone.sizes.width
    for name, own in (discriminators or {}).items():
        rng = randomness(config.seed, f"discriminator {name}")
        if own.network:
            networks[name] = _checked(name, own.network(width, nnx.Rngs(int(rng.integers(2**31)))))
        elif name not in networks:
            networks[name] = Classifier(config.method.discriminator, width, rng)

    def moments(parameters: object) -> optax.ScaleByAdamState:
        zeros = jax.tree.map(lambda array: np.broadcast_to(np.float32(0), array.shape), parameters)
        return optax.ScaleByAdamState(np.int32(0), zeros, zeros)

    each = {name: moments(network) for name, network in networks.items()}
    optimizer = Optimizer(moments(towers), each, np.float32(INITIAL_LOSS_SCALE), np.int32(0), np.int32(0))
    return TrainState(towers, networks, optimizer)


def state_layout(
    config: Config,
    architecture: Architecture,
    template: Template,
    devices: Devices,
    discriminators: Mapping[str, Discriminator] | None = None,
) -> TrainState:
    """Each array's shape, type and sharding."""

    def describe(array: np.ndarray) -> jax.ShapeDtypeStruct:
        sharding = devices.sliced(array) if config.machine.shard_state else devices.replicated
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(describe, initial_state(config, blank_backbone(architecture), template, discriminators))


def frozen_layout(config: Config, architecture: Architecture, devices: Devices) -> Frozen:
    if config.model.adapter_rank:
        return Frozen(base_layout(architecture, config.model.weight_bits, devices), None)
    return Frozen(None, layout(blank_backbone(architecture).embedding[...], devices.replicated))


def checkpoint_items(state: TrainState) -> dict[str, Any]:
    """A researcher's discriminators are an item of their own, so that the run can be used without their code."""
    ours = {name: one for name, one in state.discriminators.items() if name.partition("-")[0] in PAPER_DISCRIMINATORS}
    own = {name: network for name, network in state.discriminators.items() if name not in ours}
    items = dict(zip((*WEIGHTS, OPTIMIZER), (*state.towers, ours, state.optimizer), strict=True))
    return items | ({OWN_DISCRIMINATORS: own} if own else {})


def from_items(items: Mapping[str, Any]) -> TrainState:
    forward, backward, discriminators = (items[item] for item in WEIGHTS)
    return TrainState(Towers(forward, backward), discriminators | items.get(OWN_DISCRIMINATORS, {}), items[OPTIMIZER])


def _checked(name: str, network: Any) -> Any:
    arrays = jax.tree.leaves(network)
    if not arrays or not all(getattr(array, "dtype", None) == np.float32 for array in arrays):
        raise UserError(
            f"The network of the discriminator {name} must be a Flax NNX module that holds only float32 weights. "
            "It can have no dropout, or other random state."
        )
    return network
