"""D_x and D_ỹ: how much a text is like a real context, and like real S1 text."""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.dropout import Dropout
from mpdl_jax.models.layers import LayerNorm, Linear, attend
from mpdl_jax.models.pretrained.gpt2_tensors import tensor_shapes
from mpdl_jax.models.tower import Block, mean_attention

T = TypeVar("T")
WIDTH, HEADS = 256, 4
LAYERS = {"ffn": 0, "transformer2": 2, "transformer8": 8}


class Discriminators(NamedTuple, Generic[T]):
    """One thing for each discriminator."""

    context: T
    style: T


class Discriminator(nnx.Module):
    """Three dense layers over the mean token embedding; in the Transformer kinds, an encoder comes first."""

    def __init__(self, kind: str, embedding_width: int, rng: np.random.Generator) -> None:
        def linear(inputs: int, outputs: int, gain: float = 1.0) -> Linear:
            weight = gain * rng.standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)
            return Linear(weight, np.zeros(outputs, np.float32))

        self.first, self.second = linear(embedding_width, WIDTH), linear(WIDTH, WIDTH)
        self.last = linear(WIDTH, 1, gain=0.0)  # Untrained, it gives every text 0.5.
        self.encoder = Encoder(LAYERS[kind], rng) if LAYERS[kind] else None

    def __call__(
        self,
        embeddings: Float[Array, "vocabulary width"],
        tokens: Int[Array, "rows length"],
        lengths: Int[Array, " rows"],
    ) -> Float[Array, " rows"]:
        """Logits. `embeddings` are the base model's, and frozen."""
        present = jnp.arange(tokens.shape[1]) < lengths[:, None]

        def pool(states: Array) -> Array:
            return (states * present[..., None]).sum(1) / jnp.maximum(lengths, 1)[:, None]

        if self.encoder is None:
            hidden = jax.nn.relu(self.first(jax.nn.standardize(pool(embeddings[tokens]))))
        else:
            hidden = pool(self.encoder(self.first(jax.nn.standardize(embeddings[tokens])), present))
        return self.last(jax.nn.relu(self.second(hidden)))[:, 0]


class Encoder(nnx.Module):
    def __init__(self, layers: int, rng: np.random.Generator) -> None:
        architecture = Architecture(layers, WIDTH, HEADS, 4 * WIDTH, vocabulary_size=1, positions=1)
        tensors = {
            name: 0.02 * rng.standard_normal(shape, np.float32)
            if len(shape) > 1
            else np.full(shape, name.endswith("weight"), np.float32)
            for name, shape in tensor_shapes(architecture).items()
        }
        self.blocks = nnx.data([Block(architecture, tensors, f"h.{number}") for number in range(layers)])
        self.norm = LayerNorm(tensors, "ln_f", architecture.norm_epsilon)

    def __call__(self, states: Float[Array, "rows length width"], present: Array) -> Float[Array, "rows length width"]:
        angles = jnp.arange(states.shape[1])[:, None] * 1e-4 ** jnp.linspace(0, 1, WIDTH // 2)
        states += jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)
        for block in self.blocks:
            attended = mean_attention(attend, *block.queries_keys_values(states), (present[:, None],))
            states = block.finish(states, attended, jnp.zeros(()), Dropout(jnp.zeros((), jnp.uint32)))
        return self.norm(states)
