"""The sizes of a GPT-2."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    heads: int
    inner_width: int
    vocabulary_size: int
    positions: int
    norm_epsilon: float = 1e-5
    tied_head: bool = True
