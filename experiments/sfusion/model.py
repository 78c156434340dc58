"""Two GRU encoders and one GRU decoder around one latent space, and the losses that fuse it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from mpdl_jax.decoding.loop import TokenLoop
from mpdl_jax.decoding.sampling import sample
from mpdl_jax.decoding.text import Text
from mpdl_jax.settings.config import Decoding

END = 0
WIDTH = 256
NOISE = 0.1
Points = Float[Array, "rows width"]


class Losses(NamedTuple):
    reply: Float[Array, ""]
    smooth_dialogue: Float[Array, ""]
    smooth_style: Float[Array, ""]
    fusion: Float[Array, ""]


class GRU(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.cell = nnx.GRUCell(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, start: Points, inputs: Float[Array, "rows length width"]) -> Float[Array, "rows length width"]:
        return jax.lax.scan(lambda state, step: self.cell(state, step), start, inputs.swapaxes(0, 1))[1].swapaxes(0, 1)


class SFusion(nnx.Module):
    def __init__(self, vocabulary_size: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocabulary_size, WIDTH, embedding_init=nnx.initializers.normal(0.5), rngs=rngs)
        self.context_encoder, self.sentence_encoder, self.decoder = GRU(rngs), GRU(rngs), GRU(rngs)
        self.head = nnx.Linear(WIDTH, vocabulary_size, rngs=rngs)

    def encode(self, encoder: GRU, text: Text) -> Points:
        states = encoder(jnp.zeros((len(text.tokens), WIDTH)), self.embed(text.tokens))
        return states[jnp.arange(len(states)), text.lengths - 1]

    def nll(self, points: Points, text: Text) -> Float[Array, " rows"]:
        """For each token, the end token included."""
        logits = self.head(self.decoder(points, self.embed(jnp.pad(text.tokens, ((0, 0), (1, 0))))))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.pad(text.tokens, ((0, 0), (0, 1))))
        return losses.mean(1, where=jnp.arange(losses.shape[1]) <= text.lengths[:, None])

    def losses(self, contexts: Text, replies: Text, styled: Text, key: Array) -> Losses:
        x = self.encode(self.context_encoder, contexts)
        y, s = self.encode(self.sentence_encoder, replies), self.encode(self.sentence_encoder, styled)
        share_key, noise_key = jax.random.split(key)
        shares, noise = jax.random.uniform(share_key, (2, len(x))), NOISE * jax.random.normal(noise_key, (2, *x.shape))
        toward_reply = x + shares[0, :, None] * (y - x) + noise[0]
        toward_style = y + shares[1, :, None] * (s - y) + noise[1]
        smooth_style = (1 - shares[1]) * self.nll(toward_style, replies) + shares[1] * self.nll(toward_style, styled)
        return Losses(
            self.nll(x, replies).mean(),
            self.nll(toward_reply, replies).mean(),
            smooth_style.mean(),
            fusion_loss(x, y, s),
        )

    def propose(
        self, contexts: Text, radius: Float[Array, ""], key: Array, max_tokens: int
    ) -> tuple[Text, Float[Array, " rows"]]:
        """Decodes a random point around each context's own, and gives the text's NLL from that context."""
        centres = self.encode(self.context_encoder, contexts)
        points = centres + radius * jax.random.normal(key, centres.shape)

        def advance(tokens: Int[Array, " rows"], state: Points, _: Array) -> tuple[Array, Points]:
            state, output = self.decoder.cell(state, self.embed(tokens))
            return self.head(output), state

        keys, greedy = jnp.zeros((len(points), 2), jnp.uint32), Decoding(min_tokens=1, no_repeat_ngram=2)
        texts = sample(advance, points, keys, contexts.lengths > 0, [greedy], TokenLoop(END, max_tokens))
        return texts, self.nll(centres, texts)


def fusion_loss(x: Points, y: Points, s: Points) -> Float[Array, ""]:
    """Pulls a context toward its reply and the nearest style sentence, and spreads out the tightest set."""

    def distances(first: Points, second: Points) -> Float[Array, "rows rows"]:
        return jnp.sqrt(jnp.square(first[:, None] - second).mean(-1) + 1e-8)

    def spread(points: Points) -> Float[Array, ""]:
        return jnp.where(jnp.eye(len(points), dtype=bool), jnp.inf, distances(points, points)).min(1).mean()

    pull = (jnp.diagonal(distances(x, y)).mean() + distances(x, s).min(1).mean()) / 2
    return pull - jnp.array([spread(points) for points in (x, y, s)]).min() if len(x) > 1 else pull
