"""Small towers and batches for the model's tests."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from data_pipeline.packing import Examples, Packer
from mpdl_jax.method.mappings import X_TO_S
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.likelihood import weighted_nll
from mpdl_jax.models.tower import PLAIN, Tower
from tests.tiny import tiny_tensors

VOCABULARY, END = 12, 11


class Example(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    tag: tuple
    weight: float
    term: int
    noise: int = 0


def as_groups(chosen):
    return [Examples([source], [target], *rest) for source, target, *rest in chosen]


def small_tower(form="joint", seed=0):
    tower = Tower(
        Architecture(2, 32, 4, 128, VOCABULARY, 128), tiny_tensors(vocabulary=VOCABULARY, seed=seed, scale=0.3), form
    )
    tower = jax.tree.map(jnp.asarray, tower)
    tower.tags[...] = jnp.asarray(np.random.default_rng(seed).normal(0, 0.3, (4, 32)), jnp.float32)
    return tower


def sentences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(END, size=length).astype(np.int32) for length in lengths]


def examples(count=6):
    pairs = zip(sentences(np.resize([3, 9, 1, 5], count)), sentences(np.resize([4, 0, 8], count), 1), strict=True)
    return [Example(*pair, X_TO_S.tag, 0.5 + number, 0, noise=number) for number, pair in enumerate(pairs)]


def micro_batches(chosen, rows=2, end_id=END):
    return list(Packer(32, (rows,), 1, end_id).pack(as_groups(chosen)))


_gradient = jax.jit(jax.value_and_grad(lambda *arguments: weighted_nll(*arguments).sum()), static_argnums=(2, 3))


def loss_and_gradients(tower, batches, options=PLAIN, smoothing=0.0):
    return jax.tree.map(
        lambda *parts: np.sum(parts, 0), *(_gradient(tower, batch, options, smoothing) for batch in batches)
    )


def assert_close(first, second, tolerance=1e-4):
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * max(np.abs(other).max(), 1))
