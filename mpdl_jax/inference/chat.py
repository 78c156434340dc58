"""One turn of a conversation."""

from mpdl_jax.inference.generator import Generator
from mpdl_jax.settings.config import Generation
from mpdl_jax.terminal import warn

TRIES = 5


def answer(generator: Generator, message: str, style: int, settings: Generation, seed: int, turn: int) -> str:
    """Training saw one turn of at most `max_tokens`, so that is all the history that the model gets."""
    run = generator.weights.run
    (tokens,), limit = run.tokenizer.encode([message.strip()]), run.config.data.max_tokens
    if len(tokens) > limit:
        warn(f"The model reads the last {limit} of this message's {len(tokens)} tokens.")
        (message,) = run.tokenizer.decode([tokens[-limit:]])
    speaks = settings.reply.model_copy(update={"min_tokens": max(settings.reply.min_tokens, 1)})
    settings = settings.model_copy(update={"reply": speaks})
    replies = (
        generator.reply([message], style, settings, seed, turn * TRIES + attempt)[0].strip() for attempt in range(TRIES)
    )
    return next(filter(None, replies), "")
