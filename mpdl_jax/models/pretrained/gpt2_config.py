"""transformers' GPT-2 config.json, as far as our model implements it."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from mpdl_jax.models.architecture import Architecture

_ADVICE = "Give --base-model a GPT-2 or DialoGPT model."
_MAX_LAYERS = 1024
_MAX_SIZE = 2**24

# Any other value would change the logits. These four activations are the same tanh approximation.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_DEFAULTS = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}


def parse_architecture(config: Mapping[str, Any], where: str | Path) -> Architecture:
    """Keys that are left out take transformers' defaults. `where` names the config in errors."""
    _require_plain_gpt2(config, where)
    values = _DEFAULTS | dict(config) | {key: config[alias] for alias, key in _ALIASES.items() if alias in config}

    def invalid(key: str, expected: str) -> UserError:
        return UserError(f"{where}: {key} must be {expected}, not {reprlib.repr(values[key])}.")

    def size(key: str, limit: int = _MAX_SIZE) -> int:
        if type(values[key]) is not int or not 1 <= values[key] <= limit:
            raise invalid(key, f"a whole number from 1 to {limit}")
        return values[key]

    width, heads = size("n_embd"), size("n_head")
    if width % heads:
        raise invalid("n_head", f"a divisor of n_embd ({width})")
    epsilon, tied = values.get("layer_norm_epsilon", 1e-5), values.get("tie_word_embeddings", True)
    if not isinstance(epsilon, float) or not 0 < epsilon < 1:
        raise invalid("layer_norm_epsilon", "a number between 0 and 1")
    if not isinstance(tied, bool):
        raise invalid("tie_word_embeddings", "true or false")
    return Architecture(
        layers=size("n_layer", _MAX_LAYERS),
        width=width,
        heads=heads,
        inner_width=4 * width if values.get("n_inner") is None else size("n_inner"),
        vocabulary_size=size("vocab_size"),
        positions=size("n_positions"),
        norm_epsilon=epsilon,
        tied_head=tied,
    )


def _require_plain_gpt2(config: Mapping[str, Any], where: str | Path) -> None:
    if "model_type" not in config:  # The original DialoGPT configs are older than that key.
        if not {"n_embd", "n_head", "n_layer"} <= config.keys():
            raise UserError(f"{where} has neither a model_type nor GPT-2's sizes. {_ADVICE}")
    elif config["model_type"] != "gpt2":
        raise UserError(f"{where} describes a {reprlib.repr(config['model_type'])} model. {_ADVICE}")
    for key, allowed in _IMPLEMENTED.items():
        if key in config and config[key] not in allowed:
            raise UserError(f"{where} sets {key} to {reprlib.repr(config[key])}, which is not implemented. {_ADVICE}")


def describe_architecture(architecture: Architecture) -> dict[str, Any]:
    """The inverse of `parse_architecture`."""
    return {
        "model_type": "gpt2",
        "n_layer": architecture.layers,
        "n_embd": architecture.width,
        "n_head": architecture.heads,
        "n_inner": architecture.inner_width,
        "vocab_size": architecture.vocabulary_size,
        "n_positions": architecture.positions,
        "layer_norm_epsilon": architecture.norm_epsilon,
        "tie_word_embeddings": architecture.tied_head,
    }
