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
    named = named_arrays(backbone).items()
    return {part: piece for name, array in named for part, piece in split(backbone.sizes, name, array).items()}


def from_tensors(architecture: Architecture, tensors: Mapping[str, np.ndarray]) -> Backbone:
    return map_arrays(architecture, lambda name, _: joined(architecture, name, tensors))


def split(architecture: Architecture, name: str, array: Any) -> Tensors:
    """One of our arrays as transformers' tensors."""
    parts = parts_of(architecture, name)
    pieces = np.split(np.asarray(array), np.cumsum(list(parts.values()))[:-1])
    return {part: _turned(architecture, name, piece) for part, piece in zip(parts, pieces, strict=True)}


def joined(architecture: Architecture, name: str, tensors: Mapping[str, Any]) -> np.ndarray:
    pieces = [_turned(architecture, name, np.asarray(tensors[part])) for part in parts_of(architecture, name)]
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]


def map_arrays(architecture: Architecture, make: Callable[[str, tuple[int, ...]], Any]) -> Backbone:
    """A backbone of whatever `make` gives for each array's name and shape."""
    shapes = _shapes(architecture)
    made = [make(name, array.shape) for name, array in named_arrays(shapes).items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), made)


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
