"""What a chat model is asked, and what it answers."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

Bias = tuple[tuple[str, float], ...]  # Added to the logit of each token that `piece_of` spells so.


def piece_of(token: str) -> str:
    """A vocabulary's token without its space and its case, or nothing if it has no letter."""
    piece = token.lstrip("Ġ▁")
    return piece.lower() if any(map(str.isalpha, piece)) else ""


class Request(NamedTuple):
    system: str
    turns: tuple[str, ...]  # The first and the last are the user's.
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    yes_or_no: bool = False  # Only the answer's `yes` is wanted.
    bias: Bias = ()  # Only a model in this process can take it, since a server does not show its vocabulary.


class Answer(NamedTuple):
    text: str
    ending: Literal["stop", "length", "refused"] = "stop"
    yes: float | None = None  # The probability of yes against no.


Answered = dict[int, Answer]  # By the place of the request.


class ChatModel(Protocol):
    def answer(self, requests: Sequence[Request]) -> Iterator[Answered]:
        """Yields the answers in lots. Asked again for those that no lot has held yet, it gives the same."""

    def close(self) -> None: ...
