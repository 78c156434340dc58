"""Chit-Chat (Myers, Etchart and Fulda 2020) -> pairs in which the reply answers the context."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.records import Corpus
from data_pipeline.text import commonest_words, copied_share, share_a_word

_FILLER = re.compile(
    r"\b(?:a?(?:h+[ae]+){2,}h*|ha|lo+l+z?|lmao|xd|u+[hm]+|h+m+|o+h+|a+h+|o+k+|okay|wow|cool|nice)\b|:[dp]\b",
    re.I,
)
_UNWANTED = {
    "a link, address or phone number": re.compile(
        r"https?:|www\.|\w\.(?:com|org|net|edu)\b|\w@\w|@\w{3}|\d{3}\W{0,2}\d{3}\W?\d{4}"
        r"|\d{2,} [NSEW]\.? \d|\d+ \w+ (?:St|Street|Ave|Road)\b"
    ),
    "a person's name": re.compile(
        r"(?i:\b(?:my|your|last|first) name|\bname is\b|\bname'?s\b)"
        r"|(?i:\b(?:hi+|hey+|hello|bye|thanks|morning|meet you|call me|this is|i'?m|i am))"
        r"(?: there| again| too)?,? (?!I\b|How|What)[A-Z][a-z]+\b"
        r"|, [A-Z][a-z]+[.!?]*$"
    ),
    "talk about the chat platform": re.compile(
        r"\b(?:chit ?-?chat|prompts?|leader ?board|extra credit|disconnect\w*|chat ?bots?"
        r"|this (?:chat|site|website|competition|challenge))\b",
        re.I,
    ),
}
_LAUGHTER = re.compile(
    r"\b(?:a?(?:h+[ae]+){2,}h*|hah?|lo+l+z?|lmao|xd)\b[,.!]*|(?<!\w)[:;=]-?[()dp/]+(?!\w)|[:;]\)+", re.I
)
MOST_WORDS = 20
ECHO_SHARE = 0.7


def dataset_path() -> Path:
    package = find_spec("chitchat_dataset")
    if package is None or package.origin is None:
        raise UserError("Chit-Chat is not installed. Run `pip install chitchat-dataset`, or give --dialogue FILE.")
    return Path(package.origin).with_name("dataset.json")


def all_messages() -> list[str]:
    conversations = json.loads(dataset_path().read_bytes()).values()
    return [message["text"] for talk in conversations for turn in talk["messages"] for message in turn]


def read_chitchat(path: Path, corpus: Corpus) -> None:
    """A turn is a burst of messages. Its last question, or else its last message, is what the next turn answers."""
    corpus.layout = "Chit-Chat conversations"
    seen = set()
    for number, conversation in enumerate(json.loads(path.read_bytes()).values()):
        where = f"conversation {number + 1}"
        turns = [[m["text"] for m in turn if _says_something(m["text"])] for turn in conversation["messages"]]
        for before, after in pairwise(turns):
            if not (before and after):
                corpus.skip("only laughter or filler", where)
                continue
            context = next((message for message in reversed(before) if "?" in message), before[-1])
            reply = " ".join(after[:2]) if len(after[0].split()) < 3 else after[0]
            reason = next(
                (why for why, pattern in _UNWANTED.items() if pattern.search(context) or pattern.search(reply)),
                None,
            )
            key = (context.lower(), reply.lower())
            if reason or key in seen:
                corpus.skip(reason or "repeated pair", where)
            else:
                seen.add(key)
                corpus.add((context, reply), where, number)


def keep_on_topic(corpus: Corpus) -> Corpus:
    """Short pairs whose reply takes up a word of its context, written as sentences.

    A short run sees only a few thousand pairs, and from the rest it learns that a reply may ignore its context.
    """
    common = commonest_words(reply for _, reply in corpus.records)
    kept = replace(corpus, records=[], conversations=[])
    for pair, number in zip(corpus.records, corpus.conversations, strict=True):
        context, reply = map(_as_sentence, pair)
        where = f"conversation {number + 1}"
        if max(len(context.split()), len(reply.split())) > MOST_WORDS:
            kept.skip(f"over {MOST_WORDS} words", where)
        elif not share_a_word(context, reply, common):
            kept.skip("no word of the context is taken up", where)
        elif copied_share(reply, context) >= ECHO_SHARE:
            kept.skip("an echo", where)
        else:
            kept.add((context, reply), where, number)
    return kept


def _as_sentence(message: str) -> str:
    """Without laughter and emoticons, and with a capital and an end mark."""
    text = re.sub(r"\bi\b(?!\.\w)", "I", " ".join(_LAUGHTER.sub(" ", message).split())).strip(" ,")
    return text[:1].upper() + text[1:] + ("." if text[-1:].isalnum() else "")


def _says_something(message: str) -> bool:
    return bool(re.search(r"\w\w", _FILLER.sub("", message)))
