"""From a request's messages, in whatever order a front end puts them, to what a character reads."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from mpdl_jax.serving.protocol import ApiError, Message

EXAMPLE_SPEAKERS = {"example_user": "User", "example_assistant": "You"}  # OpenAI's names for a system's examples.


class Conversation(NamedTuple):
    turns: Sequence[str]  # They begin and end with the user's.
    system: str = ""
    begun: str = ""  # The start of the reply, which is to be continued.


def conversation_of(messages: Sequence[Message]) -> Conversation:
    """System messages become one, and so do messages in a row from one side.

    System messages at the end that follow no message of the user's are what is to be answered.
    """
    spoken = [place for place, message in enumerate(messages) if not message.is_system and message.content.strip()]
    end = (
        len(messages) if spoken and messages[spoken[-1]].role == "user" else max(spoken, default=len(messages) - 2) + 1
    )
    system = [_named(one, EXAMPLE_SPEAKERS.get(one.name, one.name)) for one in messages[:end] if one.is_system]
    names = {role: {one.name for one in messages if one.role == role} - {""} for role in ("user", "assistant")}
    said = [(one.role, _named(one, one.name * (len(names[one.role]) > 1))) for one in messages if not one.is_system]
    said += [("user", one.content) for one in messages[end:] if one.content.strip()]
    turns = ["\n".join(text for _, text in run) for _, run in groupby(said, lambda pair: pair[0])]
    if not turns or (said[-1][0] == "user" and not turns[-1].strip()):
        raise ApiError("The last message is blank. Write something to answer.", "messages")
    turns = [""] * (said[0][0] == "assistant") + turns  # A bot may greet first.
    begun = turns.pop() if said[-1][0] == "assistant" else ""
    return Conversation(turns, "\n".join(system).strip(), begun)


def _named(message: Message, name: str) -> str:
    return f"{name}: {message.content}" if name else message.content
