"""A logit bias towards the words of the style text. A prompt holds a few of its lines, and this draws on them all."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from data_pipeline.phrases import everyday_words_and_names, names_in
from data_pipeline.text import words_of
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.inference.prompting.requests import Bias, piece_of

STRENGTH, MOST_MARK, SMOOTHING = 0.5, 2.5, 1e-4
# A word that the teacher says this many times as often as the text is held back. Only common words can be.
OVERUSE, COMMON, RESTRAINT = 2.5, 2e-3, 0.6
LEAST_LINES, LEAST_BIAS = 3, 0.15


class WordBias:
    def __init__(self, lines: Sequence[str], tokenizer: Tokenizer, contacts: Iterable[str] = ()) -> None:
        """Names and rare words get none: they are a text's subjects, and may be private."""
        everyday, usual_names = everyday_words_and_names()
        self._tokenizer, self._names = tokenizer, {*names_in(lines), *usual_names, *_words(contacts)}
        uses = Counter(word for line in lines for word in set(_words([line])))
        self._text = self._shares(word for word in _words(lines) if uses[word] >= LEAST_LINES)
        self._everyday = self._shares(everyday)

    def after(self, replies: Sequence[str]) -> Bias:
        """Given what the teacher has written so far."""
        text, everyday, said = self._text, self._everyday, self._shares(_words(replies))

        def bias(piece: str) -> float:
            mark = np.log((text.get(piece, 0) + SMOOTHING) / (everyday.get(piece, 0) + SMOOTHING))
            excess = np.log((said.get(piece, 0) + COMMON) / (text.get(piece, 0) + COMMON) / OVERUSE)
            return round(float(STRENGTH * np.clip(mark, -MOST_MARK, MOST_MARK) - RESTRAINT * max(excess, 0)), 2)

        common = {
            piece for shares in (text, everyday, said) for piece, share in shares.items() if share > SMOOTHING / 4
        }
        return tuple((piece, value) for piece in sorted(common) if abs(value := bias(piece)) >= LEAST_BIAS)

    def _shares(self, words: Iterable[str]) -> dict[str, float]:
        counts = Counter(word for word in words if word.removesuffix("'s") not in self._names)
        pieces = Counter[str]()
        for tokens, count in zip(self._tokenizer.encode([f" {word}" for word in counts]), counts.values(), strict=True):
            for piece in filter(None, (piece_of(self._tokenizer.token(token)) for token in tokens)):
                pieces[piece] += count
        total = pieces.total()
        return {piece: count / total for piece, count in pieces.items()}


def _words(texts: Iterable[str]) -> list[str]:
    return words_of(" ".join(texts).replace("’", "'"))
