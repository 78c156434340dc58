"""Greedy, temperature, top-k and top-p decoding. It knows no model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from mpdl_jax.decoding.loop import (
    BROKEN,
    NO_TOKEN,
    Advance,
    Logits,
    Text,
    TokenLoop,
    are_finite,
    forbid,
    forbidden,
    has_said_enough,
    in_nucleus,
)
from mpdl_jax.decoding.top_k import top_k
from mpdl_jax.settings.config import Decoding

Keys = UInt32[Array, "rows 2"]


class Carry(NamedTuple):
    """The rows that are being decoded."""

    origins: Int[Array, " rows"]
    tokens: Int[Array, "rows steps"]
    done: Bool[Array, " rows"]
    keys: Keys
    cache: Any


def sample(
    advance: Advance,
    cache: Any,
    keys: Keys,
    wanted: Bool[Array, " rows"],
    settings: Sequence[Decoding],
    loop: TokenLoop,
) -> Text:
    """A row's text depends on its own key alone. Rows that are not `wanted` stay empty.

    The rows fall into equal groups, one for each of `settings`.
    """

    def decode_token(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        step, live = state
        last = jnp.where(step == 0, loop.end_id, live.tokens[:, step - 1])
        logits, cache = advance(last, live.cache, step)
        broken = ~are_finite(logits) & ~live.done
        own = live.origins // (len(keys) // len(settings))
        logits = forbid(logits, _forbidden_by_group(live.tokens, step, own, settings, loop.ends))
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(live.keys, step)
        chosen = choose(logits, step_keys, own, settings, loop.platform.top_k_blocks)
        ended = live.done | jnp.isin(chosen, jnp.array(loop.ends))
        if any(
            limits := [group.soft_max_tokens and max(group.soft_max_tokens, group.min_tokens) for group in settings]
        ):
            ended |= has_said_enough(last, step, jnp.array(limits)[own], loop)
        chosen = jnp.where(broken, BROKEN, jnp.where(ended, loop.end_id, chosen))
        done = broken | (chosen == loop.end_id) | (step >= loop.max_tokens)
        return step + 1, live._replace(tokens=live.tokens.at[:, step].set(chosen), done=done, cache=cache)

    tokens = jnp.full((len(keys), loop.steps), loop.end_id)
    step, live = jnp.int32(0), Carry(jnp.arange(len(keys)), tokens, ~wanted, keys, cache)
    for kept in (*(size for size in loop.shed_to if size < len(keys)), 0):
        step, live = loop.run(lambda state, kept=kept: (~state[1].done).sum() > kept, decode_token, (step, live))  # type: ignore[misc]
        tokens = tokens.at[live.origins].set(live.tokens)
        if kept:
            live = take_rows(live, jnp.argsort(live.done)[:kept])
    return loop.text(tokens)


def take_rows(tree: Any, rows: Int[Array, " chosen"]) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)


def choose(
    logits: Logits, keys: Keys, groups: Int[Array, " rows"], settings: Sequence[Decoding], blocks: tuple[int, ...] = ()
) -> Int[Array, " rows"]:
    """Row n follows `settings[groups[n]]`. One search for the likeliest tokens serves all."""
    vocabulary, chosen = logits.shape[1], []
    counts = [min(group.top_k or vocabulary, vocabulary) if group.top_k or group.top_p < 1 else 0 for group in settings]
    best, candidates = top_k(logits, max(*counts, 1), blocks)
    for group, count in zip(settings, counts, strict=True):
        if count == 0:
            chosen.append(_draw(logits, keys, group))
        elif count == 1:
            chosen.append(candidates[:, 0])
        else:
            chosen.append(candidates[jnp.arange(len(logits)), _draw(best[:, :count], keys, group)])
    return jax.lax.select_n(groups, *chosen)


def _draw(logits: Float[Array, "rows choices"], keys: Keys, settings: Decoding) -> Int[Array, " rows"]:
    """Under top-p, the likeliest choice must come first."""
    logits /= settings.temperature
    if settings.top_p < 1:
        logits = jnp.where(in_nucleus(jax.nn.softmax(logits), settings.top_p), logits, -jnp.inf)
    return jax.vmap(jax.random.categorical)(keys, logits)


def _forbidden_by_group(
    tokens: Int[Array, "rows steps"],
    step: Int[Array, ""],
    groups: Int[Array, " rows"],
    settings: Sequence[Decoding],
    ends: tuple[int, ...],
) -> Int[Array, "rows places"]:
    each = enumerate(forbidden(tokens, step, group, ends) for group in settings)
    return jnp.concatenate([jnp.where(groups[:, None] == number, banned, NO_TOKEN) for number, banned in each], 1)
