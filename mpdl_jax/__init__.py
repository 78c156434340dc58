"""Multi-Pass Dual Learning for stylized dialogue, in pure JAX. These names, with `method`'s, are the public API."""

from data_pipeline.errors import UserError
from mpdl_jax import method
from mpdl_jax.api.configs import load_config
from mpdl_jax.api.data import prepare, read
from mpdl_jax.api.models import export, load, serve
from mpdl_jax.api.scores import compare, evaluate, relevance
from mpdl_jax.api.training import check, train
from mpdl_jax.settings.config import Config, Decoding

__all__ = [
    "Config",
    "Decoding",
    "UserError",
    "check",
    "compare",
    "evaluate",
    "export",
    "load",
    "load_config",
    "method",
    "prepare",
    "read",
    "relevance",
    "serve",
    "train",
]
