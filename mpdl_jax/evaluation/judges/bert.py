"""BERT with a two-way classifier, over packed rows."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from data_pipeline.packing import Rows
from mpdl_jax.models.attention import attend
from mpdl_jax.models.dropout import Dropout, Rates
from mpdl_jax.models.layers import LayerNorm, Linear

Tensors = Mapping[str, Any]
States = Float[Array, "rows length width"]


def standard_names(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The hub's BERT still calls a norm's weight and bias gamma and beta."""
    renamed = (re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)) for name in stored)
    return {name.removeprefix("bert."): tensor for name, tensor in zip(renamed, stored.values(), strict=True)}


def _linear(tensors: Tensors, name: str) -> Linear:
    return Linear(tensors[f"{name}.weight"], tensors[f"{name}.bias"])


def _norm(tensors: Tensors, name: str, epsilon: float) -> LayerNorm:
    norm = LayerNorm(0, epsilon)
    norm.weight, norm.bias = nnx.Param(tensors[f"{name}.weight"]), nnx.Param(tensors[f"{name}.bias"])
    return norm


class BertLayer(nnx.Module):
    def __init__(self, tensors: Tensors, name: str, heads: int, epsilon: float) -> None:
        self.heads = heads
        self.query, self.key, self.value = (
            _linear(tensors, f"{name}.attention.self.{part}") for part in ("query", "key", "value")
        )
        self.attention_out = _linear(tensors, f"{name}.attention.output.dense")
        self.attention_norm = _norm(tensors, f"{name}.attention.output.LayerNorm", epsilon)
        self.mlp_in, self.mlp_out = (
            _linear(tensors, f"{name}.intermediate.dense"),
            _linear(tensors, f"{name}.output.dense"),
        )
        self.mlp_norm = _norm(tensors, f"{name}.output.LayerNorm", epsilon)

    def __call__(self, states: States, mask: Bool[Array, "rows length length"], rows: Rows, dropout: Dropout) -> States:
        queries, keys, values = (
            part(states).reshape(*states.shape[:2], self.heads, -1).swapaxes(1, 2)
            for part in (self.query, self.key, self.value)
        )
        mixed = attend(queries, keys, values, mask, lambda weights: dropout.at(0).attention(weights, rows.positions))
        states = self.attention_norm(
            states + dropout.at(1).states(self.attention_out(mixed.swapaxes(1, 2).reshape(states.shape)))
        )
        inner = jax.nn.gelu(self.mlp_in(states), approximate=False)
        return self.mlp_norm(states + dropout.at(2).states(self.mlp_out(inner)))


class Bert(nnx.Module):
    def __init__(self, config: Mapping[str, Any], tensors: Tensors) -> None:
        epsilon, heads = config.get("layer_norm_eps", 1e-12), config["num_attention_heads"]
        self.words = nnx.Param(tensors["embeddings.word_embeddings.weight"])
        self.positions = nnx.Param(tensors["embeddings.position_embeddings.weight"])
        self.types = nnx.Param(tensors["embeddings.token_type_embeddings.weight"])
        self.norm = _norm(tensors, "embeddings.LayerNorm", epsilon)
        self.layers = nnx.data(
            [BertLayer(tensors, f"encoder.layer.{n}", heads, epsilon) for n in range(config["num_hidden_layers"])]
        )
        self.pooler, self.classifier = _linear(tensors, "pooler.dense"), _linear(tensors, "classifier")

    def __call__(self, rows: Rows, starts: Int[Array, " texts"], dropout_rate: float = 0.0) -> Float[Array, "texts 2"]:
        """`starts` are the places of [CLS] in the flattened rows. An example's target is the second text of a pair."""
        dropout = Dropout(jnp.asarray(rows.noise), Rates(dropout_rate, dropout_rate)).at(rows.positions)
        first, second = self.types[...][0], self.types[...][1]
        types = jnp.where(jnp.asarray(rows.target_positions)[..., None] > 0, second, first)
        embedded = self.words[...][rows.tokens] + self.positions[...][rows.positions] + types
        states, segments = (
            dropout.at(len(self.layers)).states(self.norm(embedded)),
            jnp.asarray(rows.segments),
        )
        for number, layer in enumerate(self.layers):
            states = layer(states, segments[:, :, None] == segments[:, None], rows, dropout.at(number))
        pooled = jnp.tanh(self.pooler(states.reshape(-1, states.shape[-1])[starts]))
        return self.classifier(
            Dropout(dropout.seeds.ravel()[starts], dropout.rates).at(len(self.layers) + 1).states(pooled)
        )
