"""A conversation with a run, turn by turn."""

from collections.abc import Sequence

from mpdl_jax.inference.context import fit_context
from mpdl_jax.inference.generator import Generator
from mpdl_jax.settings.config import Generation
from mpdl_jax.terminal import warn

TRIES = 5


def remembered(generator: Generator, earlier: Sequence[str], message: str) -> list[str]:
    """The turns that the model gets to read, of which `message` is the last. It says what it has to leave out."""
    if not generator.tokenizer.template.between_turns:  # Without a chat template, it has only ever seen one turn.
        return [message]
    context = fit_context(generator.tokenizer, [*earlier, message], generator.window)
    for note in context.notes:
        warn(note)
    return list(context.turns)


def never_silent(settings: Generation) -> Generation:
    reply = settings.reply.model_copy(update={"min_tokens": max(settings.reply.min_tokens, 1)})
    return settings.model_copy(update={"reply": reply})


def answer(
    generator: Generator, turns: Sequence[str], style: int, settings: Generation, seed: int, number: int
) -> tuple[str, bool]:
    """The reply, and whether the model ended it. `number` sets its random draws apart from the others'."""
    for attempt in range(TRIES):
        (text,), (finished,) = generator.reply([turns], style, never_silent(settings), seed, number * TRIES + attempt)
        if text.strip():
            break
    return text.strip(), bool(finished)
