"""GPT-2, and so DialoGPT."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int
from pydantic import Field, model_validator

from mpdl_jax.models.architecture import Architecture, Depth, Epsilon, Names, Size
from mpdl_jax.models.backbone import Backbone, Heads, States
from mpdl_jax.models.dropout import Dropout
from mpdl_jax.models.layers import LayerNorm, Linear, split_heads
from mpdl_jax.runtime.platform import Platform

OTHER_KEYS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class GPT2Architecture(Architecture):
    model_types: ClassVar = {"gpt2": "GPT2LMHeadModel"}
    tensor_prefix: ClassVar = "transformer."
    transposed: ClassVar = True
    drops_states: ClassVar = True
    wide_tables: ClassVar = True
    implemented: ClassVar = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast"),  # All the same.
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({}, None),
    }

    model_type: str = "gpt2"
    layers: Depth = Field(default=12, alias="n_layer")
    width: Size = Field(default=768, alias="n_embd")
    heads: Size = Field(default=12, alias="n_head")
    inner_width: Size = Field(default=3072, alias="n_inner")
    vocabulary_size: Size = Field(default=50257, alias="vocab_size")
    positions: Size = Field(default=1024, alias="n_positions")
    norm_epsilon: Epsilon = Field(default=1e-5, alias="layer_norm_epsilon")
    tied_head: bool = Field(default=True, alias="tie_word_embeddings")

    def build(self) -> "GPT2":
        return GPT2(self)

    def gguf_obstacle(self) -> None:
        return None

    def write_gguf_sizes(self, writer: Any) -> None:
        writer.add_layer_norm_eps(self.norm_epsilon)

    def names(self) -> Names:
        return {
            "embedding": "wte.weight",
            "position_embedding": "wpe.weight",
            "blocks.*.attention_norm": "h.*.ln_1",
            "blocks.*.attention_in": "h.*.attn.c_attn",
            "blocks.*.attention_out": "h.*.attn.c_proj",
            "blocks.*.mlp_norm": "h.*.ln_2",
            "blocks.*.mlp_in": "h.*.mlp.c_fc",
            "blocks.*.mlp_out": "h.*.mlp.c_proj",
            "final_norm": "ln_f",
            "own_head": "lm_head.weight",
        }

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        values = given | {key: given[other] for other, key in OTHER_KEYS.items() if other in given}
        width = values.get("n_embd", values.get("width", 768))
        if values.get("n_inner") is None and isinstance(width, int):
            values["n_inner"] = values.get("inner_width", 4 * width)
        return values

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"n_head must be a divisor of n_embd ({self.width}), not {self.heads}")
        return self


class GPT2Block(nnx.Module):
    def __init__(self, sizes: Architecture) -> None:
        width, inner = sizes.width, sizes.inner_width
        self.head_size = sizes.head_size
        self.attention_norm = LayerNorm(width, sizes.norm_epsilon)
        self.attention_in, self.attention_out = Linear.zeros(width, 3 * width), Linear.zeros(width, width)
        self.mlp_norm = LayerNorm(width, sizes.norm_epsilon)
        self.mlp_in, self.mlp_out = Linear.zeros(width, inner), Linear.zeros(inner, width)

    def queries_keys_values(self, states: States, encoding: None, platform: Platform) -> tuple[Heads, Heads, Heads]:
        # Heads first: XLA would fuse the other order's gradient into a product that it cannot tile on an A100.
        packed = split_heads(self.attention_in(self.attention_norm(states), platform), self.head_size)
        queries, keys, values = jnp.split(packed, 3, 1)
        return queries, keys, values

    def finish(self, states: States, attended: States, dropout: Dropout, platform: Platform) -> States:
        states = states + dropout.at(0).states(self.attention_out(attended, platform))
        inner = jax.nn.gelu(self.mlp_in(self.mlp_norm(states), platform), approximate=True)
        return states + dropout.at(1).states(self.mlp_out(inner, platform))


class GPT2(Backbone):
    def __init__(self, sizes: GPT2Architecture) -> None:
        super().__init__(sizes, [GPT2Block(sizes) for _ in range(sizes.layers)])
        self.position_embedding = nnx.Param(jnp.zeros((sizes.positions, sizes.width)))
        self.final_norm = LayerNorm(sizes.width, sizes.norm_epsilon)

    def embed(
        self, tokens: Int[Array, "rows length"], positions: Int[Array, "rows length"], dropout: Dropout
    ) -> tuple[States, None]:
        return dropout.states(self.look_up(tokens) + self.position_embedding[...][positions]), None
