"""Reads the optimizer state of every run-folder format."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from mpdl_jax.runs.checkpoints import OPTIMIZER, Checkpoints
from mpdl_jax.runtime.flat import named_arrays


def restore_optimizer(checkpoints: Checkpoints, step: int, layout: Any, freeze_steps: int) -> Any:
    if checkpoints.format(step) > 1:
        return checkpoints.restore(step, OPTIMIZER, layout)
    wanted = named_arrays(layout)
    stored = checkpoints.restore(step, OPTIMIZER, {_in_format_1(name): array for name, array in wanted.items()})
    arrays = {name: stored[_in_format_1(name)] for name in wanted}
    # One Adam count served both discriminators. It is D_ỹ's: D_x sat out the freeze.
    arrays["discriminators.context.count"] = jnp.maximum(stored["discriminators.count"] - freeze_steps, 0)
    # One number counted the applied updates in a row, and below 0 the skipped ones.
    arrays["applied_in_a_row"] = jnp.maximum(stored["streak"], 0)
    arrays["skipped_in_a_row"] = jnp.maximum(-stored["streak"], 0)
    return jax.tree.unflatten(jax.tree.structure(layout), arrays.values())


def _in_format_1(name: str) -> str:
    name = re.sub(r"^discriminators\.\w+\.count$", "discriminators.count", name)
    name = re.sub(r"^discriminators\.(\w+)\.(mu|nu)\.", r"discriminators.\2.\1.", name)
    return "streak" if name.endswith("_in_a_row") else name
