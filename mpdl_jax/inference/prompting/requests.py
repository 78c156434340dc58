"""What a chat model is asked, and what it answers."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol


class Request(NamedTuple):
    system: str
    turns: tuple[str, ...]  # The first and the last are the user's.
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    yes_or_no: bool = False  # Only the answer's `yes` is wanted.


class Answer(NamedTuple):
    text: str
    ending: Literal["stop", "length", "refused"] = "stop"
    yes: float | None = None  # The probability of yes against no.


Answered = dict[int, Answer]  # By the place of the request.


class ChatModel(Protocol):
    def answer(self, requests: Sequence[Request]) -> Iterator[Answered]:
        """Yields the answers in lots. Asked again for those that no lot has held yet, it gives the same."""

    def close(self) -> None: ...
