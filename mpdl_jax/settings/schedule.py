"""The settings that are counted in steps, and how they follow a run's length."""

import math
from typing import Any

from mpdl_jax.settings.config import Config, Method

FREEZE, PRETRAIN = "method.freeze_steps", "method.discriminator_pretrain_steps"
SCHEDULE = (FREEZE, "method.dual_ramp_steps", "training.warmup_steps", "training.decay_steps")
DECODING = 0.25  # A decoding pass, against training on its texts in both directions.
LEAST_TAUGHT = 16
LEAST_STYLED_REPLIES = 400  # For model.keep_base. After fewer, many replies are still echoes.


def scaled_schedule(config: Config, steps: int) -> dict[str, Any]:
    """The same shares of `steps` as the config's schedule has of its own."""
    if not (steps and config.training.steps):
        return {}
    method, training = config.method, config.training
    counts = (method.freeze_steps, method.dual_ramp_steps, training.warmup_steps, training.decay_steps)
    scaled = {
        key: count and math.ceil(count * steps / training.steps) for key, count in zip(SCHEDULE, counts, strict=True)
    }
    if method.freeze_steps < training.steps:  # Rounding must not take the dual stage away.
        scaled[FREEZE] = min(scaled[FREEZE] or 0, steps - 1)
    return scaled


def scaled_teacher(config: Config, steps: int) -> dict[str, Any]:
    """It writes as much for each step of a style as before."""
    share, teacher = steps / config.training.steps / len(config.data.target_names), config.teacher
    sizes = {"teacher.messages": teacher.messages, "teacher.lines": teacher.lines} if config.has_teacher else {}
    return {key: max(math.ceil(share * size), min(size, LEAST_TAUGHT)) for key, size in sizes.items()}


def is_too_short_to_keep_base(config: Config) -> bool:
    """Under model.keep_base the styled reply starts as the rewriter, and echoes until it has seen enough replies."""
    method, training = config.method, config.training
    first = 0 if config.has_styled_replies else method.freeze_steps
    if config.has_teacher or config.data.styled_dialogue:  # There the styled reply does not start as the rewriter.
        return False
    return (
        method.dual != "none"
        and training.steps > 0
        and (training.steps - first) * training.batch_size < LEAST_STYLED_REPLIES
    )


def work_left(method: Method, done: int, steps: int) -> float:
    """Roughly what the steps after `done` cost, in supervised batches of one mapping."""
    extra = {"multi_pass": 4 + 8 * DECODING, "inverse": 1 + 2 * DECODING, "none": 0}[method.dual]
    extra += (2 + 4 * DECODING) * (method.transfer == "unpaired")
    left, past_freeze = max(steps - done, 0), max(steps - max(done, method.freeze_steps), 0)
    return left * (2 if method.transfer == "none" else 4) + past_freeze * extra


def describe_schedule(config: Config) -> str:
    method, training = config.method, config.training
    decay = f"falls to a tenth at step {training.decay_steps:,}" if training.decay_steps else "falls as 1/√step"
    dual = "" if method.dual == "none" else f" The dual stage starts after step {method.freeze_steps:,}."
    return f"{training.steps:,} steps. The rate rises until step {training.warmup_steps:,}, and {decay}.{dual}"
