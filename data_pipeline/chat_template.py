"""A chat model's own template, applied once by transformers and kept as token ids."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import tokenizers

from data_pipeline.errors import UserError
from data_pipeline.template import Ids, Template
from data_pipeline.tokenizer import Tokenizer, read_backend

# They begin and end with each kind of character, since a template's text can merge with some kinds only.
PROBES = ("47 quokkas (or so)", "the zebras hum, don't they?", '"Émile" owes us 9')
# Qwen3 would think aloud before it replies, and Llama 3.2 would get another prompt every day.
PREAMBLE = '{%- set enable_thinking = false -%}{%- set date_string = "26 Jul 2024" -%}'
FIXED_DATE = "{%- macro strftime_now(format) -%}26 July 2025{%- endmacro -%}"  # For SmolLM3, which asks the clock.
NO_THOUGHTS = '{%- if add_generation_prompt -%}{{ "\\n</think>\\n\\n" }}{%- endif -%}'  # DeepSeek-R1 has no switch.
SYSTEM_TURN = (
    '{%- if messages[0]["role"] != "system" -%}'
    '{%- set messages = [{"role": "system", "content": PROMPT}] + messages -%}{%- endif -%}'
)
_FLAGS = re.compile(r"/(?:system_override|no_think)")  # SmolLM3's template takes them out.
_TAG = re.compile(r"<\S+>")


def chat_tokenizer(folder: Path, system_prompt: str | None, end_ids: Sequence[int]) -> Tokenizer:
    """`end_ids` are those that the model's config files name."""
    from transformers import AutoTokenizer

    def load() -> Any:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        if (folder / "tokenizer.json").is_file():
            stored = read_backend(folder)
            if isinstance(stored.decoder, tokenizers.decoders.ByteLevel):  # transformers drops SmolLM2's digit rule.
                loaded.backend_tokenizer.pre_tokenizer = stored.pre_tokenizer
        jinja = loaded.get_chat_template()
        loaded.chat_template = PREAMBLE + (FIXED_DATE if "strftime_now" in jinja else "") + jinja
        opening = loaded.apply_chat_template(_messages(PROBES[:1]), add_generation_prompt=True, tokenize=False)
        if opening.rstrip().endswith("<think>"):
            loaded.chat_template += NO_THOUGHTS
        return loaded

    return _prompted(load, folder, system_prompt, end_ids, "model.system_prompt")


def with_system_prompt(folder: Path, template: Template, system_prompt: str) -> Template:
    """A run's template with another system turn. It needs only the tokenizer in the run's own folder."""
    if template.jinja is None:
        raise UserError("Only a chat base can take a persona. Leave it out, or train on one with --base-model.")
    return _prompted(partial(_stored, folder, template), folder, system_prompt, template.ends, "the persona").template


class SystemTurns:
    """A run's prefix under any system prompt, in a millisecond. `with_system_prompt` takes half a second."""

    def __init__(self, folder: Path, template: Template) -> None:
        with_system_prompt(folder, template, "Be kind.")  # Refuses a base that has no place for one.
        self._loaded = _stored(folder, template)
        self._special = [token.content for token in self._loaded.added_tokens_decoder.values() if token.special]
        probe = self._loaded.encode(template.lead + PROBES[0], add_special_tokens=False)[template.lead_tokens :]
        self._rest = [*probe, *template.suffix]

    def prefix(self, system_prompt: str) -> Ids:
        if spelt := next((token for token in self._special if token in system_prompt), None):
            raise UserError(f"{spelt} is one of the model's special tokens. Take it out of the system message.")
        messages = [{"role": "system", "content": system_prompt}, *_messages(PROBES[:1])]
        ids = self._loaded.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if ids[-len(self._rest) :] != self._rest:
            raise UserError("The system message switches the model's template, as /think does. Take that out.")
        return tuple(ids[: -len(self._rest)])


def _stored(folder: Path, template: Template) -> Any:
    from transformers import PreTrainedTokenizerFast

    roles = dict(template.special_tokens)
    return PreTrainedTokenizerFast(tokenizer_object=read_backend(folder), chat_template=template.jinja, **roles)


def _prompted(
    load: Callable[[], Any], folder: Path, system_prompt: str | None, end_ids: Sequence[int], option: str
) -> Tokenizer:
    try:
        loaded = load()
        system = SYSTEM_TURN.replace("PROMPT", json.dumps(system_prompt, ensure_ascii=False))
        loaded.chat_template = system * (system_prompt is not None) + loaded.chat_template
        template = _read_template(loaded, end_ids)
        text = loaded.apply_chat_template(_messages(PROBES[:1]), tokenize=False)
    except Exception as error:  # Jinja, tokenizers and transformers each raise their own kinds.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
        advice = "Choose another --base-model" + (f", or unset {option}" if system_prompt is not None else "")
        raise UserError(f"Cannot use the chat template in {folder}: {cause}. {advice}.") from error
    if any(part.strip() not in text for part in _FLAGS.split(system_prompt or "")):
        raise UserError(f"The chat template in {folder} has no place for a system prompt. Unset {option}.")
    for token in loaded.added_tokens_decoder.values():
        if token.special and token.content in (system_prompt or ""):
            raise UserError(f"{token.content} is one of the model's special tokens. Take it out of {option}.")
    backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    # Tokens such as <think> are not marked special, so a message that spelled one would steer the model.
    added = backend.get_added_tokens_decoder().values()
    backend.add_special_tokens([one.content for one in added if not one.special and _TAG.fullmatch(one.content)])
    return Tokenizer(backend, template)


def _read_template(loaded: Any, end_ids: Sequence[int]) -> Template:
    def encode(text: str) -> Ids:
        return tuple(loaded.encode(text, add_special_tokens=False))

    def around(turns: Sequence[str], lead: str, lead_tokens: int, first: int = 0) -> tuple[Ids, ...] | None:
        ids = loaded.apply_chat_template(_messages(turns), add_generation_prompt=len(turns) % 2, return_dict=False)
        return _split(tuple(ids), [encode(lead + turn)[lead_tokens:] for turn in turns[first:]])

    # After a space, byte-level BPE joins it to the first word. After a line break, SentencePiece must add none.
    for lead in ((" ", 0), ("", 0), ("\n", len(encode("\n")))):
        found, *others = {around([probe], *lead) for probe in PROBES}
        # A sentence has one set of ids, whether it is read as a message or as a reply.
        if found and found[1] and not others and (reply := around(PROBES[:2], *lead, first=1)):
            break
    else:
        raise ValueError("it changes a message's tokens, ends it with nothing, or gives a reply other tokens")
    prefix, suffix = found
    special = {number for number, token in loaded.added_tokens_decoder.items() if token.special}
    ends = [*[number for number in reply[-1] if number in special][:1], *end_ids, loaded.eos_token_id]
    ends = [number for number in dict.fromkeys(ends) if number is not None]
    if not ends:
        raise ValueError("no token ends a turn")
    longer = around(PROBES, *lead)
    return Template(
        prefix=prefix,
        suffix=suffix,
        end_id=ends[0],
        other_ends=tuple(ends[1:]),
        between_turns=(longer[1], longer[2]) if longer and (longer[0], longer[3]) == found else None,
        lead=lead[0],
        lead_tokens=lead[1],
        jinja=loaded.chat_template,
        special_tokens=tuple((role, text) for role, text in loaded.special_tokens_map.items() if isinstance(text, str)),
    )


def _messages(turns: Sequence[str]) -> list[dict[str, str]]:
    return [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]


def _split(ids: Ids, turns: Sequence[Ids]) -> tuple[Ids, ...] | None:
    """What stands before, between and after the turns. None if one of them is not there."""
    parts = []
    for turn in turns:
        start = next((place for place in range(len(ids)) if ids[place : place + len(turn)] == turn), None)
        if start is None:
            return None
        parts.append(ids[:start])
        ids = ids[start + len(turn) :]
    return (*parts, ids)
