"""Whether predictions are written as their references are. If not, BLEU counts spelling as much as words."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MENDED = "The scores undo this."
UNMENDED = "The scores count this as wrong words, so mend it if it is no part of the style."


class Habit(NamedTuple):
    name: str
    pattern: str
    gap: float  # Between the two shares, from which it is no accident of wording.
    effect: str = UNMENDED
    among: str = r"\w"  # The texts that could show it.


HABITS = (
    Habit("HTML escapes, such as &#39;", r"&(#\d+|#x[0-9a-fA-F]+|amp|quot|apos|lt|gt|nbsp|[lr][sd]quo);", 0, MENDED),
    Habit("spaces before punctuation", r"\w ([,.!?](\s|$)|n't\b|' ?(s|m|re|ve|ll|d)\b)", 0.25, MENDED),
    Habit(
        "a tokenizer's marks, such as </s> or @@",
        r"<\|\w+\|>|</?s>|<(unk|pad|eos)>|\[(SEP|UNK|PAD)\]|@@ |[▁Ġ]| ##\w",
        0,
    ),
    Habit("signs of a wrong encoding, such as â€™", r"â€|Ã[\x80-\xbf]|\ufffd|\\u[0-9a-f]{4}", 0),
    Habit("accents that are stored apart from their letters", r"[\u0300-\u036f]", 0),
    Habit("no capital letter", r"^[^A-Z]*$", 0.5, among="[A-Za-z]"),
    Habit("no punctuation", r"^[\w\s'’]*$", 0.5),
    Habit("curly apostrophes", "’", 0.5, among=r"\w['’]\w"),
    Habit("quotation marks around them", r'^\s*["“].*["”]\s*$', 0.5),
)


def unlike(predictions: Sequence[str], references: Sequence[str]) -> list[str]:
    """A sentence for each habit that one side has and the other lacks."""
    found = []
    for habit in HABITS:
        sides = [[text for text in side if re.search(habit.among, text)] for side in (predictions, references)]
        if not all(sides):
            continue
        counts = [sum(bool(re.search(habit.pattern, text)) for text in side) for side in sides]
        low, high = sorted(count / len(side) for count, side in zip(counts, sides, strict=True))
        if high - low > habit.gap and high > 2 * low:
            found.append(
                f"{counts[0]} of {len(sides[0])} predictions have {habit.name}, "
                f"and {counts[1]} of {len(sides[1])} references. {habit.effect}"
            )
    return found
