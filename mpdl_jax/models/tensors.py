"""A backbone's arrays under transformers' names, and back, by its family's one table of names."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
import numpy as np
from flax import nnx

from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.runtime.flat import named_arrays

Tensors = dict[str, np.ndarray]  # Without the family's prefix.


@cache
def _shapes(architecture: Architecture) -> Backbone:
    return nnx.eval_shape(architecture.build)


def blank_backbone(architecture: Architecture) -> Backbone:
    """Zeros on the host, which take no memory."""
    return jax.tree.map(lambda array: np.broadcast_to(np.float32(0), array.shape), _shapes(architecture))


def tensor_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in to_tensors(blank_backbone(architecture)).items()}


def block_weights(architecture: Architecture) -> int:
    """In one block's matrices."""
    return sum(array.size for array in jax.tree.leaves(_shapes(architecture).blocks[0]) if array.ndim > 1)


def to_tensors(backbone: Backbone) -> Tensors:
    tensors: Tensors = {}
    for name, array in named_arrays(backbone).items():
        parts = parts_of(backbone.sizes, name)
        pieces = np.split(np.asarray(array), np.cumsum(list(parts.values()))[:-1])
        tensors |= {part: _turned(backbone.sizes, name, piece) for part, piece in zip(parts, pieces, strict=True)}
    return tensors


def from_tensors(architecture: Architecture, tensors: Mapping[str, np.ndarray]) -> Backbone:
    return assemble(architecture, tensors.__getitem__, lambda array: array)


def assemble(
    architecture: Architecture, take: Callable[[str], np.ndarray], place: Callable[[np.ndarray], Any]
) -> Backbone:
    """One array at a time, from the tensors that `take` gives by name to wherever `place` puts it."""

    def joined(name: str) -> Any:
        pieces = [_turned(architecture, name, take(part)) for part in parts_of(architecture, name)]
        return place(np.concatenate(pieces) if len(pieces) > 1 else pieces[0])

    shapes = _shapes(architecture)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(joined, named_arrays(shapes)))


def embedding_name(architecture: Architecture) -> str:
    return str(architecture.names()["embedding"])


def parts_of(architecture: Architecture, name: str) -> dict[str, int]:
    """transformers' names for one of our arrays. If it joins several, each comes with its number of rows."""
    names, number = architecture.names(), "".join(re.findall(r"^blocks\.(\d+)", name))
    pattern = re.sub(r"^blocks\.\d+", "blocks.*", name)
    module, leaf = (pattern, "") if pattern in names else (pattern.rpartition(".")[0], pattern[pattern.rfind(".") :])
    theirs = names[module]
    sizes = {theirs: 0} if isinstance(theirs, str) else theirs
    return {part.replace("*", number) + leaf: size for part, size in sizes.items()}


def _turned(architecture: Architecture, name: str, array: Any) -> np.ndarray:
    return array.T if architecture.transposed and name.startswith("blocks.") else array
