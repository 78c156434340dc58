"""Why a teacher's text cannot be trained on, as far as rules can tell."""

import re
from collections.abc import Iterator, Sequence

from data_pipeline.private import secret_in
from data_pipeline.text import CJK, copied_share, runs_of, words_of
from mpdl_jax.inference.prompting.requests import Answer

COPIED_WORDS = 6  # In a row.
LEAST_WORDS, MOST_WORDS = 8, 32
ECHO_SHARE = 0.5
_QUOTED = re.compile(r"""\A["“]([^"“”]*)["”]\Z""")
_NOT_SPEECH = re.compile(r"""[*_()\[\]<>#\n\ufffd]|["“]|\A-|\A\w+: """)
_ASSISTANT = re.compile(
    r"\b(?:an? (?:AI|chatbot|(?:virtual |digital )?assistant)|language model|artificial intelligence)\b"
    r"|\bI(?: can(?:not|['’]t)|(?: am|['’]m) unable to) (?:assist|comply|fulfil|provide|help with)",
    re.IGNORECASE,
)
_ENDINGS = {"length": "cut off", "refused": "refused"}
Run = tuple[str, ...]


def spoken(answer: Answer) -> str:
    """Without quotation marks around the whole."""
    return _QUOTED.sub(r"\1", answer.text.strip()).strip()


def fault_of(answer: Answer) -> str | None:
    text = spoken(answer)
    found = {
        "empty": not text,
        "more than speech": _NOT_SPEECH.search(text),
        "speaks as an assistant": _ASSISTANT.search(text),
        "holds a secret": secret_in(text),
    }
    return _ENDINGS.get(answer.ending) or next((why for why, holds in found.items() if holds), None)


def fault_of_reply(answer: Answer, message: str, real: set[Run], usual_words: float) -> str | None:
    """`real` has what is `copyable` of the style text, and `usual_words` is the length of its lines."""
    text = spoken(answer)
    found = {
        "too short": len(words_of(text)) < (least := min(LEAST_WORDS, usual_words)) and len(text) < 5 * least,
        "too long": len(words_of(text)) > MOST_WORDS,
        "echoes its message": copied_share(text, message) >= ECHO_SHARE,
        "copies the style text": not real.isdisjoint(copyable([text])),
    }
    return fault_of(answer) or next((why for why, holds in found.items() if holds), None)


def copyable(texts: Sequence[str]) -> Iterator[Run]:
    """Their runs of words, and of twice as many characters in a script without spaces."""
    yield from runs_of(texts, COPIED_WORDS)
    yield from runs_of((" ".join(re.findall(f"[{CJK}]", text)) for text in texts), 2 * COPIED_WORDS)


def fault_of_paraphrase(answer: Answer, line: str) -> str | None:
    text = spoken(answer)
    found = {"unchanged": words_of(text) == words_of(line), "of another length": not 1 / 3 < len(text) / len(line) < 3}
    return fault_of(answer) or next((why for why, holds in found.items() if holds), None)
