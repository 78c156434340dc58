"""Transfer pairs from style text alone, by deleting its set phrases. Li et al. 2018 call them attribute markers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_pipeline.corpora import Source, locate
from data_pipeline.errors import UserError
from data_pipeline.records import Corpus

MOST_WORDS, LEAST_USES = 6, 3  # Of a set phrase.
LEAST_RATIO = 4  # Between its rates in the style and in everyday text.
MOST_PAIRS_EACH = 16  # Or the commonest phrase would end every reply.
LEAST_PLAIN_WORDS, USUAL_WORDS = 3, 10  # Lines as long as a reply are taken first.
LEAST_PAIRS = 100
WORD = re.compile(r"\w[\w'’-]*")
SENTENCE_START = re.compile(rf"(^|[.!?])\W*{WORD.pattern}")


def pairs_from(style_text: Source) -> Source:
    """Everyday text is the sample's dialogue, so the pairs depend on nothing else of a run."""
    everyday = locate(["sample"], "dialogue", Path())

    def read() -> Corpus:
        lines = ([text for record in source.read().records for text in record] for source in (style_text, everyday))
        corpus = Corpus("transfer", style_text.name, layout="lines of the style text without and with its set phrases")
        for pair in phrase_pairs(*lines):
            corpus.add(pair, "")
        if len(corpus.records) < LEAST_PAIRS:
            raise UserError(
                f"Only {len(corpus.records)} lines of {style_text.name} have a set phrase, and data.phrase_pairs needs "
                f"{LEAST_PAIRS}. Give more text, or add --set data.phrase_pairs=false."
            )
        return corpus

    files = style_text.files and style_text.files + everyday.files
    return replace(style_text, files=files, read=read, options=f"{style_text.options} set phrases")


def phrase_pairs(styled: Sequence[str], everyday: Sequence[str]) -> list[tuple[str, str]]:
    """Such as ("It is late.", "It is late, by thunder."). A name that is called out goes from both sides."""
    lines = [(body.split(", "), line[len(body) :]) for line in styled for body in [line.rstrip(".!?")]]
    uses = Counter(clause.lower() for clauses, _ in lines if len(clauses) > 1 for clause in clauses)
    recurring = {clause for clause, count in uses.items() if count >= LEAST_USES and len(clause.split()) <= MOST_WORDS}
    names = _names(styled)
    oaths = {clause for clause in recurring if clause.startswith("by ")}  # "By Jove" calls nobody.
    called = {clause for clause in recurring - oaths if names.intersection(WORD.findall(clause))}
    phrases = _typical(recurring - called, styled, everyday)

    pairs, taught = [], Counter[str]()
    for clauses, end in sorted(lines, key=lambda line: abs(len(" ".join(line[0]).split()) - USUAL_WORDS)):
        kept = [clause for clause in clauses if clause.lower() not in called]
        plain = [clause for clause in kept if clause.lower() not in phrases]
        own = phrases.intersection(map(str.lower, kept))
        if len(" ".join(plain).split()) >= LEAST_PLAIN_WORDS and any(taught[one] < MOST_PAIRS_EACH for one in own):
            taught.update(own)
            capital = clauses[0][:1].isupper()
            pairs.append((_sentence(plain, end, capital), _sentence(kept, end, capital)))
    return pairs


def _names(lines: Sequence[str]) -> set[str]:
    """The words that mostly have a capital inside a sentence, in lower case."""
    inside = (word for line in lines for word in WORD.findall(SENTENCE_START.sub(" ", line)))
    words = Counter(word for word in inside if not re.match(r"I\b", word))
    return {word.lower() for word, count in words.items() if word.istitle() and count > words[word.lower()]}


def _typical(phrases: set[str], styled: Sequence[str], everyday: Sequence[str]) -> set[str]:
    """Counted anywhere in a line, so that "no" and "I have" are not among them."""
    words = {phrase: tuple(_words(phrase)) for phrase in phrases}
    (ours, our_total), (theirs, their_total) = (_count({*words.values()}, lines) for lines in (styled, everyday))
    return {
        phrase
        for phrase, own in words.items()
        if own and ours[own] * their_total >= LEAST_RATIO * theirs[own] * our_total
    }


def _count(wanted: set[tuple[str, ...]], lines: Sequence[str]) -> tuple[Counter[tuple[str, ...]], int]:
    words = _words(" ".join(lines))
    runs = (tuple(words[start : start + size]) for size in {*map(len, wanted)} for start in range(len(words)))
    return Counter(run for run in runs if run in wanted), len(words)


def _sentence(clauses: Sequence[str], end: str, capital: bool) -> str:
    text = ", ".join(clauses) + end
    return text[0].upper() + text[1:] if capital else text


def _words(text: str) -> list[str]:
    return WORD.findall(text.lower().replace("’", "'"))
