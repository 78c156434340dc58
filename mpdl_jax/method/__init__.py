"""The paper and nothing else. These names are public: docs/extending.md shows how to build on them."""

from mpdl_jax.method.batch import Batch, Pseudo
from mpdl_jax.method.mappings import S_TO_X, S_TO_Y, X_TO_S, X_TO_Y, Y_TO_S, Y_TO_X
from mpdl_jax.method.paper import paper_algorithm
from mpdl_jax.method.pieces import Algorithm, Chain, Discriminator, Pairs, Term

__all__ = [
    "S_TO_X",
    "S_TO_Y",
    "X_TO_S",
    "X_TO_Y",
    "Y_TO_S",
    "Y_TO_X",
    "Algorithm",
    "Batch",
    "Chain",
    "Discriminator",
    "Pairs",
    "Pseudo",
    "Term",
    "paper_algorithm",
]
