"""One text that holds a whole conversation: labelled, rendered by a chat template, or joined by a separator."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from data_pipeline.readers.scripts import labelled_turns
from data_pipeline.records import Corpus, Turn, unnamed

# What opens a turn, with its role as the group. The text must begin with one.
_OPENINGS = [
    re.compile(pattern)
    for pattern in (
        r"<\|im_start\|>(\w+)(?:\s|<\|im_sep\|>|$)",  # ChatML, Phi-4
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
        r"<start_of_turn>(\w+)(?:\s|$)",  # Gemma
        r"<[|｜](system|user|assistant|prompter|System|User|Assistant)[|｜]>",  # Zephyr, Phi, DeepSeek
        r"(\[INST\](?:\s*<<SYS>>)?|<</SYS>>|\[/INST\])",  # Llama 2, Mistral
        r"### ?(Human|User|Assistant|System|Instruction|Input|Response):",
        r"\b(USER|ASSISTANT):",  # Vicuna
        r"<(human|bot)>:",
        r"(?:^|\n)(Human|Assistant):",
    )
]
_ROLES = {"[INST]": "user", "<</SYS>>": "user", "[/INST]": "assistant", "model": "assistant"}
_ROLES |= {"Instruction": "user", "Input": "user", "Response": "assistant"}
_ENDS = r"<\|(?:im_end|eot_id|end|endoftext|begin_of_text|end_of_text)\|>|<end_of_turn>|</?s>|<[be]os>|<｜\w+▁of▁\w+｜>"
_AROUND = re.compile(rf"\A(?:\s|{_ENDS})++|(?<!\s)(?:\s|{_ENDS}){{1,20}}+\Z")
SURE_SEPARATOR = re.compile(r"(?<!\S)(?:_+EOS_+|__eo[ut]__)(?!\S)", re.IGNORECASE)
# People also write about these others.
SEPARATOR = re.compile(
    rf"{SURE_SEPARATOR.pattern}|(?<!\S)(?:\[SEP\]|\[EOS\]|<eos>|<sep>|\|\|\|)(?!\S)|<\|endoftext\|>|</s>", re.IGNORECASE
)
_PREAMBLE = re.compile(r"(?:Below is an instruction|A chat between a)[^#]{0,400}?(?=###|USER:)")


def transcript(text: str, where: str) -> list[Turn]:
    """It is empty for any other text."""
    if text.startswith("[{"):  # A list of messages, as a spreadsheet holds one.
        with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
            return [Turn(each["content"].encode().decode(), where, each["role"].strip()) for each in json.loads(text)]
    is_separated = SURE_SEPARATOR.search(text) or len(SEPARATOR.findall(text)) > 1
    return rendered(text, where) or labelled_turns(text, where) or (separated([text], where) if is_separated else [])


def rendered(text: str, where: str) -> list[Turn]:
    text = _AROUND.sub("", text)
    if (preamble := _PREAMBLE.match(text)) and (turns := rendered(text[preamble.end() :], where)):
        return [Turn(preamble[0], where, "system"), *turns]
    for opening in (opening for opening in _OPENINGS if opening.match(text)):
        _, *parts = opening.split(text)
        names = ("system" if name.endswith("<<SYS>>") else _ROLES.get(name, name) for name in parts[::2])
        return [Turn(_AROUND.sub("", said), where, name) for name, said in zip(names, parts[1::2], strict=True)]
    return []


def separated(texts: Sequence[str], where: str) -> list[Turn]:
    """The turns of texts that follow each other, if a separator stands in any."""
    parts = [part for text in texts for part in SEPARATOR.split(text) if part.strip()]
    return unnamed(parts, where) if len(parts) > len(texts) else []


def split_contexts(corpus: Corpus) -> None:
    """Where many of a dialogue's records have a separator, it stands between turns."""
    joined = [" ".join(record) for record in corpus.records]
    count = sum(bool(SEPARATOR.search(text)) and "<s>" not in text for text in joined)
    if count < max(0.2 * len(joined), 1 if any(map(SURE_SEPARATOR.search, joined)) else 3) or corpus.places:
        return
    records, corpus.records, corpus.conversations = corpus.records, [], []
    corpus.layout += "; turns joined by a separator"
    for number, record in enumerate(records, 1):
        corpus.add_conversation(separated(record, f"record {number}") or unnamed(record, f"record {number}"))


def add_record(cells: Sequence[str], where: str, corpus: Corpus, speaker: str | None = None) -> None:
    """A context may hold the turns before it."""
    if speaker:
        corpus.speakers[speaker] += 1
    elif corpus.kind == "dialogue" and corpus.reading.markup != "keep" and (turns := rendered(cells[0], where)):
        asked = turns if turns[-1].text.strip() else turns[:-1]
        return corpus.add_conversation([*asked, Turn(_AROUND.sub("", cells[1]), where, "assistant")])
    return corpus.add(cells, where, speaker=speaker)
