"""Text to token ids and back. No text can spell a special token."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from jaxtyping import Bool, Int

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from data_pipeline.template import Template

Tokens = Int[np.ndarray, " length"]
END_OF_TEXT = "<|endoftext|>"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, template: Template) -> None:
        self.vocabulary_size: int = max(backend.get_vocab().values(), default=-1) + 1
        if max(template.ids) >= self.vocabulary_size or backend.id_to_token(template.end_id) is None:
            raise UserError(
                "The tokenizer lacks a token that the model's template uses. Use the model's own tokenizer."
            )
        self.template, self.end_id = template, template.end_id
        backend.add_special_tokens([backend.id_to_token(self.end_id)])
        backend.encode_special_tokens = True  # A literal <|endoftext|> in a text stays text.
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend

    @cached_property
    def rows_needed(self) -> int:
        """Of an embedding. A special token that the template does not use never occurs, so it needs none."""
        special = {number for number, token in self._backend.get_added_tokens_decoder().items() if token.special}
        return max({*self._backend.get_vocab().values()} - special | {*self.template.ids}) + 1

    def token(self, number: int) -> str:
        return self._backend.id_to_token(number) or ""

    def save(self, folder: Path) -> None:
        write_text(folder / "tokenizer.json", self._backend.to_str())

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256((self._backend.to_str() + self.template.lead).encode()).hexdigest()

    @cached_property
    def word_starts(self) -> Bool[np.ndarray, " vocabulary"]:
        starts = np.zeros(self.vocabulary_size, bool)
        starts[[number for piece, number in self._backend.get_vocab().items() if piece.startswith(("Ġ", "▁"))]] = True
        return starts

    @cached_property
    def sentence_ends(self) -> tuple[int, ...]:
        """Llama 3's tokenizer joins a mark with the line breaks after it, which byte-level BPE spells Ċ."""
        spelt = (mark + breaks for breaks in ("", "Ċ", "ĊĊ") for mark in ".!?")
        return tuple(number for number in map(self._backend.token_to_id, spelt) if number is not None)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text as one turn, without the template's tokens around it."""
        lead, skipped = self.template.lead, self.template.lead_tokens
        encodings = self._backend.encode_batch_fast([text and lead + text for text in texts], add_special_tokens=False)
        return [np.array(encoding.ids[skipped:], np.int32) for encoding in encodings]

    def join_turns(self, turns: Sequence[Tokens]) -> Tokens:
        """One source from the turns of a conversation, of which the first and the last are the user's."""
        if len(turns) % 2 == 0:
            raise UserError("A conversation must start and end with the user's turn. Give an odd number of turns.")
        parts: list[Sequence[int] | Tokens] = [turns[0]]
        for number, turn in enumerate(turns[1:]):
            if self.template.between_turns is None:
                raise UserError("This run's base model has no template for earlier turns. Give only the last message.")
            parts += [self.template.between_turns[number % 2], turn]
        return np.concatenate(parts).astype(np.int32)

    def join_latest(self, turns: Sequence[Tokens], room: float) -> tuple[Tokens, int]:
        """As many whole turns as fit, and how many of the oldest went. The last stays, even if it does not fit."""
        joined, dropped = self.join_turns(turns), 0
        while len(joined) > room and dropped + 1 < len(turns):
            gone = (*turns[dropped : dropped + 2], *(self.template.between_turns or ()))
            joined, dropped = joined[sum(map(len, gone)) :], dropped + 2
        return joined, dropped

    def last_turns(self, sources: Sequence[Tokens]) -> list[Tokens]:
        """What `join_turns` put last into each."""
        if self.template.between_turns is None:
            return list(sources)
        between = np.array(self.template.between_turns[1], np.int32).tobytes()
        last = (np.asarray(source, np.int32).tobytes().rpartition(between)[2] for source in sources)
        return [np.frombuffer(turn, np.int32) for turn in last]

    def decode(self, sentences: Sequence[Tokens]) -> list[str]:
        texts = self._backend.decode_batch([sentence.tolist() for sentence in sentences])
        return [text.removeprefix(" ") for text in texts] if self.template.lead == " " else texts


def read_backend(folder: Path) -> tokenizers.Tokenizer:
    """Reads `tokenizer.json`, or else `vocab.json` with `merges.txt`."""
    single, vocabulary, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if not (single.is_file() or (vocabulary.is_file() and merges.is_file())):
        raise UserError(f"{folder} has no tokenizer. Add tokenizer.json, or vocab.json and merges.txt.")
    try:
        if single.is_file():
            return tokenizers.Tokenizer.from_file(str(single))
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"The tokenizer in {folder} is damaged ({error}). Copy it again.") from error
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend
