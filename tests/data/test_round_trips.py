"""Random conversations come back whole from every layout, and a damaged file gives records or a clear error."""

import json
import random
from contextlib import suppress
from itertools import chain, pairwise, product

import pytest

from data_pipeline.errors import UserError
from data_pipeline.readers import read_files
from data_pipeline.records import Speaker
from experiments.speed.corpus_files import FORMATS, book, random_conversations, write

SAVED = {
    "utf-8": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "ansi": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
}
PIECES = [
    *'\n\t",:;[]{}()<>-*&|\\0 ',
    "\n\n",
    "null",
    "[]",
    "{}",
    "1e999",
    "“",
    "”",
    "'",
    "__eou__",
    "\\ud800",
    "9" * 5000,
]


@pytest.mark.parametrize("name", FORMATS)
def test_conversations_are_read_back_whole(name, tmp_path):
    for seed in range(12):
        rng = random.Random(seed)
        talks = random_conversations(rng, rng.randint(3, 8))
        content = FORMATS[name].write(talks)
        saved = list(SAVED.values())[seed % (3 if name == "wechat.csv" else 4)]
        path = write(tmp_path / name, saved(content) if isinstance(content, str) else content)
        talks = talks if FORMATS[name].divided else [list(chain(*talks))]
        pairs = [(before, text, speaker) for talk in talks for (_, before), (speaker, text) in pairwise(talk)]
        assert read_files([path], "dialogue").records == [pair[:2] for pair in pairs], seed
        assert read_files([path], "text").records == [(text,) for _, text in chain(*talks)], seed
        if FORMATS[name].named:
            who = talks[0][1][0]
            replies, lines = (read_files([path], kind, speaker=Speaker(who)).records for kind in ("dialogue", "text"))
            assert replies == [pair[:2] for pair in pairs if pair[2] == who]
            assert lines == [(text,) for speaker, text in chain(*talks) if speaker == who]


@pytest.mark.parametrize("marks", ["“”", "»«", "„“", "””", "—"])
def test_a_books_speech_is_read_back_whole(marks, tmp_path):
    for seed in range(24):
        talks = random_conversations(random.Random(seed), 5)
        path = write(tmp_path / "book.txt", list(SAVED.values())[seed % 4](book(talks, marks)))
        assert read_files([path], "text").records == [(text,) for _, text in chain(*talks)], seed
        lines = read_files([path], "text", speaker=Speaker("Heron")).records
        assert lines == [(text,) for name, text in chain(*talks) if name == "Heron"], seed


def with_strays(content, rng):
    """With sentences in places where no reader expects them, and those sentences."""
    strays = []

    def stray():
        strays.append(f"Stray number{'x' * len(strays)} wanders off.")
        return strays[-1]

    def planted(value):
        if isinstance(value, list):
            return list(map(planted, value))
        if not isinstance(value, dict):
            return value
        extra = {"aside": rng.choice([str, lambda text: [{"deep": text}]])(stray())} if rng.random() < 0.3 else {}
        return {key: planted(inner) for key, inner in value.items()} | extra

    if content[0] in "[{" and '"' in content[:12]:
        values = [json.loads(content)] if content.endswith(("]", "}")) else map(json.loads, content.splitlines())
        return "\n".join(json.dumps(planted(value)) for value in values), strays
    lines = content.split("\n")
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(lines))
        place += "-->" in lines[place]  # What follows the times is the cue's position.
        lines[place] += rng.choice(["\n{}", "\n\n{}\n", "\t{}"] if content[:5] != "conve" else [" {}"]).format(stray())
    return "\n".join(lines), strays


@pytest.mark.parametrize("name", [*FORMATS, "book.txt"])
def test_every_text_is_in_a_record_or_counted_as_left_out(name, tmp_path):
    read = 0
    for seed, kind in product(range(12), ("dialogue", "text")):
        rng = random.Random(seed)
        talks = random_conversations(rng, 4)
        clean = (FORMATS[name].write if name in FORMATS else book)(talks)
        content, strays = with_strays(clean, rng) if isinstance(clean, str) else (clean, [])
        with suppress(UserError):
            usual, corpus = (read_files([write(tmp_path / name, each)], kind) for each in (clean, content))
            said = " ".join(chain(*corpus.records, corpus.speakers))
            missing = [text for text in (*strays, *(text for _, text in chain(*talks))) if text[:-1] not in said]
            in_header = str(content).partition("\n\n" if "txt" in name else "\n")[0]
            assert not [text for text in missing if text not in in_header] or corpus.left_out - usual.left_out, seed
            read += 1
    assert read


@pytest.mark.parametrize("name", [*FORMATS, "book.txt"])
def test_a_damaged_file_gives_records_or_a_clear_error(name, tmp_path):
    read = 0
    for seed in range(30):
        rng = random.Random(seed)
        content = (FORMATS[name].write if name in FORMATS else book)(random_conversations(rng, 3))
        damaged = bytearray(content if isinstance(content, bytes) else content.encode())
        for _ in range(rng.randint(0, 4)):
            start, other = (rng.randrange(len(damaged) + 1) for _ in range(2))
            piece = rng.choice([b"", rng.choice(PIECES).encode(), damaged[other : other + 30], rng.randbytes(1)])
            damaged[start : start + rng.choice([0, 1, 9, 60])] = piece
        for kind in ("dialogue", "text", "transfer", "test"):
            with suppress(UserError):
                records = read_files([write(tmp_path / name, bytes(damaged))], kind).records
                assert records and all(text and text == text.strip() for text in chain(*records))
                read += 1
    assert read
