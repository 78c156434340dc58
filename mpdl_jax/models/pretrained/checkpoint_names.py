"""From the names that people's checkpoints have to the names of a family's table, and a check of what is there."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained.weights import HALF_TYPES
from mpdl_jax.models.tensors import Tensors, embedding_name, tensor_shapes
from mpdl_jax.terminal import warn

HEAD = "lm_head.weight"
# What torch.compile, DistributedDataParallel and TRL put into a name.
_WRAPPERS = re.compile(r"^(module\.|pretrained_model\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_CONSTANTS = re.compile(r".*(\.attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_LAYER = re.compile(r"\w+\.(\d+)\.")


def fit_tensors(
    stored: Mapping[str, np.ndarray], architecture: Architecture, where: str | Path
) -> tuple[Architecture, Tensors]:
    """The tensors decide whether the head is tied, and how many rows the embedding has."""
    tensors, embedding = _standard_names(stored, architecture, where), embedding_name(architecture)
    if HEAD in tensors:
        tensors.setdefault(embedding, tensors[HEAD])  # safetensors' save_model keeps one of a tied pair.
        if tied := np.array_equal(tensors[HEAD], tensors[embedding]):
            del tensors[HEAD]
        architecture = architecture.model_copy(update={"tied_head": tied})
    shape = tensors[embedding].shape if embedding in tensors else ()
    if len(shape) == 2 and shape[0] not in (0, architecture.vocabulary_size):
        warn(f"The embedding in {where} has {shape[0]} rows, not its config's {architecture.vocabulary_size}.")
        architecture = architecture.model_copy(update={"vocabulary_size": shape[0]})
    if problem := _mismatch(tensors, architecture):
        raise UserError(
            f"The weights in {where} do not fit its config: {problem}. Use the weights and config of one model."
        )
    return architecture, tensors


def _standard_names(stored: Mapping[str, np.ndarray], architecture: Architecture, where: str | Path) -> Tensors:
    theirs = (name for one in architecture.names().values() for name in ([one] if isinstance(one, str) else one))
    modules = {name.partition(".")[0] for name in theirs}
    tensors: Tensors = {}
    heads = set()
    for stored_name, tensor in stored.items():
        unwrapped = _WRAPPERS.sub("", stored_name)
        name = HEAD if unwrapped == "lm_head.decoder.weight" else unwrapped.removeprefix(architecture.tensor_prefix)
        if name in tensors and not np.array_equal(tensors[name], tensor):
            raise UserError(f"{where} holds two different tensors for {reprlib.repr(name)}. Keep one.")
        if _CONSTANTS.fullmatch(name):
            continue
        if name == unwrapped and (module := name.partition(".")[0]) not in modules:  # Beside the model, not in it.
            heads.add(module)
        else:
            tensors[name] = tensor
    if heads and tensors:
        warn(f"{where} also holds {', '.join(sorted(heads))[:200]}, which a language model does not use.")
    return tensors


def _mismatch(tensors: Tensors, architecture: Architecture) -> str | None:
    layers = {match[1] for name in tensors if (match := _LAYER.match(name))}
    if len(layers) != architecture.layers:
        return f"they have {len(layers)} layers, and the config says {architecture.layers}"
    shapes = tensor_shapes(architecture)
    for kind, names in (("missing", shapes.keys() - tensors), ("unexpected", tensors.keys() - shapes)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            return f"{kind} tensor {min(names)[:80]!r}{more}"
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            return f"{name} has the shape {tensors[name].shape}, and the config needs {shape}"
        if tensors[name].dtype not in (np.float32, *HALF_TYPES):
            return f"{name} holds {tensors[name].dtype}, not float32"
    return None
