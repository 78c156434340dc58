"""Sentences as one padded array, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from data_pipeline.tokenizer import Tokens


class Text(NamedTuple):
    tokens: Int[Array, "rows max_tokens"]  # Past its length, a row holds the end token.
    lengths: Int[Array, " rows"]
    finished: Bool[Array, " rows"]  # False where the model had not stopped by `max_tokens`.

    @property
    def broken(self) -> Bool[Array, " rows"]:
        """Where the logits were not finite. No other text is both empty and unfinished."""
        return (self.lengths == 0) & ~self.finished


def as_text(sentences: Sequence[Tokens], rows: int, width: int, end_id: int) -> Text:
    """On the host, with empty rows up to `rows`."""
    tokens, lengths = np.full((rows, width), end_id, np.int32), np.zeros(rows, np.int32)
    if len(sentences):
        lengths[: len(sentences)] = list(map(len, sentences))
        tokens[np.arange(width) < lengths[:, None]] = np.concatenate(sentences)
    return Text(tokens, lengths, np.ones(rows, bool))  # type: ignore[arg-type]


def as_sentences(text: Text) -> list[Tokens]:
    return [
        row[:length] for row, length in zip(np.asarray(text.tokens), np.asarray(text.lengths).tolist(), strict=True)
    ]
