"""Styled replies from style text alone: everyday ones with its set phrases, or attribute markers (Li et al. 2018)."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from data_pipeline.chitchat import all_messages
from data_pipeline.corpora import Source
from data_pipeline.errors import UserError
from data_pipeline.readers.plain import sentences

MOST_WORDS = 6  # Of a set phrase.
LEAST_NEIGHBOURS = 3  # Different words beside it. A song's refrain recurs too, but always in the same place.
LEAST_RATIO = 30  # Between its rates in the style and in everyday chat.
LEAST_PHRASES = 6  # Fewer would be a tic, not a style.
WORD = re.compile(r"\w[\w'’-]*")
SENTENCE_START = re.compile(rf"(^|[.!?])\W*{WORD.pattern}")
SPEAKER = re.compile(r"I\b")
PLAIN_END = re.compile(rf"(^|\s){WORD.pattern}[.!?]*$")  # No quotation mark, emoji or "p.m.".
ABBREVIATION = re.compile(r"\w+\..")
Words = tuple[str, ...]


class Use(NamedTuple):
    """One place where the style text has a set phrase."""

    phrase: str
    opens: bool
    in_question: bool
    weight: float  # The rarer in everyday chat, the greater.


def set_phrases(style_text: Source) -> list[Use]:
    lines, way_out = [line for (line,) in style_text.read().records], "--set data.phrase_pairs=false."
    if 2 * sum(line[0].islower() for line in lines) > len(lines):
        raise UserError(f"{style_text.name} is in lower case, so names cannot be told from set phrases. Add {way_out}")
    uses = find_uses(lines, *everyday_words_and_names())
    if (count := len({use.phrase.lower() for use in uses})) < LEAST_PHRASES:
        raise UserError(
            f"{style_text.name} has {count} set phrases, and data.phrase_pairs needs {LEAST_PHRASES}. "
            f"Give more text, or add {way_out}"
        )
    return uses


def find_uses(lines: Sequence[str], everyday: Sequence[str], usual_names: Iterable[str] = ()) -> list[Use]:
    """`everyday` is the words of everyday chat, in order. `usual_names` show up a name that only opens lines."""
    names = names_in(lines) | set(usual_names).difference(WORD.findall(" ".join(lines)))
    neighbours, found = defaultdict[Words, set[Words]](set), list[Use]()
    for line in lines:
        clauses = line.rstrip(".!?").split(", ")
        for place, clause in enumerate(clauses):
            if len(clauses) > 1 and _may_be_a_phrase(clause, place == 0, names):
                neighbours[_words(clause)].add(_words(clauses[place - 1])[-1:] if place else _words(clauses[1])[:1])
                found.append(Use(clause, place == 0, line.endswith("?"), 0))
    ours, total = Counter(_words(use.phrase) for use in found), len(_words(" ".join(lines)))
    recurring = {words for words, beside in neighbours.items() if len(beside) >= LEAST_NEIGHBOURS}
    theirs = _count(recurring, everyday)
    typical = {own for own in recurring if ours[own] * len(everyday) >= LEAST_RATIO * (theirs[own] + 1) * total}
    return [use._replace(weight=1 / (theirs[own] + 1)) for use in found if (own := _words(use.phrase)) in typical]


def with_phrases(replies: Sequence[str], uses: Sequence[Use], rng: np.random.Generator) -> Iterator[str]:
    """A sentence gets one phrase, if any fits, at the end at which the style text has it. No reply repeats one."""
    names, phrases = names_in(replies), np.array([use.phrase.lower() for use in uses])
    _, opens, in_question, weights = map(np.array, zip(*uses, strict=True))
    for reply in replies:
        said, left = [], weights
        for sentence in sentences(reply):
            odds = left * (in_question == sentence.endswith("?")) * (opens | bool(PLAIN_END.search(sentence)))
            if odds.any():
                use = uses[rng.choice(len(uses), p=odds / odds.sum())]
                sentence, left = _joined(sentence, use, names), left * (phrases != use.phrase.lower())
            said.append(sentence)
        yield " ".join(said)


def _may_be_a_phrase(clause: str, opens: bool, names: set[str]) -> bool:
    """A few bare words with no name among them, or the model would call the user by it. "By Jove" calls nobody."""
    words = clause.split()
    if not 0 < len(words) <= MOST_WORDS or words != WORD.findall(clause):
        return False
    capitals = any(word[0].isupper() and not SPEAKER.match(word) for word in words[opens:])
    return words[0].lower() == "by" or not (capitals or names.intersection(_words(clause)))


def _joined(sentence: str, use: Use, names: set[str]) -> str:
    if not use.opens:
        body = sentence.rstrip(".!?")
        return f"{body}, {use.phrase}{sentence[len(body) :]}"
    is_name = names.intersection(_words(sentence)[:1])
    keeps_capital = is_name or SPEAKER.match(sentence) or ABBREVIATION.match(sentence) or sentence[1:2].isupper()
    return f"{use.phrase}, {sentence if keeps_capital else sentence[0].lower() + sentence[1:]}"


def names_in(lines: Iterable[str]) -> set[str]:
    """The words that mostly have a capital inside a sentence, in lower case."""
    inside = (word for line in lines for word in WORD.findall(SENTENCE_START.sub(" ", line)))
    words = Counter(word for word in inside if not SPEAKER.match(word))
    return {_words(word)[0] for word, count in words.items() if word.istitle() and count > words[word.lower()]}


def _count(wanted: set[Words], words: Sequence[str]) -> Counter[Words]:
    """Anywhere in a line, so that "no" and "I have" are common."""
    firsts, sizes = {own[0] for own in wanted}, {*map(len, wanted)}
    starts = (start for start, word in enumerate(words) if word in firsts)
    return Counter(run for start in starts for run in wanted & {tuple(words[start : start + size]) for size in sizes})


@cache
def everyday_words_and_names() -> tuple[Words, set[str]]:
    messages = all_messages()
    return _words(" ".join(messages)), names_in(messages)


def _words(text: str) -> Words:
    return tuple(WORD.findall(text.lower().replace("’", "'")))
