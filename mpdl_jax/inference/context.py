"""What a model gets to read of a conversation, and what it must be said not to read."""

from collections.abc import Sequence
from typing import NamedTuple

from data_pipeline.tokenizer import Tokenizer, Tokens


class Context(NamedTuple):
    turns: Sequence[str]  # Those that are read.
    source: Tokens  # It is longer than the room only if the last turn alone is.
    last: Tokens
    notes: list[str]


def fit_context(tokenizer: Tokenizer, turns: Sequence[str], room: float) -> Context:
    """The oldest turns go until the rest fit. `turns` begin and end with the user's."""
    encoded = tokenizer.encode([turn.strip() for turn in turns])
    source, dropped = tokenizer.join_latest(encoded, room)
    notes = [f"The chat has outgrown {room} tokens, so its {dropped} oldest turns are forgotten."] if dropped else []
    return Context(turns[dropped:], source, encoded[-1], notes)
