"""The networks of D_x and D_ỹ: how much a text is like a real context, and like real S1 text."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from mpdl_jax.models.attention import attend
from mpdl_jax.models.backbone import States, mean_attention
from mpdl_jax.models.dropout import NO_DROPOUT
from mpdl_jax.models.families.gpt2 import GPT2Architecture, GPT2Block
from mpdl_jax.models.layers import LayerNorm, Linear, with_linears
from mpdl_jax.runtime.platform import FLOAT32

WIDTH, HEADS = 256, 4
LAYERS = {"ffn": 0, "transformer2": 2, "transformer8": 8}
Present = Bool[Array, "rows length"]


def classify(
    network: Any,
    embeddings: Float[Array, "vocabulary width"],
    tokens: Int[Array, "rows length"],
    lengths: Int[Array, " rows"],
) -> Float[Array, " rows"]:
    """The logits of any discriminator's network. `embeddings` are the base model's, and frozen."""
    return network(embeddings[tokens].astype(jnp.float32), jnp.arange(tokens.shape[1]) < lengths[:, None])


class Classifier(nnx.Module):
    """Three dense layers over the mean token embedding; in the Transformer kinds, an encoder comes first."""

    def __init__(self, kind: str, embedding_width: int, rng: np.random.Generator) -> None:
        def linear(inputs: int, outputs: int, gain: float = 1.0) -> Linear:
            weight = gain * rng.standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)
            return Linear(weight, np.zeros(outputs, np.float32))

        self.first, self.second = linear(embedding_width, WIDTH), linear(WIDTH, WIDTH)
        self.last = linear(WIDTH, 1, gain=0.0)  # Untrained, it gives every text 0.5.
        self.encoder = Encoder(LAYERS[kind], rng) if LAYERS[kind] else None

    def __call__(self, embedded: States, present: Present) -> Float[Array, " rows"]:
        def pool(states: Array) -> Array:
            return (states * present[..., None]).sum(1) / jnp.maximum(present.sum(1), 1)[:, None]

        if self.encoder is None:
            hidden = jax.nn.relu(self.first(jax.nn.standardize(pool(embedded))))
        else:
            hidden = pool(self.encoder(self.first(jax.nn.standardize(embedded)), present))
        return self.last(jax.nn.relu(self.second(hidden)))[:, 0]


class Encoder(nnx.Module):
    def __init__(self, layers: int, rng: np.random.Generator) -> None:
        def drawn(_: str, linear: Linear) -> Linear:
            return linear.with_weight(0.02 * rng.standard_normal(linear.weight[...].shape[::-1], np.float32).T)

        sizes = GPT2Architecture(n_embd=WIDTH, n_head=HEADS)
        self.blocks = nnx.data([with_linears(GPT2Block(sizes), drawn) for _ in range(layers)])
        self.norm = LayerNorm(WIDTH, sizes.norm_epsilon)

    def __call__(self, states: States, present: Present) -> States:
        angles = jnp.arange(states.shape[1])[:, None] * 1e-4 ** jnp.linspace(0, 1, WIDTH // 2)
        states += jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)
        for block in self.blocks:
            attended = mean_attention(attend, *block.queries_keys_values(states, None, FLOAT32), (present[:, None],))
            states = block.finish(states, attended, NO_DROPOUT, FLOAT32)
        return self.norm(states)
