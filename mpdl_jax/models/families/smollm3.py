"""SmolLM3: a Llama in which some blocks have no rotary positions."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from mpdl_jax.models.architecture import Depth, Size
from mpdl_jax.models.families.llama import LlamaArchitecture

INTERVAL = 4  # Between the blocks without positions. llama.cpp knows no other.


class SmolLM3Architecture(LlamaArchitecture):
    model_types: ClassVar = {"smollm3": "SmolLM3ForCausalLM"}

    model_type: str = "smollm3"
    positions: Size = Field(default=32768, alias="max_position_embeddings")
    tied_head: bool = Field(default=True, alias="tie_word_embeddings")
    num_key_value_heads: Size | None = 4
    rope_theta: PositiveFloat = 2e6
    no_rope_layers: tuple[Literal[0, 1], ...] | None = Field(default=None, strict=False)  # A 1 means that it has them.
    no_rope_layer_interval: Depth = INTERVAL

    def rotates(self, block: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[block])
        return (block + 1) % self.no_rope_layer_interval != 0

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"pad_token_id": None}  # transformers' default lies outside a small vocabulary.

    def gguf_obstacle(self) -> str | None:
        if any(self.rotates(block) != ((block + 1) % INTERVAL != 0) for block in range(self.layers)):
            return f"llama.cpp's SmolLM3 leaves positions out of every {INTERVAL}th block, and this base does not"
        return super().gguf_obstacle()

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.no_rope_layers and len(self.no_rope_layers) < self.layers:
            raise ValueError("no_rope_layers needs one number for each layer")
        return self
