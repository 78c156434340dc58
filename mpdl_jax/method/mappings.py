"""The six mappings: which tower runs each, and under which tag."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
FORWARD, BACKWARD = 0, 1
REPLY, REWRITE = 0, 1


class Towers(NamedTuple, Generic[T]):
    """One thing for each tower."""

    forward: T
    backward: T


class Mapping(NamedTuple):
    tower: int
    operation: int
    style: float  # Of the target: 0 is S0 and 1 is S1. Other values mix the two tags.

    @property
    def tag(self) -> tuple[float, float, float, float]:
        return (1 - self.operation, self.operation, 1 - self.style, self.style)


# x is a context, y an everyday text, and s (the paper's ỹ) a styled text.
X_TO_Y = Mapping(FORWARD, REPLY, 0)
Y_TO_S = Mapping(FORWARD, REWRITE, 1)
X_TO_S = Mapping(FORWARD, REPLY, 1)
Y_TO_X = Mapping(BACKWARD, REPLY, 0)
S_TO_Y = Mapping(BACKWARD, REWRITE, 0)
S_TO_X = Mapping(BACKWARD, REPLY, 0)  # The source shows its own style.
Y_TO_Y = Mapping(FORWARD, REWRITE, 0)  # Only for denoising.
