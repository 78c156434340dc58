"""Each corpus is read, split and tokenised once. The result is kept under a key of all that shaped it."""

import hashlib
import json
import zlib
from collections import Counter
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt64

from data_pipeline.corpora import Source, is_path
from data_pipeline.errors import UserError
from data_pipeline.files import checksum
from data_pipeline.prepared import Sentences
from data_pipeline.records import Corpus
from data_pipeline.sentences import split_to_fit
from data_pipeline.spec import DataSpec
from data_pipeline.storage import cache_folder, replacing, write_text
from data_pipeline.tokenizer import Tokenizer

CHUNK_ROWS = 20_000
SHOWN_RECORDS = 3
_ARRAYS = ("tokens", "lengths", "utf8", "utf8_lengths", "held_out", "follows", "fingerprints")


class Tokenized(NamedTuple):
    tokens: Int[np.ndarray, " total"]
    lengths: Int[np.ndarray, "rows sides"]
    utf8: UInt8[np.ndarray, " bytes"]
    utf8_lengths: Int[np.ndarray, "rows sides"]
    held_out: Bool[np.ndarray, " rows"]
    follows: Bool[np.ndarray, " rows"]  # Whether its context is the reply of the row before, in one conversation.
    fingerprints: UInt64[np.ndarray, "rows sides"]
    about: dict[str, Any]  # checksum, mean_words, left_out, layout, samples, contacts

    def side(self, side: int) -> Sentences:
        def spans(lengths: Int[np.ndarray, "rows sides"]) -> tuple[np.ndarray, np.ndarray]:
            starts = (np.cumsum(lengths, dtype=np.int64) - lengths.ravel()).reshape(lengths.shape)
            return starts[:, side], lengths[:, side]

        return Sentences(self.tokens, *spans(self.lengths), Sentences(self.utf8, *spans(self.utf8_lengths)))


def fingerprint(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.casefold().encode(), digest_size=8).digest())


def records_checksum(corpus: Corpus) -> str:
    """Of what was understood, so a file may be moved, recompressed or saved with other line ends."""
    digest = hashlib.sha256()
    for record in corpus.records:
        digest.update("\t".join(record).encode() + b"\n")
    return digest.hexdigest()


def tokenized(source: Source, kind: str, tokenizer: Tokenizer, spec: DataSpec) -> Tokenized:
    if not source.files:
        return _tokenize(source, tokenizer, spec)
    key = (
        _code_version(),
        checksum(source.files),
        [path.name for path in source.files] if is_path(source.name) else source.name,  # How those files are read.
        source.options,
        kind,
        tokenizer.checksum,
        bool(tokenizer.template.jinja),
        spec.max_tokens,
        spec.version,
        spec.validation_size,
        source.own and spec.styles,
    )
    folder = cache_folder("tokens") / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    if (cached := _load(folder)) is not None:
        return cached
    fresh = _tokenize(source, tokenizer, spec)
    folder.mkdir(exist_ok=True)
    for name in _ARRAYS:
        with replacing(folder / f"{name}.npy") as scratch:
            np.save(scratch, getattr(fresh, name))
    write_text(folder / "about.json", json.dumps({"about": fresh.about, "crc": _crc(fresh)}))
    return fresh


def _load(folder: Path) -> Tokenized | None:
    try:
        stored = json.loads((folder / "about.json").read_bytes())
        arrays = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _ARRAYS}
        found = Tokenized(**arrays, about=stored["about"])
        return found if _crc(found) == stored["crc"] else None
    except Exception:  # Whatever is wrong with it, it can be made again.
        return None


def _crc(data: Tokenized) -> list[int]:
    arrays = [getattr(data, name) for name in _ARRAYS]
    described = json.dumps([data.about, [(array.shape, array.dtype.str) for array in arrays]]).encode()
    return [zlib.crc32(described), *(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays)]


@cache
def _code_version() -> str:
    """A change to any reader makes every cached corpus stale."""
    return checksum(sorted(Path(__file__).parent.rglob("*.py")))


def _tokenize(source: Source, tokenizer: Tokenizer, spec: DataSpec) -> Tokenized:
    corpus = source.read()
    if source.read_validation:
        extra = source.read_validation().records[: spec.validation_size]
        held_out = np.arange(len(corpus.records) + len(extra)) >= len(corpus.records)
    else:
        extra, held_out = [], _hold_out(corpus, spec.validation_size)
    records, sides, follows = corpus.records + extra, len(corpus.records[0]), np.zeros(len(held_out), bool)
    follows[: len(corpus.records)] = list(map(corpus.follows, range(len(corpus.records))))
    fingerprints = np.fromiter((fingerprint(text) for record in records for text in record), np.uint64).reshape(
        -1, sides
    )
    if source.own and spec.version > 1 and tokenizer.template.jinja and corpus.with_breaks:
        records = [tuple(corpus.with_breaks.get(text, text) for text in record) for record in records]
    if source.own and spec.version > 1 and corpus.kind == "text":
        records, origins = _split_long([text for (text,) in records], tokenizer, spec.max_tokens)
        held_out, follows, fingerprints = held_out[origins], follows[origins], fingerprints[origins]
        if split := int((np.bincount(origins) > 1).sum()):
            corpus.layout += f"; {split:,} texts of over {spec.max_tokens} tokens are split into parts"

    token_parts, length_parts, kept_parts = [], [], []
    for start in range(0, len(records), CHUNK_ROWS):
        chunk = Sentences.of(
            tokenizer.encode([text for record in records[start : start + CHUNK_ROWS] for text in record])
        )
        lengths = chunk.lengths.reshape(-1, sides).astype(np.int32)
        fits = lengths.max(1) <= spec.max_tokens
        token_parts.append(chunk.tokens[np.repeat(fits, lengths.sum(1))])
        length_parts.append(lengths[fits])
        kept_parts.append(fits)
    kept = np.concatenate(kept_parts)
    if not (kept & ~held_out).any():
        raise UserError(
            f"Every row of {source.name} is over {spec.max_tokens} tokens. Shorten them, "
            "or raise --set data.max_tokens=N."
        )

    left_out = corpus.left_out + Counter({f"over {spec.max_tokens} tokens": int((~kept).sum())})
    texts = [text for record, fits in zip(records, kept, strict=True) if fits for text in record]
    mean_words = sum(text.count(" ") + 1 for text in texts) / len(texts)
    about = {"checksum": records_checksum(corpus), "mean_words": mean_words, "left_out": dict(left_out)}
    about |= {"layout": corpus.layout, "samples": corpus.samples(SHOWN_RECORDS)}
    about["contacts"] = sorted(corpus.speakers) if source.own and corpus.chats else None
    utf8 = np.frombuffer("".join(texts).encode(), np.uint8)
    sizes = np.fromiter((len(text.encode()) for text in texts), np.int32, len(texts)).reshape(-1, sides)
    tokens, lengths = np.concatenate(token_parts), np.concatenate(length_parts)
    # A turn that was left out breaks a conversation, and so does the border of the held-out rows.
    follows &= np.roll(kept, 1) & (np.roll(held_out, 1) == held_out)
    return Tokenized(tokens, lengths, utf8, sizes, held_out[kept], follows[kept], fingerprints[kept], about)


def _split_long(
    texts: list[str], tokenizer: Tokenizer, most: int
) -> tuple[list[tuple[str, ...]], Int[np.ndarray, " parts"]]:
    """Records that fit, and the number of the text that each is from."""

    def fits(text: str) -> bool:
        return len(tokenizer.encode([text])[0]) <= most

    chunks = (tokenizer.encode(texts[start : start + CHUNK_ROWS]) for start in range(0, len(texts), CHUNK_ROWS))
    parts = [
        (number, part.strip())
        for number, (text, tokens) in enumerate(zip(texts, chain.from_iterable(chunks), strict=True))
        for part in (split_to_fit(text, fits) if len(tokens) > most else [text])
        if part.strip()
    ]
    return [(part,) for _, part in parts], np.array([number for number, _ in parts])


def _hold_out(corpus: Corpus, size: int) -> Bool[np.ndarray, " rows"]:
    """Whole conversations go to one side, as do single rows with one first text, whatever the seed."""
    size = min(size, len(corpus.records) // 10)
    sizes = Counter(corpus.conversations)
    # A conversation too long to hold out whole, such as one endless chat log, is cut into stretches.
    stretch = max(size // 4, 1)
    groups = np.fromiter(
        (
            fingerprint(record[0] if number < 0 else f"{number} {row // stretch if sizes[number] > size else 0}")
            for row, (record, number) in enumerate(zip(corpus.records, corpus.conversations, strict=True))
        ),
        np.uint64,
    )
    chosen, room = [], size
    for name, count in zip(*np.unique(groups, return_counts=True), strict=True):
        if count <= room:
            chosen.append(name)
            room -= int(count)
        if not room:
            break
    return np.isin(groups, np.array(chosen, np.uint64))
