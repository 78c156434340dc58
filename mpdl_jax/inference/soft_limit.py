"""Where `soft_max_tokens` ends a reply, alike for a batch and for the server."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.sentences import split_sentences, unframed
from data_pipeline.tokenizer import Tokenizer, Tokens
from mpdl_jax.settings.config import Decoding


def soft_end(tokens: Sequence[int] | Tokens, decoding: Decoding, tokenizer: Tokenizer) -> int | None:
    """How many tokens stay under `soft_max_tokens`, or None while the sentence that reaches it goes on.

    Only the next word tells the full stop of a sentence from that of "2.75" or "Prof. Hale".
    """
    least, tokens = max(decoding.soft_max_tokens, decoding.min_tokens), np.asarray(tokens, np.int32)
    if not decoding.soft_max_tokens or len(tokens) <= least:
        return None
    *starts, whole = tokenizer.decode([tokens[:count] for count in range(least, len(tokens) + 1)])
    said = ""
    for sentence in split_sentences(whole)[:-1]:
        said += sentence
        if unframed(sentence)[1] and len(said.rstrip()) >= len(starts[0].rstrip()):
            return next((n for n, start in enumerate(starts, least) if start.startswith(said.rstrip())), None)
    return None
