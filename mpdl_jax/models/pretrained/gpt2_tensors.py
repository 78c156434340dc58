"""The names and shapes of GPT-2's tensors, and the other names that checkpoints give them."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from mpdl_jax.models.architecture import Architecture

HEAD = "lm_head.weight"

_PREFIX = re.compile(r"^(module\.)*(transformer\.)?")
_CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # A constant, not a weight.
_LAYER = re.compile(r"h\.(\d+)\.")


def standard_tensors(stored: Mapping[str, np.ndarray], where: str | Path) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for stored_name, tensor in stored.items():
        name = _PREFIX.sub("", stored_name)
        name = HEAD if name == "lm_head.decoder.weight" else name
        if name in tensors and not np.array_equal(tensors[name], tensor):
            raise UserError(f"{where} holds two different tensors for {reprlib.repr(name)}. Keep one.")
        if not _CAUSAL_MASK.fullmatch(name):
            tensors[name] = tensor
    if "wte.weight" not in tensors and HEAD in tensors:  # safetensors' save_model keeps one of a tied pair.
        tensors["wte.weight"] = tensors[HEAD]
    return tensors


def check_tensors(tensors: Mapping[str, np.ndarray], architecture: Architecture, where: str | Path) -> None:
    if problem := _mismatch(tensors, architecture):
        raise UserError(
            f"The weights in {where} do not fit its config: {problem}. Use the weights and config of one model."
        )
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} in {where} holds NaN or infinity. Use an earlier or a fresh checkpoint.")


def _mismatch(tensors: Mapping[str, np.ndarray], architecture: Architecture) -> str | None:
    layers = {match[1] for name in tensors if (match := _LAYER.match(name))}
    if layers and len(layers) != architecture.layers:
        return f"they have {len(layers)} layers, and the config says {architecture.layers}"
    shapes = tensor_shapes(architecture)
    for kind, names in (("missing", shapes.keys() - tensors), ("unexpected", tensors.keys() - shapes)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            return f"{kind} tensor {min(names)[:80]!r}{more}"
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            return f"{name} has the shape {tensors[name].shape}, and the config needs {shape}"
        if tensors[name].dtype != np.float32:
            return f"{name} holds {tensors[name].dtype}, not float32"
    return None


def tensor_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    width, inner = architecture.width, architecture.inner_width
    block: dict[str, tuple[int, ...]] = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    modules = {f"h.{layer}.{name}": shape for layer in range(architecture.layers) for name, shape in block.items()}
    shapes: dict[str, tuple[int, ...]] = {
        "wte.weight": (architecture.vocabulary_size, width),
        "wpe.weight": (architecture.positions, width),
    }
    for name, shape in (modules | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    if not architecture.tied_head:
        shapes[HEAD] = shapes["wte.weight"]
    return shapes
