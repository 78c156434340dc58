"""Greedy, temperature, top-k and top-p decoding. It knows no model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from mpdl_jax.config import Decoding
from mpdl_jax.decoding.loop import Advance, Logits, Loop, Text, forbid

Keys = UInt32[Array, "rows 2"]
SHED_FACTOR = 4
FEWEST_ROWS = 4


class Live(NamedTuple):
    """The rows that are being decoded."""

    origins: Int[Array, " rows"]
    tokens: Int[Array, "rows steps"]
    done: Bool[Array, " rows"]
    keys: Keys
    cache: Any


Carry = tuple[Int[Array, ""], Live]


def sample(
    advance: Advance, cache: Any, keys: Keys, wanted: Bool[Array, " rows"], settings: Decoding, loop: Loop
) -> Text:
    """A row's text depends on its own key alone. Rows that are not `wanted` stay empty."""

    def decode_token(carry: Carry) -> Carry:
        step, live = carry
        last = jnp.where(step == 0, loop.end_id, live.tokens[:, step - 1])
        logits, cache = advance(last, live.cache, step)
        logits = forbid(logits, live.tokens, step, settings, loop.end_id)
        chosen = choose(logits, jax.vmap(jax.random.fold_in, (0, None))(live.keys, step), settings)
        chosen = jnp.where(live.done, loop.end_id, chosen)
        done = (chosen == loop.end_id) | (step >= loop.max_tokens)
        return step + 1, live._replace(tokens=live.tokens.at[:, step].set(chosen), done=done, cache=cache)

    tokens = jnp.full((len(keys), loop.steps), loop.end_id)
    step, live = jnp.int32(0), Live(jnp.arange(len(keys)), tokens, ~wanted, keys, cache)
    while True:
        fewer = len(live.done) // SHED_FACTOR
        kept = fewer if loop.shed_rows and fewer >= FEWEST_ROWS else 0
        step, live = loop.run(lambda carry, kept=kept: (~carry[1].done).sum() > kept, decode_token, (step, live))  # type: ignore[misc]
        tokens = tokens.at[live.origins].set(live.tokens)
        if not kept:
            return loop.text(tokens)
        live = take_rows(live, jnp.argsort(live.done)[:kept])


def take_rows(tree: Any, rows: Int[Array, " chosen"]) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)


def choose(logits: Logits, keys: Keys, settings: Decoding) -> Int[Array, " rows"]:
    if not settings.top_k and settings.top_p == 1:
        return jax.vmap(jax.random.categorical)(keys, logits / settings.temperature)
    best, candidates = jax.lax.top_k(logits, min(settings.top_k or logits.shape[1], logits.shape[1]))
    best /= settings.temperature
    if settings.top_p < 1:
        shares = jax.nn.softmax(best)
        best = jnp.where(shares.cumsum(1) - shares < settings.top_p, best, -jnp.inf)
    return candidates[jnp.arange(len(logits)), jax.vmap(jax.random.categorical)(keys, best)]
