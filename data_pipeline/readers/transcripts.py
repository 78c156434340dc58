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
        r"<\|im_start\|>(\w+)(?:\s|$)",  # ChatML
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
        r"<start_of_turn>(\w+)(?:\s|$)",  # Gemma
        r"<[|｜](system|user|assistant|prompter|System|User|Assistant)[|｜]>",  # Zephyr, Phi, DeepSeek
        r"(\[INST\](?:\s*<<SYS>>)?|<</SYS>>|\[/INST\])",  # Llama 2, Mistral
        r"### ?(Human|User|Assistant|System):",
        r"(?:^|\n)(Human|Assistant):",
    )
]
_ROLES = {"[INST]": "user", "<</SYS>>": "user", "[/INST]": "assistant", "model": "assistant"}
_ENDS = r"<\|(?:im_end|eot_id|end|endoftext|begin_of_text|end_of_text)\|>|<end_of_turn>|</?s>|<[be]os>|<｜\w+▁of▁\w+｜>"
_AROUND = re.compile(rf"\A(?:\s|{_ENDS})++|(?<!\s)(?:\s|{_ENDS}){{1,20}}+\Z")
_ALPACA = re.compile(r"(.{0,300}?)### ?Instruction:(.*?)(?:### ?Input:(.*?))?### ?Response:(.*)", re.DOTALL)
SEPARATOR = re.compile(
    r"(?<!\S)(?:_+EOS_+|__eo[ut]__|\[SEP\]|\[EOS\]|<eos>|<sep>|\|\|\|)(?!\S)|<\|endoftext\|>", re.IGNORECASE
)


def transcript(text: str, where: str) -> list[Turn]:
    """It is empty for any other text."""
    if text.startswith("[{"):  # A list of messages, as a spreadsheet holds one.
        with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
            return [Turn(each["content"].encode().decode(), where, each["role"].strip()) for each in json.loads(text)]
    return rendered(text, where) or labelled_turns(text, where) or separated([text], where)


def rendered(text: str, where: str) -> list[Turn]:
    text = _AROUND.sub("", text)
    for opening in (opening for opening in _OPENINGS if opening.match(text)):
        _, *parts = opening.split(text)
        names = ("system" if name.endswith("<<SYS>>") else _ROLES.get(name, name) for name in parts[::2])
        return [Turn(_AROUND.sub("", said), where, name) for name, said in zip(names, parts[1::2], strict=True)]
    if "Response:" in text and (found := _ALPACA.fullmatch(text)):
        said = {"system": found[1], "user": f"{found[2]} {found[3] or ''}", "assistant": found[4]}
        return [Turn(words, where, name) for name, words in said.items() if words.strip()]
    return []


def separated(texts: Sequence[str], where: str) -> list[Turn]:
    """The turns of texts that follow each other, if a separator stands in any."""
    parts = [part for text in texts for part in SEPARATOR.split(text) if part.strip()]
    return unnamed(parts, where) if len(parts) > len(texts) else []


def add_record(cells: Sequence[str], where: str, corpus: Corpus, speaker: str | None = None) -> None:
    """A context may hold the turns before it."""
    if speaker:
        corpus.speakers[speaker] += 1
    elif corpus.kind == "dialogue" and corpus.reading.markup != "keep":
        if turns := separated(cells, where):
            return corpus.add_conversation(turns)
        if turns := rendered(cells[0], where):
            asked = turns if turns[-1].text.strip() else turns[:-1]
            return corpus.add_conversation([*asked, Turn(_AROUND.sub("", cells[1]), where, "assistant")])
    return corpus.add(cells, where, speaker=speaker)
