"""Short asides such as "my dear" or "by thunder". A student that sees one often says it in nearly every reply."""

import re
from collections.abc import Callable

from data_pipeline.text import words_of

_WORDS = r"((?:[\w'’]+ ){0,2}[\w'’]+)"
_CLAUSE = r"and|but|for|so|yet|I|you|we|it|that|this|there|what|how|let|may|thou|thy|ye|['’]tis"
_ANYWHERE = re.compile(rf"(?:\A|(?<=[,.;!?] )){_WORDS}(?=,)|(?<=, ){_WORDS}(?=[.;!?])")
# Elsewhere, as in "You, my dear, are kind", the sentence would be left with a stray comma.
_AFTER_A_CLAUSE = re.compile(rf", {_WORDS}(?=[.;!?]|, (?:{_CLAUSE})\b)")
_OPENING = re.compile(rf"(?:\A|(?<=[.!?] )){_WORDS}, (?=(?:{_CLAUSE}|an?|the)\b)(\W?\w)")


def asides_of(reply: str) -> set[str]:
    """Each by its last word, so that "dear" and "my dear" are one."""
    return {words_of("".join(found))[-1] for found in _ANYWHERE.findall(reply)}


def without_asides(reply: str, is_unwanted: Callable[[str], bool]) -> str:
    def drop(found: re.Match[str]) -> str:
        return "".join(found.groups()[1:]).upper() if is_unwanted(words_of(found[1])[-1]) else found[0]

    return _OPENING.sub(drop, _AFTER_A_CLAUSE.sub(drop, reply))
