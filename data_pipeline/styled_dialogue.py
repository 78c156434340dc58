"""Dialogue whose replies have the style: a teacher's, or the user's own."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipeline.corpora import Source, locate, read_styled
from data_pipeline.errors import UserError
from data_pipeline.prepared import CorpusStatistics, Sentences
from data_pipeline.records import Corpus
from data_pipeline.spec import DataSpec
from data_pipeline.token_cache import SHOWN_RECORDS
from data_pipeline.tokenizer import Tokenizer

EARLIER_TURNS = 8


class Styled(NamedTuple):
    contexts: Sentences  # Each with the earlier turns that fit.
    replies: Sentences
    weights: Float[np.ndarray, " pairs"]
    statistics: CorpusStatistics
    checksum: str


def styled_pairs(corpus: Corpus, role: str, tokenizer: Tokenizer, most: int) -> Styled:
    earlier = EARLIER_TURNS if tokenizer.template.between_turns else 0
    rows = [
        (corpus.turns_before(row, earlier), reply, corpus.weights.get(row, 1.0))
        for row, (_, reply) in enumerate(corpus.records)
    ]
    sources = (tokenizer.join_latest(tokenizer.encode(turns[1 - len(turns) % 2 :]), most)[0] for turns, _, _ in rows)
    pairs = list(zip(sources, tokenizer.encode([row[1] for row in rows]), (row[2] for row in rows), strict=True))
    if not (fitting := [pair for pair in pairs if max(len(pair[0]), len(pair[1])) <= most]):
        raise UserError(f"Every row of {corpus.source} is over {most} tokens. Raise --set data.max_tokens=N.")
    contexts, replies, weights = zip(*fitting, strict=True)
    left_out = dict(corpus.left_out + Counter({f"over {most} tokens": len(pairs) - len(fitting)}))
    words = float(np.mean([len(text.split()) for record in corpus.records for text in record]))
    about = corpus.layout, corpus.samples(SHOWN_RECORDS), sorted(corpus.speakers) if corpus.chats else None
    statistics = CorpusStatistics(role, corpus.source, len(fitting), 0, words, left_out, *about)
    checksum = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
    return Styled(Sentences.of(contexts), Sentences.of(replies), np.array(weights), statistics, checksum)


def transfer_pairs_in(names: Sequence[str], spec: DataSpec, data_dir: Path) -> Source | None:
    """Those of a teacher's file, if the styled dialogue has one."""
    whole = spec.model_copy(update={"private": "keep"})
    found = [name for name in names if read_styled([name], whole, data_dir).left_out["transfer pair"]]
    return locate(found, "transfer", data_dir, drops_private=spec.private == "drop") if found else None
