"""What every family of models says of itself: its sizes, how to build it, and its tensors' names."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from mpdl_jax.models.backbone import Backbone

if TYPE_CHECKING:
    from gguf import GGUFWriter

Size = Annotated[int, Field(ge=1, le=2**24)]
Depth = Annotated[int, Field(ge=1, le=1024)]
Epsilon = Annotated[float, Field(gt=0, lt=1)]
# Our name of a module or table -> transformers'. `*` is a block's number. Where one of ours joins several of theirs,
# each comes with its number of outputs.
Names = dict[str, str | dict[str, int]]
FAMILIES: dict[str, type["Architecture"]] = {}  # By transformers' model_type.


class Architecture(BaseModel):
    """The part of a config.json that we implement. Each field's alias is its key there."""

    model_config = ConfigDict(frozen=True, strict=True, populate_by_name=True, protected_namespaces=())
    model_types: ClassVar[dict[str, str]] = {}  # Each with the name of its class in transformers.
    tensor_prefix: ClassVar[str]  # Of every name but the head's.
    transposed: ClassVar[bool] = False  # Whether checkpoints hold the blocks' matrices as [inputs, outputs].
    drops_states: ClassVar[bool] = False  # Whether it has more dropout than attention's.
    wide_tables: ClassVar[bool] = False  # Whether frozen tables stay in float32, since the head needs centring.
    # Keys that would change the logits, with the values that we implement.
    implemented: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model_type: str
    layers: Depth
    width: Size
    heads: Size
    inner_width: Size
    vocabulary_size: Size
    positions: Size
    norm_epsilon: Epsilon
    tied_head: bool

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(cls.model_types, cls))

    @property
    def key_value_heads(self) -> int:
        return self.heads

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def is_deep(self) -> bool:
        """Such a model's blocks are run by a loop, so that one is compiled and not all."""
        return self.layers > 12

    def build(self) -> Backbone:
        """With arrays of zeros."""
        raise NotImplementedError

    def names(self) -> Names:
        raise NotImplementedError

    def with_attention_bias(self) -> Self:
        """The same model with a bias after attention, which an exported tag needs."""
        return self

    def gguf_obstacle(self) -> str | None:
        """Why llama.cpp could not run this model. A family that it can run also says what it must be told."""
        return f"{self.model_type} has no export to GGUF"

    def write_gguf_sizes(self, writer: "GGUFWriter") -> None:
        """Those that not every family has."""

    def gguf_tensors(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Iterable[tuple[str, np.ndarray]]:
        """In llama.cpp's order of features, with any that it needs besides. They have its names already."""
        return tensors

    def describe(self) -> dict[str, Any]:
        """As a config.json."""
        return self.model_dump(mode="json", by_alias=True)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.key_value_heads or not self.head_size:
            raise ValueError(f"{self.heads} heads do not suit the width, or the heads of the keys and values")
        return self
