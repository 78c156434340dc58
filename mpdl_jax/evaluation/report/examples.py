"""The replies that a report shows. It is made to be sent, so they hold no private text."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from data_pipeline.corpora import is_path, locate
from data_pipeline.prepare import TELLING_WORDS
from data_pipeline.prepared import PreparedData
from data_pipeline.private import secret_in
from data_pipeline.text import words_of
from mpdl_jax.evaluation.evaluate import Evaluated, as_scored
from mpdl_jax.evaluation.predictions import STYLES, Row
from mpdl_jax.evaluation.summary import random_rows
from mpdl_jax.inference.prompted import generator_for
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.folder import RunFolder

EXAMPLES = 12
WITHHELD = "[left out: it holds a secret, or repeats your own text]"
UNCHECKED = "[left out: this run began with the weights of one that learned from a chat]"
LEAST_WORDS = 3  # A shorter reply is nobody's own.
_ROLES = {"user", "human", "assistant", "gpt", "bot", "system", "you", "the", "and"}
_SIDES = {
    "dialogue": ("contexts", "replies"),
    "transfer": ("transfer_s0", "transfer_s1"),
    "style_text": ("style_text",),
    "styled_dialogue": ("style_text",),
}


class Examples(NamedTuple):
    rows: list[Row]
    built_in: bool  # Whether the messages are the sample's, in place of those that were scored.
    withheld: int


def shown_replies(run: RunFolder, data: PreparedData, evaluated: Evaluated, weights: Weights | None) -> Examples:
    config = run.config
    is_own = evaluated.scores["split"] != "test" and not data.validation_rows and is_path(config.data.dialogue[0])
    rows = _answer_the_sample(weights) if is_own else random_rows(evaluated.rows, EXAMPLES)
    is_private, inherits_a_chat = _private_test(run, data), run.manifest.inherits_a_chat

    def shown(texts: list[str]) -> list[str]:
        return [UNCHECKED if inherits_a_chat else WITHHELD if is_private(text) else text for text in texts]

    kept = [
        Row(row.context, *((shown(s0), shown(s1)) for s0, s1 in (row.references, row.predictions)))
        for row in rows
        if not is_private(row.context)
    ]
    return Examples(kept, is_own, len(rows) - len(kept))


def _answer_the_sample(weights: Weights | None) -> list[Row]:
    read = locate(["sample"], "test", Path()).read_validation
    if weights is None or read is None:
        return []
    contexts = dict.fromkeys(context for _, context, _ in read().records)
    rows = random_rows([Row(context, ([], []), ([], [])) for context in contexts], EXAMPLES)
    settings = as_scored(generator := generator_for(weights))
    for style in STYLES:
        texts, finished = generator.reply([row.context for row in rows], style, settings, weights.run.config.seed)
        for row, text, whole in zip(rows, texts, finished, strict=True):
            row.predictions[style].append(text if whole else f"{text} …")
    return rows


def _private_test(run: RunFolder, data: PreparedData) -> Callable[[str], bool]:
    """A text is private if it holds a secret, names someone from a chat, or repeats the user's own text."""
    config, pairs = run.config, data.train.styled_pairs
    chats = [corpus for corpus in data.statistics if corpus.contacts is not None]
    names = {word for corpus in chats for name in corpus.contacts or () for word in words_of(name) if len(word) > 1}
    own = [
        text
        for role, sides in _SIDES.items()
        if any(map(is_path, getattr(config.data, role)))
        for side in sides
        for split in (data.whole, data.validation)
        for text in getattr(split, side).texts()
    ]
    own += [text for side in pairs or () for text in run.tokenizer.decode(side.every()) if config.data.styled_dialogue]
    said = "".join(f"\n {' '.join(words_of(text))} \n" for text in own)

    def is_private(text: str) -> bool:
        words = words_of(text)
        runs = [words[start : start + TELLING_WORDS] for start in range(max(len(words) - TELLING_WORDS, 0) + 1)]
        edge = "" if chats or len(words) >= TELLING_WORDS else "\n"  # Any book holds "I don't know" somewhere.
        repeats = len(words) >= LEAST_WORDS and any(f"{edge} {' '.join(run)} {edge}" in said for run in runs)
        return repeats or bool(secret_in(text) or (names - _ROLES) & set(re.findall(r"\w+", text.lower())))

    return is_private
