"""The host's share of a dual step: sampling, packing, copying and launching, with no device work counted.

Every accelerator is fed by the same Python, so any machine can time it. JAX_NUM_CPU_DEVICES=8 stands in for eight.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.errors import UserError
from data_pipeline.packing import MicroBatch
from mpdl_jax.decoding.decoder import Decoder
from mpdl_jax.decoding.text import Text
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.incremental import Decodable
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.flat import flat_jit
from mpdl_jax.runtime.platform import Platform
from mpdl_jax.settings.config import Config
from mpdl_jax.training import programs
from mpdl_jax.training.initialization import start_new
from mpdl_jax.training.programs import Programs
from mpdl_jax.training.train_step import Trainer

OTHER_PROGRAMS = ("weigh", "gather", "reduce", "update", "train_discriminator")


def narrowed(sizes: Architecture) -> Architecture:
    """The host's work depends on how many arrays a model has, and not on their sizes."""
    narrow = {"width": 8, "heads": 1, "inner_width": 32, "vocabulary_size": 4000}
    return type(sizes)(model_type=sizes.model_type, layers=sizes.layers, positions=sizes.positions, **narrow)  # type: ignore[arg-type, call-arg]


class Stopwatch:
    """It runs while a program is launched, and stands still until that program has ended."""

    def __init__(self) -> None:
        self.waited = 0.0
        self.launched: dict[str, list[float]] = {}

    def now(self) -> float:
        return time.perf_counter() - self.waited

    def around(self, name: str, program: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            result = program(*arguments)
            self.launched.setdefault(name, []).append(self.now())
            began = time.perf_counter()
            jax.block_until_ready(result)
            self.waited += time.perf_counter() - began
            return result

        return timed


def time_host(config: Config, folder: Path, repeats: int) -> dict[str, Any]:
    """Medians, in milliseconds. The towers' arithmetic is left out, or on a CPU it would take the host's cores."""
    method = config.method
    if method.dual != "multi_pass" or max(method.reply_pass.beams, method.rewrite_pass.beams) > 1:
        raise UserError("--host times the paper's dual step. Leave method.dual and the passes' beams as they are.")
    with patch.object(programs, "weighted_loss", _no_loss):
        start = start_new(config, folder)
        if start.devices.platform.kind == "cpu":
            start = start._replace(devices=replace(start.devices, platform=Platform("cpu", "float32")))
        trainer, watch, first = Trainer.of(start), Stopwatch(), config.method.freeze_steps + 1
        gradients: dict[int, Any] = trainer.learner.compiled.accumulate
        gradients |= {rows: watch.around("gradient", program) for rows, program in gradients.items()}
        others: Any = {name: watch.around(name, getattr(Programs, name)) for name in OTHER_PROGRAMS}
        decode = watch.around("decode", flat_jit(static_argnums=(0, 5))(_echo))
        with patch.multiple(Programs, **others), patch.object(Decoder, "program", decode):
            steps = [_time_step(trainer, watch, number) for number in range(first, first + repeats + 1)]
    medians = {key: round(1000 * float(np.median([step[key] for step in steps[1:]])), 1) for key in steps[0]}
    return medians | {"devices": start.devices.count}


def _no_loss(tower: Tower, batch: MicroBatch, *_: object) -> tuple[Float[Array, ""], Float[Array, " targets"]]:
    losses = _reading((tower, batch)) * jnp.asarray(batch.targets.weights)
    return losses.sum(), losses


def _echo(decoder: Decoder, weights: Decodable, tags: Array, sources: list[Text], keys: Any, _: object) -> list[Text]:
    """The sources stand in for the pseudo text, so it has real lengths and all of it is usable."""
    read = jnp.isfinite(_reading((weights, tags)))
    return [
        one._replace(finished=one.finished & read & (own[:, 1] >= 0)) for one, own in zip(sources, keys, strict=True)
    ]


def _reading(tree: Any) -> Float[Array, ""]:
    """It depends on every array, so that the program is launched with all of them."""
    return jnp.tanh(jnp.stack([array.ravel()[0].astype(jnp.float32) for array in jax.tree.leaves(tree)]).mean())


def _time_step(trainer: Trainer, watch: Stopwatch, number: int) -> dict[str, float]:
    """Until the first token loop, the devices still have the last update to do. That loop leaves their queue empty."""
    watch.launched.clear()
    began = watch.now()
    trainer.step(number)
    emptied, gradients = watch.launched["decode"][0], watch.launched["gradient"]
    return {
        "host_ms": watch.now() - began,
        "host_wait_ms": gradients[0] - emptied,
        "host_wait_at_most_ms": watch.launched["update"][0]
        - emptied,  # If gradients took the devices no time, and hid nothing.
    }
