"""What sampling and beam search share: the token loop and the rules that forbid tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mpdl_jax.decoding.text import Text
from mpdl_jax.runtime.devices import AXIS
from mpdl_jax.runtime.platform import CPU, Platform
from mpdl_jax.settings.config import Decoding

NO_TOKEN = 2**30  # Beyond any vocabulary.
BROKEN = -1  # Stands where the logits were not finite.
Carry = TypeVar("Carry")
Logits = Float[Array, "rows vocabulary"]
# (last tokens, cache, step) -> (logits, cache). To shed rows or search beams, all its arrays must start with rows.
Advance = Callable[[Int[Array, " rows"], Any, Int[Array, ""]], tuple[Logits, Any]]


class TokenLoop(NamedTuple):
    end_id: int
    max_tokens: int
    platform: Platform = CPU
    other_ends: tuple[int, ...] = ()  # A text that ends with one of these gets `end_id` in its place.
    sentence_ends: tuple[int, ...] = ()
    shed_to: tuple[int, ...] = ()  # The batch shrinks to each of these sizes as its rows finish.
    lockstep: bool = False  # Every step needs every device, so none may leave before the others.

    @property
    def ends(self) -> tuple[int, ...]:
        return (self.end_id, *self.other_ends)

    @property
    def steps(self) -> int:
        """Room for the end token, in whole blocks."""
        return -(-(self.max_tokens + 1) // self.platform.block_steps) * self.platform.block_steps

    def run(self, going: Callable[[Carry], Bool[Array, ""]], step: Callable[[Carry], Carry], carry: Carry) -> Carry:
        def block(carry: Carry) -> Carry:
            return jax.lax.scan(lambda carry, _: (step(carry), None), carry, length=self.platform.block_steps)[0]

        def any_going(carry: Carry) -> Bool[Array, ""]:
            return jax.lax.pmax(going(carry).astype(jnp.int32), AXIS) > 0

        return jax.lax.while_loop(any_going if self.lockstep else going, block, carry)

    def text(self, tokens: Int[Array, "rows steps"]) -> Text:
        lengths = jnp.cumprod(tokens[:, : self.max_tokens + 1] != self.end_id, 1).sum(1)
        whole = (tokens[:, : self.max_tokens + 1] != BROKEN).all(1)
        kept = jnp.where(whole[:, None], tokens[:, : self.max_tokens], self.end_id)
        return Text(kept, jnp.minimum(lengths, self.max_tokens) * whole, (lengths <= self.max_tokens) & whole)


def are_finite(logits: Logits | np.ndarray) -> Any:
    """For each row. The padding's -inf is allowed. A vectorised maximum can lose a NaN, and a comparison cannot."""
    return (logits < jnp.inf).all(1)


def forbidden(
    tokens: Int[Array, "rows steps"], step: Int[Array, ""], settings: Decoding, ends: tuple[int, ...], xp: Any = jnp
) -> Int[Array, "rows places"]:
    """Returns an early end, and every token that would repeat an n-gram of the first `step`. The rest is NO_TOKEN.

    The server applies the same rule on the host, with numpy as `xp`.
    """
    banned = [xp.tile(xp.where(step < settings.min_tokens, xp.array(ends), NO_TOKEN), (len(tokens), 1))]
    if size := settings.no_repeat_ngram:
        places = xp.arange(tokens.shape[1])
        repeats = xp.broadcast_to((places >= size - 1) & (places < step), tokens.shape)
        for back in range(1, min(size, tokens.shape[1])):
            repeats = repeats & (xp.roll(tokens, back, 1) == tokens[:, step - back, None])
        banned.append(xp.where(repeats, tokens, NO_TOKEN))
    return xp.concatenate(banned, 1)


def in_nucleus(shares: Float[Array, "*rows choices"], top_p: float) -> Bool[Array, "*rows choices"]:
    """Says which choices top-p sampling keeps. The likeliest must come first."""
    return shares.cumsum(-1) - shares < top_p


def has_said_enough(
    last: Int[Array, " rows"], step: Int[Array, ""], soft_max_tokens: Int[Array, " rows"], loop: TokenLoop
) -> Bool[Array, " rows"]:
    """For the chains, which must stay on the device. Replies have the exact rule of inference/soft_limit.py."""
    return (soft_max_tokens > 0) & (step >= soft_max_tokens) & jnp.isin(last, jnp.array(loop.sentence_ends, int))


def forbid(logits: Logits, banned: Int[Array, "rows places"]) -> Logits:
    return logits.at[jnp.arange(len(logits))[:, None], banned].set(-jnp.inf, mode="drop")
