"""Everything that training changes. With the step number, it is all that a resumed run needs."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import ArrayLike, Float, Int

from data_pipeline.batches import randomness
from mpdl_jax.method.mappings import Towers
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.discriminators import Discriminator, Discriminators
from mpdl_jax.models.layers import Tensors
from mpdl_jax.models.pretrained.gpt2_tensors import tensor_shapes
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.settings.config import Config

INITIAL_LOSS_SCALE = 2.0**14


class Optimizer(NamedTuple):
    towers: optax.ScaleByAdamState
    discriminators: Discriminators[optax.ScaleByAdamState]  # D_x starts later, so it needs its own step count.
    loss_scale: Float[ArrayLike, ""]  # Used in float16 only.
    streak: Int[ArrayLike, ""]  # Updates in a row that were applied; below 0, that were skipped.


class TrainState(NamedTuple):
    towers: Towers[Tower]
    discriminators: Discriminators[Discriminator]
    optimizer: Optimizer


def initial_state(config: Config, architecture: Architecture, tensors: Tensors) -> TrainState:
    """Algorithm 1, line 1. On the host, where the towers share their memory and the zeros take none."""
    tower = Tower(architecture, tensors, config.model.form)
    rng = randomness(config.seed, "discriminators")
    towers = Towers(tower, tower)
    discriminators = Discriminators(
        *(Discriminator(config.method.discriminator, architecture.width, rng) for _ in "xy")
    )

    def moments(parameters: object) -> optax.ScaleByAdamState:
        zeros = jax.tree.map(lambda array: np.broadcast_to(np.float32(0), array.shape), parameters)
        return optax.ScaleByAdamState(np.int32(0), zeros, zeros)

    each = Discriminators(*map(moments, discriminators))
    optimizer = Optimizer(moments(towers), each, np.float32(INITIAL_LOSS_SCALE), np.int32(0))
    return TrainState(towers, discriminators, optimizer)


def state_layout(config: Config, architecture: Architecture, devices: Devices) -> TrainState:
    """Each array's shape, type and sharding."""
    blank = {name: np.broadcast_to(np.float32(0), shape) for name, shape in tensor_shapes(architecture).items()}

    def describe(array: np.ndarray) -> jax.ShapeDtypeStruct:
        sharding = devices.sliced(array) if config.machine.shard_state else devices.replicated
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(describe, initial_state(config, architecture, blank))
