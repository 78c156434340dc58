"""Llama and its kin: SmolLM2 is a Llama, Qwen2 adds biases to queries, keys and values, and Qwen3 norms two of them."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from mpdl_jax.models.architecture import Architecture, Depth, Epsilon, Names, Size
from mpdl_jax.models.backbone import Backbone, Heads, States
from mpdl_jax.models.dropout import Dropout
from mpdl_jax.models.layers import Linear, split_heads
from mpdl_jax.runtime.platform import Platform

Rotation = tuple[Float[Array, "rows 1 length size"], Float[Array, "rows 1 length size"]]  # Cosines and sines.


class RopeScaling(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: Literal["linear", "llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    def scale(self, frequencies: Float[np.ndarray, " half"]) -> Float[np.ndarray, " half"]:
        """Llama 3 slows only the waves that are long beside the context that it was first trained on."""
        if self.rope_type == "linear":
            return frequencies / self.factor
        assert self.original_max_position_embeddings and self.low_freq_factor and self.high_freq_factor
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        return frequencies * np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1 / self.factor, 1])

    @model_validator(mode="after")
    def _check_llama3(self) -> Self:
        if self.rope_type == "llama3" and None in dict(self).values():
            raise ValueError("llama3 needs both frequency factors and the original number of positions")
        return self


class LlamaArchitecture(Architecture):
    model_types: ClassVar = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
    tensor_prefix: ClassVar = "model."
    implemented: ClassVar = {
        "hidden_act": ("silu", "swish"),
        "use_sliding_window": (False, None),
        "partial_rotary_factor": (1, None),
    }

    model_type: str = "llama"
    layers: Depth = Field(alias="num_hidden_layers")
    width: Size = Field(alias="hidden_size")
    heads: Size = Field(alias="num_attention_heads")
    inner_width: Size = Field(alias="intermediate_size")
    vocabulary_size: Size = Field(alias="vocab_size")
    positions: Size = Field(default=2048, alias="max_position_embeddings")
    norm_epsilon: Epsilon = Field(default=1e-6, alias="rms_norm_eps")
    tied_head: bool = Field(default=False, alias="tie_word_embeddings")
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeScaling | None = None

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or (128 if self.model_type == "qwen3" else self.width // self.heads)

    @property
    def frequencies(self) -> Float[np.ndarray, " half"]:
        """Of the rotary positions, before any scaling."""
        return self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)

    def rotates(self, block: int) -> bool:
        return True

    def build(self) -> "Llama":
        return Llama(self)

    def names(self) -> Names:
        queries, keys = self.heads * self.head_size, self.key_value_heads * self.head_size
        attention, mlp = "layers.*.self_attn", "layers.*.mlp"
        return {
            "embedding": "embed_tokens.weight",
            "blocks.*.attention_norm": "layers.*.input_layernorm",
            "blocks.*.attention_in": {
                f"{attention}.q_proj": queries,
                f"{attention}.k_proj": keys,
                f"{attention}.v_proj": keys,
            },
            "blocks.*.query_norm": f"{attention}.q_norm",
            "blocks.*.key_norm": f"{attention}.k_norm",
            "blocks.*.attention_out": f"{attention}.o_proj",
            "blocks.*.mlp_norm": "layers.*.post_attention_layernorm",
            "blocks.*.mlp_in": {f"{mlp}.gate_proj": self.inner_width, f"{mlp}.up_proj": self.inner_width},
            "blocks.*.mlp_out": f"{mlp}.down_proj",
            "final_norm": "norm",
            "own_head": "lm_head.weight",
        }

    def with_attention_bias(self) -> Self:
        """transformers' Qwen2 cannot have that bias. Its Llama can, and is otherwise the same."""
        kind = "llama" if self.model_type == "qwen2" else self.model_type
        return self.model_copy(update={"model_type": kind, "attention_bias": True})

    def describe(self) -> dict[str, Any]:
        described = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return described | {"num_key_value_heads": self.key_value_heads, "head_dim": self.head_size}

    def gguf_obstacle(self) -> str | None:
        if self.attention_bias and self.model_type not in ("llama", "qwen2"):
            return f"llama.cpp's {self.model_type} has no bias after attention, where a run without LoRA has its style"
        return None

    def write_gguf_sizes(self, writer: Any) -> None:
        from gguf import RopeScalingType

        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_head_count_kv(self.key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_theta)
        if self.rope_scaling and self.rope_scaling.rope_type == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope_scaling.factor)

    def gguf_tensors(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in tensors:
            if not self.model_type.startswith("qwen") and (".attn_q." in name or ".attn_k." in name):
                # There a feature turns with its neighbour, and here with the one half a head away.
                halves = tensor.reshape(-1, 2, self.head_size // 2, *tensor.shape[1:])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            yield name, tensor
        if self.rope_scaling and self.rope_scaling.rope_type == "llama3":
            yield "rope_freqs.weight", self.frequencies / self.rope_scaling.scale(self.frequencies)

    @model_validator(mode="before")
    @classmethod
    def _read_rope(cls, given: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 writes `rope_parameters` where earlier versions wrote two keys."""
        rope = given.get("rope_scaling") or given.get("rope_parameters")
        if not isinstance(rope, dict):
            return given
        kind = rope.get("rope_type", rope.get("type", "default"))
        theta = {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
        return given | theta | {"rope_scaling": None if kind == "default" else rope | {"rope_type": kind}}


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight, self.epsilon = nnx.Param(jnp.ones(width)), epsilon

    def __call__(self, states: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return states * jax.lax.rsqrt(jnp.square(states).mean(-1, keepdims=True) + self.epsilon) * self.weight[...]


class LlamaBlock(nnx.Module):
    """Queries, keys and values come from one product, and so do the two halves of the gated MLP."""

    def __init__(self, sizes: LlamaArchitecture) -> None:
        width, inner, epsilon, kind = sizes.width, sizes.inner_width, sizes.norm_epsilon, sizes.model_type
        self.heads, self.key_value_heads, self.head_size = sizes.heads, sizes.key_value_heads, sizes.head_size
        outputs = (self.heads + 2 * self.key_value_heads) * self.head_size
        self.attention_norm, self.mlp_norm = RMSNorm(width, epsilon), RMSNorm(width, epsilon)
        self.attention_in = Linear.zeros(width, outputs, sizes.attention_bias or kind == "qwen2")
        self.query_norm = RMSNorm(self.head_size, epsilon) if kind == "qwen3" else None
        self.key_norm = RMSNorm(self.head_size, epsilon) if kind == "qwen3" else None
        self.attention_out = Linear.zeros(self.heads * self.head_size, width, sizes.attention_bias and kind != "qwen2")
        self.mlp_in = Linear.zeros(width, 2 * inner, sizes.mlp_bias)
        self.mlp_out = Linear.zeros(inner, width, sizes.mlp_bias)

    def queries_keys_values(self, states: States, encoding: Rotation, platform: Platform) -> tuple[Heads, Heads, Heads]:
        packed = split_heads(self.attention_in(self.attention_norm(states), platform), self.head_size)
        queries, keys, values = jnp.split(packed, [self.heads, self.heads + self.key_value_heads], 1)
        if self.query_norm and self.key_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        return _rotate(queries, encoding), _rotate(keys, encoding), values

    def finish(self, states: States, attended: States, dropout: Dropout, platform: Platform) -> States:
        states = states + self.attention_out(attended, platform)
        gate, up = jnp.split(self.mlp_in(self.mlp_norm(states), platform), 2, -1)
        return states + self.mlp_out(jax.nn.silu(gate) * up, platform)


class Llama(Backbone):
    sizes: LlamaArchitecture

    def __init__(self, sizes: LlamaArchitecture) -> None:
        super().__init__(sizes, [LlamaBlock(sizes) for _ in range(sizes.layers)])
        self.final_norm = RMSNorm(sizes.width, sizes.norm_epsilon)

    def embed(
        self, tokens: Int[Array, "rows length"], positions: Int[Array, "rows length"], dropout: Dropout
    ) -> tuple[States, Rotation]:
        frequencies, scaling = self.sizes.frequencies, self.sizes.rope_scaling
        frequencies = (scaling.scale(frequencies) if scaling else frequencies).astype(np.float32)
        angles = positions[:, None, :, None] * np.concatenate([-frequencies, frequencies])
        # The barrier keeps XLA from computing these again inside every block.
        return self.look_up(tokens), jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))

    def encoding_of(self, block: Int[Array, ""], encoding: Rotation) -> Rotation:
        rotates = [self.sizes.rotates(number) for number in range(self.sizes.layers)]
        if all(rotates):
            return encoding
        (cosines, sines), own = encoding, jnp.array(rotates)[block]
        return jnp.where(own, cosines, 1), jnp.where(own, sines, 0)


def _rotate(heads: Heads, rotation: Rotation) -> Heads:
    """Each feature turns with the one half a head away. The first half's sines are negative."""
    cosines, sines = rotation
    swapped = jnp.flip(heads.reshape(*heads.shape[:-1], 2, -1), -2).reshape(heads.shape)
    return heads * cosines + swapped * sines
