"""A conversation with a run, turn by turn."""

from collections.abc import Sequence

from mpdl_jax.inference.generator import Generator
from mpdl_jax.settings.config import Generation
from mpdl_jax.terminal import warn

TRIES = 5


def remembered(generator: Generator, earlier: Sequence[str], message: str) -> list[str]:
    """The turns that the model gets to read, of which `message` is the last. It says what it has to leave out."""
    run = generator.weights.run
    if run.tokenizer.template.between_turns:
        ((_, dropped),) = generator.within_window([[*earlier, message]])
        if dropped:
            warn(f"The chat has outgrown {generator.window} tokens, so its {dropped} oldest turns are forgotten.")
        return [*earlier[dropped:], message]
    # Without a chat template, the model has only ever seen one turn of at most `max_tokens`.
    (tokens,), limit = run.tokenizer.encode([message.strip()]), run.config.data.max_tokens
    if len(tokens) > limit:
        warn(f"The model reads the last {limit} of this message's {len(tokens)} tokens.")
        return run.tokenizer.decode([tokens[-limit:]])
    return [message]


def never_silent(settings: Generation) -> Generation:
    reply = settings.reply.model_copy(update={"min_tokens": max(settings.reply.min_tokens, 1)})
    return settings.model_copy(update={"reply": reply})


def answer(generator: Generator, turns: Sequence[str], style: int, settings: Generation, seed: int, number: int) -> str:
    """`number` sets this reply's random draws apart from the others'."""
    settings = never_silent(settings)
    replies = (
        generator.reply([turns], style, settings, seed, number * TRIES + attempt)[0].strip() for attempt in range(TRIES)
    )
    return next(filter(None, replies), "")
