"""Beam search. It knows no model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mpdl_jax.decoding.loop import BROKEN, Advance, Text, TokenLoop, are_finite, forbid, forbidden
from mpdl_jax.decoding.sampling import take_rows
from mpdl_jax.decoding.top_k import top_k
from mpdl_jax.settings.config import Decoding


class Search(NamedTuple):
    step: Int[Array, ""]
    tokens: Int[Array, "rows*beams steps"]
    log_probs: Float[Array, "rows beams"]
    best_tokens: Int[Array, "rows steps"]
    best_scores: Float[Array, " rows"]
    broken: Bool[Array, " rows"]
    cache: Any


def beam_search(
    advance: Advance, cache: Any, wanted: Bool[Array, " rows"], settings: Decoding, loop: TokenLoop
) -> Text:
    """The finished text with the highest log-probability / length^length_penalty, the end token counted.

    At every step each beam may end there, and the likeliest continuations that do not end go on.
    If one that goes on still leads at `max_tokens`, it is the text, and unfinished.
    """
    rows, beams = len(wanted), settings.beams
    first_beams, ends = jnp.arange(rows) * beams, jnp.array(loop.ends)

    def normalized(log_probs: Array, length: Array | int) -> Array:
        return log_probs / jnp.float32(length) ** settings.length_penalty

    def going(search: Search) -> Bool[Array, ""]:
        likeliest = search.log_probs[:, 0]
        bound = jnp.maximum(normalized(likeliest, search.step + 1), normalized(likeliest, loop.max_tokens + 1))
        return (search.step <= loop.max_tokens) & (wanted & (bound > search.best_scores)).any()

    def extend(search: Search) -> Search:
        step = search.step
        last = jnp.where(step == 0, loop.end_id, search.tokens[:, step - 1])
        logits, cache = advance(last, search.cache, step)
        broken = search.broken | (~are_finite(logits).reshape(rows, beams)[:, 0] & (step <= loop.max_tokens))
        log_probs = forbid(jax.nn.log_softmax(logits), forbidden(search.tokens, step, settings, loop.ends))
        totals = search.log_probs[..., None] + log_probs.reshape(rows, beams, -1)

        endings = normalized(totals[..., ends].max(-1), step + 1)
        better = (endings.max(1) > search.best_scores) & (step <= loop.max_tokens)
        ended = search.tokens[first_beams + endings.argmax(1)]
        best_tokens = jnp.where(better[:, None], ended, search.best_tokens)
        best_scores = jnp.where(better, endings.max(1), search.best_scores)

        going_on = totals.at[..., ends].set(-jnp.inf).reshape(rows, -1)
        kept, choices = top_k(going_on, beams, loop.platform.top_k_blocks)
        parents, chosen = jnp.divmod(choices, logits.shape[1])
        tokens, cache = take_rows((search.tokens, cache), (first_beams[:, None] + parents).ravel())
        tokens = tokens.at[:, step].set(chosen.ravel())
        leads = (step == loop.max_tokens) & (normalized(kept[:, 0], step + 1) > best_scores)
        best_tokens = jnp.where(leads[:, None], tokens[first_beams], best_tokens)
        return Search(step + 1, tokens, kept, best_tokens, best_scores, broken, cache)

    empty = jnp.full((rows, loop.steps), loop.end_id)
    tokens, cache = take_rows((empty, cache), jnp.repeat(jnp.arange(rows), beams))
    log_probs = jnp.full((rows, beams), -jnp.inf).at[:, 0].set(0)
    first = Search(jnp.int32(0), tokens, log_probs, empty, jnp.full(rows, -jnp.inf), jnp.zeros(rows, bool), cache)
    end = loop.run(going, extend, first)
    return loop.text(jnp.where(wanted[:, None], jnp.where(end.broken[:, None], BROKEN, end.best_tokens), empty))
