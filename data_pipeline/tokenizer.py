"""GPT-2's byte-level BPE, in which no text can spell the end-of-turn token."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
from jaxtyping import Bool, Int

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text

Tokens = Int[np.ndarray, " length"]
END_OF_TURN = "<|endoftext|>"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        end_id = backend.token_to_id(END_OF_TURN)
        if end_id is None:
            raise UserError(f"The tokenizer has no {END_OF_TURN} token. Use a GPT-2 model as --base-model.")
        backend.add_special_tokens([END_OF_TURN])
        backend.encode_special_tokens = True  # A literal <|endoftext|> in a text stays text.
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self.end_id: int = end_id
        self.vocabulary_size: int = max(backend.get_vocab().values()) + 1

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Reads `tokenizer.json`, or else `vocab.json` with `merges.txt`."""
        single, vocabulary, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
        if not (single.is_file() or (vocabulary.is_file() and merges.is_file())):
            raise UserError(f"{folder} has no tokenizer. Add tokenizer.json, or vocab.json and merges.txt.")
        try:
            if single.is_file():
                backend = tokenizers.Tokenizer.from_file(str(single))
            else:
                backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
                backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
                backend.decoder = tokenizers.decoders.ByteLevel()
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(f"The tokenizer in {folder} is damaged ({error}). Copy it again.") from error
        return cls(backend)

    def save(self, folder: Path) -> None:
        write_text(folder / "tokenizer.json", self._backend.to_str())

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(self._backend.to_str().encode()).hexdigest()

    @cached_property
    def word_starts(self) -> Bool[np.ndarray, " vocabulary"]:
        starts = np.zeros(self.vocabulary_size, bool)
        starts[[number for piece, number in self._backend.get_vocab().items() if piece[:1] == "Ġ"]] = True
        return starts

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """No leading space and no end token, as in one turn of DialoGPT."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, sentences: Sequence[Tokens]) -> list[str]:
        return self._backend.decode_batch([sentence.tolist() for sentence in sentences])
