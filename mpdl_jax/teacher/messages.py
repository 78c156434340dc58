"""The everyday messages that the teacher answers. The built-in ones are model-written."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipeline.prepared import PreparedData

CONVERSATION_SHARE = 0.1
BUILT_IN_FOR_ONE = 3  # For each message of the run's dialogue, while they last.


class Recall(NamedTuple):
    """A conversation whose last reply must use a fact from its first message."""

    opening: str
    question: str
    fact: str


def recalls(messages: int, rng: np.random.Generator) -> list[Recall]:
    every = [Recall(*line.split("\t")) for line in _lines("recall.tsv")]
    return [every[row] for row in rng.permutation(len(every))[: int(CONVERSATION_SHARE * messages)]]


def everyday_messages(data: PreparedData, count: int, rng: np.random.Generator) -> list[str]:
    """None is one that the run is scored on. Once all have been taken, they come round again."""
    scored = {row.context for row in (*data.test, *data.validation_rows)} | {*data.validation.contexts.texts()}
    built_in, own = (_shuffled(texts, rng) for texts in (_lines("messages.txt"), data.train.contexts.texts(count)))
    mixed = chain.from_iterable(zip_longest(*[iter(built_in)] * BUILT_IN_FOR_ONE, own))
    usable = [message for message in dict.fromkeys(mixed) if message and message not in scored]
    return [usable[number % len(usable)] for number in range(count)]


def _lines(name: str) -> list[str]:
    return Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()


def _shuffled(texts: Sequence[str], rng: np.random.Generator) -> list[str]:
    return [texts[row] for row in rng.permutation(len(texts))]
