"""A chat model as a blind judge of two replies. The examples in its prompts are model-written."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mpdl_jax.inference.prompting.journal import Journal
from mpdl_jax.inference.prompting.requests import Request

SENSE = (
    "You compare two replies to a message. A good reply makes sense and answers what was said. A reply that only "
    "repeats the message, is garbled, or is off the point is bad. Old or odd dialect does not count. Answer Yes or No."
)
SENSE_EXAMPLES = (
    ("I missed my train.", "That is a pity. When is the next one?", "My uncle keeps bees.", "Yes"),
    ("Do you like rain?", "Do you like rain?", "Only when I am indoors.", "No"),
    ("We won the match!", "done well is news That great.", "Well done, that is great news.", "No"),
    ("I can't sleep.", "Prithee, try some warm milk.", "I can't sleep.", "Yes"),
)
STYLE = (
    "You compare the way two replies are worded with the way these lines are:\n{lines}\n"
    "Only voice and wording count, not the subject. Answer Yes or No."
)


class Pair(NamedTuple):
    context: str
    first: str
    second: str


class Verdicts(NamedTuple):
    wins: Float[np.ndarray, " pairs"]  # Of the first reply: 1, 0, or a half for a tie.
    unanswered: int  # Questions that got neither a yes nor a no. Their pairs are ties.


def judge_sense(journal: Journal, pairs: Sequence[Pair]) -> Verdicts:
    question = "Message: {}\nReply A: {}\nReply B: {}\nIs A a better reply than B?"
    examples = chain(*((question.format(*texts), answer) for *texts, answer in SENSE_EXAMPLES))
    return _both_orders(journal, SENSE, tuple(examples), question, pairs)


def judge_style(journal: Journal, pairs: Sequence[Pair], lines: Sequence[str]) -> Verdicts:
    question = "Reply A: {1}\nReply B: {2}\nDoes A sound more like those lines than B?"
    return _both_orders(journal, STYLE.format(lines="\n".join(f"- {line}" for line in lines)), (), question, pairs)


def _both_orders(
    journal: Journal, system: str, examples: tuple[str, ...], question: str, pairs: Sequence[Pair]
) -> Verdicts:
    """A judge's liking for one place, or for one answer, cancels out."""
    lines = [[" ".join(text.split()) for text in pair] for pair in pairs]
    asked = [question.format(context, *two) for context, *own in lines for two in (own, own[::-1])]
    answers = journal.ask([Request(system, (*examples, text), 4, yes_or_no=True) for text in asked])
    yes = np.array([np.nan if answer.yes is None else answer.yes for answer in answers]).reshape(-1, 2)
    return Verdicts(
        (1 + np.nan_to_num(np.sign(yes[:, 0] - yes[:, 1]))) / 2, sum(answer.yes is None for answer in answers)
    )
