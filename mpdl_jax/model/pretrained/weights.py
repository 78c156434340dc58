"""The tensors in a model folder, whatever their file format."""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from data_pipeline.errors import UserError
from mpdl_jax.model.pretrained.folder import choose_weights, file_names


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Tensors under their stored names. Floating-point ones become float32."""
    chosen = choose_weights(file_names(folder), folder)
    if chosen is None:
        raise UserError(f"{folder} has no weights file.")
    floats = (np.float16, ml_dtypes.bfloat16, np.float64)
    return {
        k: v.astype(np.float32) if v.dtype in floats else v for k, v in load_file(folder / chosen).items()
    }
