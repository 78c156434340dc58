"""The lines of a style text that show its voice best."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from data_pipeline.phrases import everyday_words_and_names, names_in
from data_pipeline.text import words_of

LEAST_WORDS, MOST_WORDS = 7, 24
SMOOTHING = 5e-4  # Added to each word's share. A rare word is more often the subject than the voice.
MOST_MARK = 1.5  # Of one word.
_UNTIDY = re.compile(r"""[<>/"“”_*\[\]\d\n]|--|^[^A-Z'’]|[^.!?]$|[a-z,;:] [A-HJ-Z]""")
_OTHERS = {"he", "him", "his", "she", "her"}  # A reply that takes them up speaks of nobody.


def marked_lines(lines: Sequence[str]) -> list[str]:
    """All of them, the best first: whole sentences without names, full of words that are rare in everyday chat."""
    lines = list(dict.fromkeys(lines))
    words = [words_of(line.replace("’", "'")) for line in lines]
    ours, theirs = Counter(word for own in words for word in own), Counter(everyday_words_and_names()[0])
    totals, names = (ours.total(), theirs.total()), names_in(lines)
    marks = {
        word: min(np.log((count / totals[0] + SMOOTHING) / (theirs[word] / totals[1] + SMOOTHING)), MOST_MARK)
        for word, count in ours.items()
    }

    def rank(row: int) -> tuple[int, float]:
        own = words[row]
        has_a_name = not names.isdisjoint(word.removesuffix("'s") for word in own)
        flaws = has_a_name + (not LEAST_WORDS <= len(own) <= MOST_WORDS) + bool(_UNTIDY.search(lines[row]))
        mark = sum(marks[word] for word in dict.fromkeys(own)) / max(len(own), 2 * LEAST_WORDS)
        return flaws + (not _OTHERS.isdisjoint(own)), -mark

    return [lines[row] for row in sorted(range(len(lines)), key=rank)]
