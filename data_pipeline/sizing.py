"""The data.max_tokens that a user's own files need."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from jaxtyping import Int

from data_pipeline.corpora import locate_replies, read_styled
from data_pipeline.errors import UserError
from data_pipeline.prepare import find_sources
from data_pipeline.prepared import History
from data_pipeline.spec import DataSpec
from data_pipeline.styled_dialogue import styled_pairs
from data_pipeline.token_cache import Tokenized, tokenized
from data_pipeline.tokenizer import Tokenizer

LONGEST_TEXT = 64  # A longer style text is split. A pair cannot be.
HISTORY_PROBES = 2000


def needed_tokens(spec: DataSpec, tokenizer: Tokenizer, data_dir: Path, most: int) -> int:
    """At least the spec's own, and at most `most`."""
    wide, needed = spec.model_copy(update={"max_tokens": most}), [spec.max_tokens]
    for kind, source in find_sources(spec, data_dir).items():
        with_history = kind == "dialogue" and spec.history and tokenizer.template.between_turns
        if kind == "test" or not (source.own or with_history):
            continue
        part = tokenized(source, kind, tokenizer, wide)
        lengths = part.lengths.max(1)
        needed.append(_longest(np.minimum(lengths, LONGEST_TEXT) if kind == "text" else lengths))
        if with_history:
            needed.append(_longest(_conversation_lengths(part, spec.history, tokenizer)))
    if spec.styled_dialogue:
        styled = styled_pairs(read_styled(spec.styled_dialogue, spec, data_dir), "", tokenizer, most)
        last = list(map(len, tokenizer.last_turns(styled.contexts.every())))
        needed.append(_longest(np.maximum(last, styled.replies.lengths)))
    if spec.speaker:
        with suppress(UserError):  # Training says why a speaker has no replies.
            needed.append(
                _longest(tokenized(locate_replies(spec, data_dir), "dialogue", tokenizer, wide).lengths.max(1))
            )
    return min(max(needed), most)


def _longest(lengths: Int[np.ndarray, " rows"]) -> int:
    """Every step pays for the longest row, so one row in a hundred may not more than double it."""
    return int(lengths[lengths <= 2 * np.quantile(lengths, 0.99, method="higher")].max())


def _conversation_lengths(part: Tokenized, earlier: int, tokenizer: Tokenizer) -> Int[np.ndarray, " probes"]:
    rows = np.arange(len(part.lengths))
    history = History(part.side(0), part.follows, rows)
    probes = rows[:: -(-len(rows) // HISTORY_PROBES)]
    return np.array([len(tokenizer.join_turns(history.up_to(row, earlier))) for row in probes])
