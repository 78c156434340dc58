"""Undoes tokenisation and escaping, alike for every corpus, so that no classifier learns spacing."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from html.entities import html5

CJK = "\u3040-\u30ff\u3400-\u9fff"  # For a character class: the scripts that are written without spaces.
COMMONEST_WORDS = 50  # Sharing one of these says nothing about the topic.
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|[A-Za-z]\w{1,30};)")
_SUSPECT = re.compile(r""" (?:[,.;:!?)%'"’]|[nN]['’][tT])|[("$] |``""")
_JOINS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(?<=\w) (n['’]t|['’](?:s|m|re|ve|ll|d))(?![\w'’])", r"\1"),
        (r"\b((?:do|does|did|is|are|was|were|has|have|had|would|should|could|ca|wo|ai)n) (['’]t)\b", r"\1\2"),
        (r"(?<=\w) (['’]) (s|t|m|re|ve|ll|d)\b", r"\1\2"),
        (r"(?<=\w) ' ", "' "),  # i ' th ' world
        (r"`` ?(.{0,500}?) ?''", r'"\1"'),
        (r'(?<!\S)" ([^"]*?) "(?!\w)', r'"\1"'),
        (r"(?<![^ \"])\( ([^()]*?) ?\)", r"(\1)"),
        (r"""(?<![ :;]) ([,.!?]+)(?=["')]*(?: |$))""", r"\1"),  # Not before .5 or .net
        (r" ([;:])(?= |$)", r"\1"),  # Not before :) or ;-)
        (r"(?<=\d) %", "%"),
        (r"\$ (?=\d)", "$"),
    )
]


def restore(text: str) -> str:
    """One line of plain text with single spaces."""
    if "&" in text:
        text = _ENTITY.sub(_unescape, text)
    text = " ".join(text.replace("\ufeff", "").split())
    if _SUSPECT.search(text):
        for pattern, replacement in _JOINS:
            text = pattern.sub(replacement, text)
    return text


def restore_lines(text: str) -> str:
    """As `restore`, but with the line breaks, and the indents after them."""
    lines = (line[: len(line) - len(line.lstrip(" "))] + restore(line) for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, lines)).strip())


def _unescape(entity: re.Match[str]) -> str:
    known = entity[1][0] == "#" or entity[1] in html5
    return html.unescape(f"&{entity[1]}") if known else f"&{entity[1]}"


def words_of(text: str) -> list[str]:
    """Lower-cased. In a text without words, its symbols count."""
    return re.findall(r"\w+(?:['’]\w+)*", text.lower()) or text.split()


def commonest_words(texts: Iterable[str]) -> set[str]:
    return {word for word, _ in Counter(word for text in texts for word in words_of(text)).most_common(COMMONEST_WORDS)}


def share_a_word(first: str, second: str, common: set[str]) -> bool:
    return bool(set(words_of(first)).intersection(words_of(second)) - common)


def copied_share(reply: str, context: str) -> float:
    """How many of the reply's words are in the context."""
    words = words_of(reply)
    return sum(map(set(words_of(context)).__contains__, words)) / max(len(words), 1)


def runs_of(texts: Iterable[str], size: int) -> Iterator[tuple[str, ...]]:
    """Every so many words in a row."""
    for words in map(words_of, texts):
        yield from zip(*(words[start:] for start in range(size)), strict=False)
