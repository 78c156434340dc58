"""Choosing among sampled replies. The judges of the evaluation take no part in it."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline.text import copied_share
from data_pipeline.tokenizer import Tokens
from mpdl_jax.inference.probe import Probe
from mpdl_jax.method.mappings import S_TO_X
from mpdl_jax.settings.config import Generation

STYLE_WEIGHT = 4  # Chosen on validation data. At 1, fewer of the chosen replies have the style.
ECHO_SHARE = 0.6
ECHO_PENALTY, UNUSABLE_PENALTY = 1e3, 1e6  # Each outweighs all that comes before it.


def best_candidates(
    probe: Probe,
    contexts: Sequence[Tokens],
    replies: Sequence[Tokens],
    finished: Bool[np.ndarray, " rows"],
    strength: float,
    settings: Generation,
) -> Int[np.ndarray, " contexts"]:
    """Rows come in groups of `settings.rerank` with one context. Returns the best row of each group.

    The style score favours S0 at strength 0 and S1 at 1, and does not count halfway.
    """
    tokenizer, each, relevance = probe.weights.run.tokenizer, settings.rerank, np.zeros(len(replies))
    if settings.rerank_backward:
        relevance = -probe.nll(S_TO_X, replies, contexts) / [len(context) + 1 for context in contexts]
    texts = tokenizer.decode(replies)
    copied = np.array([copied_share(*pair) for pair in zip(texts, tokenizer.decode(contexts), strict=True)])
    usable = finished & np.array([bool(text.strip()) for text in texts])
    style = np.zeros(len(replies))
    if probe.weights.run.config.method.use_dy:  # A run that is to lack D_ỹ must lack it here too.
        style = probe.logits("style", replies) * np.clip(2 * strength - 1, -1, 1)
    scores = candidate_scores(relevance, style, copied, usable)
    return scores.reshape(-1, each).argmax(1) + np.arange(0, len(scores), each)


def candidate_scores(
    relevance: Float[np.ndarray, " rows"],
    style_logits: Float[np.ndarray, " rows"],
    copied: Float[np.ndarray, " rows"],
    usable: Bool[np.ndarray, " rows"],
) -> Float[np.ndarray, " rows"]:
    """An echo predicts its context best of all, so it wins only where every candidate is one."""
    style = -np.logaddexp(0, -style_logits)
    return relevance + STYLE_WEIGHT * style - ECHO_PENALTY * (copied >= ECHO_SHARE) - UNUSABLE_PENALTY * ~usable
