"""Towers with LoRA adapters, and their gradients."""

from functools import partial

import jax
import numpy as np

from mpdl_jax.models.backbone import PLAIN
from mpdl_jax.models.likelihood import weighted_loss
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.state import put_base
from mpdl_jax.runtime.devices import Devices
from tests.model.towers import micro_batches


def frozen(base):
    return put_base(base, 16, Devices.of(jax.devices()))


def trained_tower(base, seed=0):
    rng = np.random.default_rng(seed)
    tower = Tower.new(base.backbone(), 3, rng, prefix=base.tokenizer.template.prefix)
    return jax.tree.map(lambda array: array + np.float32(rng.normal(0, 0.1, array.shape)), tower)


@partial(jax.jit, static_argnums=3)
def _gradient(tower, backbone, batch, options):
    return jax.value_and_grad(lambda tower: weighted_loss(tower.on(backbone), batch, options, 0.0)[0])(tower)


def loss_and_gradients(base, tower, groups, options=PLAIN):
    batches = [batch for pairs in groups for batch in micro_batches(pairs, 2, base.tokenizer.template)]
    return jax.tree.map(lambda *parts: np.sum(parts, 0), *(_gradient(tower, frozen(base), b, options) for b in batches))
