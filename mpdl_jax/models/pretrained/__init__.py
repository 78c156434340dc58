"""Pretrained models from a folder or the Hugging Face Hub, read without PyTorch or their own code."""

from mpdl_jax.models.pretrained.base_model import BaseModel, load_architecture, load_base_model, load_tokenizer
from mpdl_jax.models.pretrained.locate import locate_model
from mpdl_jax.models.pretrained.weights import read_tensors

__all__ = [
    "BaseModel",
    "load_architecture",
    "load_base_model",
    "load_tokenizer",
    "locate_model",
    "read_tensors",
]
