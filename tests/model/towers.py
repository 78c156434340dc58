"""Small towers and batches for the model's tests."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from data_pipeline.packing import Examples, Packer
from data_pipeline.template import Template
from mpdl_jax.decoding.decoder import Decoder, Pass, row_keys
from mpdl_jax.method.mappings import X_TO_S
from mpdl_jax.models.backbone import PLAIN
from mpdl_jax.models.families.gpt2 import GPT2Architecture
from mpdl_jax.models.incremental import Decodable
from mpdl_jax.models.likelihood import weighted_loss
from mpdl_jax.models.tensors import from_tensors
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.platform import CPU, Platform
from tests.tiny import tiny_tensors

VOCABULARY, END = 12, 11
TEMPLATE = Template.plain(END)
ON_CPU, ON_ACCELERATOR = replace(CPU, skip_padding_from=0), Platform("gpu", "float32")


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
    sizes = GPT2Architecture(n_layer=2, n_embd=32, n_head=4, vocab_size=VOCABULARY, n_positions=128)
    backbone = from_tensors(sizes, tiny_tensors(vocabulary=VOCABULARY, seed=seed, scale=0.3))
    tags = np.random.default_rng(seed).normal(0, 0.3, (4, 32)).astype(np.float32)
    return jax.tree.map(jnp.asarray, Tower(backbone, tags, None, form))


def sentences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(END, size=length).astype(np.int32) for length in lengths]


def examples(count=6):
    pairs = zip(sentences(np.resize([3, 9, 1, 5], count)), sentences(np.resize([4, 0, 8], count), 1), strict=True)
    return [Example(*pair, X_TO_S.tag, 0.5 + number, 0, noise=number) for number, pair in enumerate(pairs)]


def micro_batches(chosen, rows=2, template=TEMPLATE):
    return list(Packer(32, (rows,), 1, template).pack(as_groups(chosen)))


_gradient = jax.jit(jax.value_and_grad(lambda *arguments: weighted_loss(*arguments)[0]), static_argnums=(2, 3))


def loss_and_gradients(tower, batches, options=PLAIN, smoothing=0.0):
    return jax.tree.map(
        lambda *parts: np.sum(parts, 0), *(_gradient(tower, batch, options, smoothing) for batch in batches)
    )


def decode(passes, platform, template=TEMPLATE, base=None, rows=16, most=10):
    """Each pass is (tower, mapping, sources, settings, seed). They share one loop."""
    decoder = Decoder(replace(Devices.of(jax.devices()), platform=platform), template, most, together=True)
    asked = (
        Pass(tower, mapping.tag, decoder.put(sources, rows), row_keys(seed, "test", 0, rows), settings)
        for tower, mapping, sources, settings, seed in passes
    )
    return decoder(partial(Decodable, base=base), *asked)


def assert_close(first, second, tolerance=1e-4):
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * max(np.abs(other).max(), 1))
