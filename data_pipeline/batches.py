"""What a step draws. Everything is a function of seed, stream and step, so resuming replays nothing."""

import zlib
from functools import lru_cache

import numpy as np
from jaxtyping import Int

from data_pipeline.tokenizer import Tokens

DROP_RATE = 0.1
SHUFFLE_REACH = 3


def randomness(seed: int, stream: str, step: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(stream.encode()), step])


def draw(count: int, size: int, seed: int, stream: str, step: int) -> Int[np.ndarray, " size"]:
    """The rows for a step (counted from 1). Each of `count` rows is seen once before any is seen again."""
    epochs, places = np.divmod(np.arange((step - 1) * size, step * size), count)
    return np.concatenate([_order(count, seed, stream, int(e))[places[epochs == e]] for e in np.unique(epochs)])


@lru_cache(maxsize=16)
def _order(count: int, seed: int, stream: str, epoch: int) -> Int[np.ndarray, " count"]:
    return randomness(seed, stream, epoch).permutation(count)


def add_noise(sentence: Tokens, word_starts: np.ndarray, rng: np.random.Generator) -> Tokens:
    """Drops some words and moves the rest a few places. `word_starts[token]` says whether a token begins one."""
    words = np.split(sentence, np.flatnonzero(word_starts[sentence[1:]]) + 1)
    order = np.argsort(np.arange(len(words)) + rng.uniform(0, SHUFFLE_REACH, len(words)))
    kept = order[rng.random(len(words)) >= DROP_RATE]
    return np.concatenate([words[index] for index in kept]) if len(kept) else sentence
