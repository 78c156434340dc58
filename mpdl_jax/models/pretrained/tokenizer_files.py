"""A model folder's tokenizer, with its added tokens, its end token and its chat template."""

from pathlib import Path
from typing import Any

import tokenizers

from data_pipeline.chat_template import chat_tokenizer
from data_pipeline.errors import UserError
from data_pipeline.files import read_text
from data_pipeline.storage import read_json
from data_pipeline.template import Template
from data_pipeline.tokenizer import END_OF_TEXT, Tokenizer, read_backend
from mpdl_jax.models.pretrained.folder import CONFIG


def chat_template_in(folder: Path) -> str:
    if (jinja := folder / "chat_template.jinja").is_file():
        return read_text(jinja)
    return str(_optional(folder, "tokenizer_config.json").get("chat_template") or "")


def read_tokenizer(folder: Path, is_gpt2: bool, system_prompt: str | None) -> Tokenizer:
    settings = _optional(folder, "special_tokens_map.json") | _optional(folder, "tokenizer_config.json")
    named = [_optional(folder, name).get("eos_token_id") for name in ("generation_config.json", CONFIG)]
    end_ids = [n for one in named for n in (one if isinstance(one, list) else [one]) if type(n) is int and n >= 0]
    chat = chat_template_in(folder)
    # DialoGPT's template, and that of our GPT-2 exports, has no roles: it only spells out the plain format.
    if "role" in chat if is_gpt2 else chat:
        return chat_tokenizer(folder, system_prompt, end_ids)
    if system_prompt is not None:
        raise UserError(f"{folder} has no chat template, so it takes no system prompt. Unset model.system_prompt.")

    backend = read_backend(folder)
    _add_tokens(backend, _optional(folder, "added_tokens.json"), settings, folder)
    ends = [backend.token_to_id(token) for token in (_content(settings.get("eos_token")), END_OF_TEXT) if token]
    ends += [number for number in end_ids if number < backend.get_vocab_size()]
    if (end_id := next((number for number in ends if number is not None), None)) is None:
        raise UserError(f"No token ends a turn in {folder}. Name one as eos_token in its tokenizer_config.json.")
    if is_gpt2:
        return Tokenizer(backend, Template.plain(end_id))
    probe = backend.encode("a")
    start = probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []  # Such as <s>.
    return Tokenizer(backend, Template(prefix=tuple(start), suffix=(end_id,), end_id=end_id))


def _add_tokens(backend: tokenizers.Tokenizer, added: dict[str, Any], settings: dict[str, Any], folder: Path) -> None:
    """Those that were saved beside vocab.json. A tokenizer.json has them already."""
    described = settings.get("added_tokens_decoder")
    described = described if isinstance(described, dict) else {}
    numbers = added | {_content(token): int(key) for key, token in described.items() if key.isdecimal()}
    named = [value for key, value in settings.items() if key.endswith("_token")]
    named += [token for token in described.values() if isinstance(token, dict) and token.get("special")]
    special = {*map(_content, named), *map(_content, settings.get("additional_special_tokens") or ())}
    for number, token in sorted((number, token) for token, number in numbers.items() if token and type(number) is int):
        if backend.token_to_id(token) is None:
            (backend.add_special_tokens if token in special else backend.add_tokens)([token])
            if backend.token_to_id(token) != number:
                raise UserError(f"The added tokens in {folder} do not follow its vocabulary. Save the tokenizer again.")


def _optional(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}


def _content(token: object) -> str:
    """transformers saves a token as its text, or as a dictionary."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
