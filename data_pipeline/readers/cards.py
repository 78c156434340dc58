"""A character card, as SillyTavern and its kin save it as JSON: its greetings and its example chats."""

import re
from collections.abc import Mapping
from typing import Any

from data_pipeline.readers.values import name_of, text_of
from data_pipeline.records import Corpus, Turn


def card_in(document: Any) -> Mapping[str, Any] | None:
    """From version 2 on, the fields are under `data`."""
    places = (document.get("data"), document) if isinstance(document, dict) else ()
    return next((place for place in places if isinstance(place, dict) and "mes_example" in place), None)


def read_card(card: Mapping[str, Any], corpus: Corpus) -> None:
    corpus.layout += "; a character card"
    name, others = name_of(card.get("name"), corpus) or "character", card.get("alternate_greetings")
    label = re.compile(rf"^[ \t]*(\{{\{{user\}}\}}|<USER>|You|\{{\{{char\}}\}}|<BOT>|{re.escape(name)}):", re.I | re.M)

    def turn(text: str, where: str, speaker: str) -> Turn:
        return Turn(re.sub(r"\{\{char\}\}|<BOT>", lambda _: name, text, flags=re.IGNORECASE), where, speaker)

    for greeting in (card.get("first_mes"), *(others if isinstance(others, list) else ())):
        if text := text_of(greeting, "greeting", corpus).strip():
            corpus.add_conversation([turn(text, "greeting", name)], scripted=True)
    examples = re.split("<START>", text_of(card["mes_example"], "mes_example", corpus), flags=re.IGNORECASE)
    for number, example in enumerate(filter(str.strip, examples), 1):
        (before, *parts), where = label.split(example), f"example {number}"
        if before.strip():
            corpus.skip("text without a speaker", where)
        speakers = ("user" if who.strip("{}<>").lower() in ("user", "you") else name for who in parts[::2])
        corpus.add_conversation(map(turn, parts[1::2], [where] * len(parts), speakers), scripted=True)
