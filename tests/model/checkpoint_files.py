"""A tiny GPT-2 in each file format that DialoGPT is published in, written by the format's own library."""

import numpy as np
from flax import serialization, traverse_util
from safetensors.numpy import load_file, save_file

FILES = {
    "safetensors": "model.safetensors",
    "zip": "pytorch_model.bin",
    "legacy": "pytorch_model.bin",
    "pkl": "small_ft.pkl",
    "flax": "flax_model.msgpack",
}


def take_tensors(folder):
    """Rounded to float16, so that every format can hold them exactly."""
    tensors = {name: np.float32(np.float16(tensor)) for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def write(folder, layout, tensors):
    path = folder / FILES[layout]
    if layout == "safetensors":
        save_file(tensors, path, metadata={"format": "pt"})
    elif layout == "flax":
        flat = {}
        for name, tensor in tensors.items():
            *modules, leaf = name.split(".")
            kind = (
                "bias"
                if leaf == "bias"
                else "scale"
                if "ln_" in name
                else "embedding"
                if modules[-1] in ("wte", "wpe")
                else "kernel"
            )
            flat[(*modules, kind)] = tensor.T if kind == "kernel" else tensor
        path.write_bytes(serialization.msgpack_serialize(traverse_util.unflatten_dict(flat)))
    else:
        import torch

        state = torch.nn.Linear(1, 1).state_dict()  # An OrderedDict with `_metadata`, as a real one is.
        state.clear()
        # Column-major, so that strides matter.
        state.update({name: torch.from_numpy(np.asfortranarray(tensor)) for name, tensor in tensors.items()})
        torch.save(state, path, _use_new_zipfile_serialization=layout == "zip")
    return path
