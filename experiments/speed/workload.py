"""What all three systems are given: one set of weights, and the same sentences for every step."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipeline.corpora import locate
from data_pipeline.template import Template
from data_pipeline.tokenizer import END_OF_TEXT, Tokens
from mpdl_jax.method.pieces import Pairs
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.families.gpt2 import GPT2Architecture
from mpdl_jax.models.families.llama import LlamaArchitecture
from mpdl_jax.models.families.smollm3 import SmolLM3Architecture
from mpdl_jax.models.pretrained.random_weights import write_random_model
from mpdl_jax.models.tensors import block_weights

SIZES: dict[str, Architecture] = {
    name: GPT2Architecture(n_layer=layers, n_embd=width, n_head=width // 64)
    for name, (layers, width) in {
        "distilgpt2": (6, 768),
        "small": (12, 768),
        "medium": (24, 1024),
        "large": (36, 1280),
    }.items()
}
SIZES["tiny"] = GPT2Architecture(n_layer=1, n_embd=64, n_head=1, vocab_size=4000, n_positions=128)
SIZES["smollm2-360m"] = LlamaArchitecture(
    num_hidden_layers=32,
    hidden_size=960,
    intermediate_size=2560,
    num_attention_heads=15,
    num_key_value_heads=5,
    vocab_size=49152,
    tie_word_embeddings=True,
)
SIZES["smollm3-3b"] = SmolLM3Architecture(
    num_hidden_layers=36,
    hidden_size=2048,
    intermediate_size=11008,
    num_attention_heads=16,
    num_key_value_heads=4,
    vocab_size=128256,
    tie_word_embeddings=True,
)
SIZES |= {
    name: LlamaArchitecture(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    for name, (layers, width) in {"llama-8b": (32, 4096), "llama-70b": (80, 8192)}.items()
}
# With a system line about as long as SmolLM2's.
CHAT_TEMPLATE = (
    "system\nYou are a helpful assistant, who gives a short and friendly answer to every message.{{ eos_token }}\n"
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
GENERATED_ROWS = 64


class Work(NamedTuple):
    """One step. Each system decodes for itself, but all update on these terms, so their work is the same."""

    supervised: list[Pairs]
    dual: list[Pairs]
    style_sentences: list[Tokens]
    contexts: list[Tokens]
    replies: list[Tokens]
    prompts: list[Tokens]  # For batch generation.


class Timings(NamedTuple):
    seconds: dict[str, list[float]]  # By task, one for each repeat.
    decoded_tokens: int
    loss: float  # Of the first dual step, without dropout or smoothing.
    first_pass_seconds: float  # What the first, untimed pass took beyond a later one: compiling and warming up.
    matrix_flops: float
    peak_bytes: int


def useful_flops(terms: list[Pairs], sizes: Architecture, template: Template, frozen: bool) -> float:
    """6 × (block weights × real tokens + head weights × target tokens), or 4 × for a frozen base."""
    pairs = [
        (len(source) + len(template.suffix) - 1, len(target) + 1)
        for _, sources, targets, weights in terms
        for source, target, weight in zip(sources, targets, np.broadcast_to(weights, len(targets)), strict=True)
        if weight
    ]
    source_tokens, target_tokens = np.sum(pairs, 0)
    block = block_weights(sizes)
    # In the last block, a source token is needed only for its key and value.
    source_weights = (sizes.layers - 1) * block + 2 * sizes.width * sizes.key_value_heads * sizes.head_size
    return (4.0 if frozen else 6.0) * (
        source_tokens * source_weights + target_tokens * (sizes.layers * block + sizes.width * sizes.vocabulary_size)
    )


def write_random_base(folder: Path, sizes: Architecture) -> None:
    """Needs no network. Its tokenizer is learned from Chit-Chat, so sentences have about GPT-2's lengths."""
    write_random_model(folder, sizes, (reply for _, reply in locate(["chitchat"], "dialogue", folder).read().records))
    if isinstance(sizes, LlamaArchitecture):
        chat = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, "chat_template": CHAT_TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(chat))
