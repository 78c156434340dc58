"""A run's settings with a caller's changes, alike for the commands and for Python."""

from typing import Any

from data_pipeline.errors import UserError
from mpdl_jax.settings.config import Config, Decoding, Generation, samples
from mpdl_jax.settings.loading import Flat, flatten, from_flat, with_overrides


def generation_with(config: Config, **given: Any) -> Generation:
    """What is None keeps the run's value. A decoding is a dict of the keys that change."""
    changes = {key: value for key, value in given.items() if value is not None}
    if "reply" in changes:
        reply = config.generation.reply.model_copy(update=changes["reply"])
        if not samples(reply):  # There would be nothing to choose among.
            changes.setdefault("rerank", 1)
        if reply == Decoding():  # Plain in a pipeline's second pass too.
            changes["rewrite"] = reply.model_dump()
    return with_overrides(config, flatten({"generation": changes})).generation


def scoring_changes(changes: Flat) -> Flat:
    from_flat(changes, draft=True)
    free = (
        "evaluation.",
        "generation.",
        "data.test",
        "data.reading.test.",
        "seed",
        "machine.data_dir",
        "machine.compute_type",
    )
    if fixed := [key for key in changes if not key.startswith(free)]:
        raise UserError(
            f"{fixed[0]} is fixed by training. "
            "Here --set takes evaluation.*, generation.*, data.test, seed and machine.compute_type."
        )
    return changes
