"""A run's tokenizer, as llama.cpp must be told it."""

import json
import re
from typing import Any, NamedTuple

from gguf import GGUFWriter, TokenType

from data_pipeline.errors import UserError
from data_pipeline.tokenizer import read_backend
from mpdl_jax.inference.export.merged import Merged
from mpdl_jax.inference.export.templates import SpeltTemplate
from mpdl_jax.runs.folder import RunFolder

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp reads no rules for splitting words. It knows some by name.
SPLITTERS: dict[tuple[str | None, ...], str] = {
    ("bytes, as GPT-2",): "gpt-2",
    ("digits", "bytes, as GPT-2"): "smollm",
    (WORDS.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
    (WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
}


class Vocabulary(NamedTuple):
    described: dict[str, Any]  # tokenizer.json
    splitter: str | None  # None for SentencePiece.

    @classmethod
    def of(cls, run: RunFolder) -> "Vocabulary":
        described = json.loads(read_backend(run.path).to_str())
        splitter = SPLITTERS.get(tuple(map(_rule, _parts(described["pre_tokenizer"]))))
        if described["model"]["type"] != "BPE" or not (splitter or described["model"]["byte_fallback"]):
            raise UserError(
                f"The tokenizer of {run.config.model.base} is not of a kind that we can describe to llama.cpp: "
                "GPT-2's, SmolLM's, Qwen's or Llama's. Export with --format transformers."
            )
        return cls(described, splitter)

    def write(self, writer: GGUFWriter, model: Merged) -> None:
        tokenizer, template, bpe = model.run.tokenizer, model.run.tokenizer.template, self.described["model"]
        added = {token["id"]: token["special"] for token in self.described["added_tokens"]}
        added |= dict.fromkeys(template.ends, True)
        tokens = [tokenizer.token(number) for number in range(model.sizes.vocabulary_size)]
        writer.add_token_list([token or f"[PAD{number}]" for number, token in enumerate(tokens)])
        writer.add_token_types([self._kind(token, added.get(number)) for number, token in enumerate(tokens)])
        opening = ""
        if self.splitter:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.splitter)
            writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
        else:
            writer.add_tokenizer_model("llama")
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
            writer.add_token_scores([-float(ranks.get(token, len(bpe["merges"]))) for token in tokens])
            steps = _parts(self.described["normalizer"]) + _parts(self.described["pre_tokenizer"])
            schemes = {"always" if step["type"] == "Prepend" else step.get("prepend_scheme") for step in steps}
            writer.add_add_space_prefix("always" in schemes)
            if "first" in schemes and (*template.prefix, None)[0] not in added:
                opening = '{{ " " }}'  # llama.cpp puts a space after every special token, or nowhere.

        writer.add_bos_token_id(model.start_id)
        writer.add_eos_token_id(template.end_id)
        for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), template.other_ends, strict=False):
            add(number)
        writer.add_add_bos_token(False)  # The chat template has every token that the model needs.
        writer.add_add_eos_token(False)
        names = "".join(
            f"{{%- set {role} = {json.dumps(text, ensure_ascii=False)} -%}}"
            for role, text in model.special_tokens.items()
        )
        is_exact = self.splitter and template.between_turns  # SentencePiece's spaces cannot be told from its tokens.
        writer.add_chat_template(
            SpeltTemplate.of(model.run).in_jinja() if is_exact else opening + names + model.chat_template
        )

    def _kind(self, token: str, special: bool | None) -> TokenType:
        if special is not None:
            return TokenType.CONTROL if special else TokenType.USER_DEFINED
        if not self.splitter and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        return TokenType.NORMAL if token else TokenType.UNUSED


def _parts(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    return step.get("pretokenizers", step.get("normalizers", [step])) if step else []


def _rule(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "bytes, as GPT-2" if step["use_regex"] else "bytes"
    return "digits" if step.get("individual_digits") else step.get("pattern", {}).get("Regex")
