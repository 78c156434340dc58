"""A rough estimate of a sweep's training time on this machine."""

import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from data_pipeline.prepared import PreparedData
from experiments.ablation.runs import Run, sharing_the_freeze
from mpdl_jax.evaluation.summary import Table
from mpdl_jax.models.pretrained import load_architecture
from mpdl_jax.models.tensors import block_weights
from mpdl_jax.runtime.platform import choose_platform
from mpdl_jax.settings.schedule import work_left

SHARE_OF_PEAK = 0.5  # Of the matrix-product rate, decoding included.


def cost_table(runs: Sequence[Run], data: PreparedData, scored: bool) -> Table:
    sizes, rate = load_architecture(runs[0].config.model.base), _matrix_rate() * SHARE_OF_PEAK
    side = 1 + float(data.train.replies.lengths.mean() + data.train.style_text.lengths.mean()) / 2
    example = 6 * side * sizes.width * (2 * sizes.layers * block_weights(sizes) / sizes.width + sizes.vocabulary_size)
    followers = [run for group in sharing_the_freeze(runs) for run in group[1:]]
    rows, total = [], 0.0
    for run in runs:
        method, training = run.config.method, run.config.training
        done = method.freeze_steps if run in followers else run.done_steps
        left, batches = max(training.steps - done, 0), work_left(method, done, training.steps)
        seconds = batches * training.batch_size * example * (1.7 if run.config.model.form == "routed" else 1) / rate
        state = (
            "finished"
            if run.is_finished(scored)
            else "shares the freeze"
            if run in followers
            else "begun"
            if done
            else "new"
        )
        seconds *= state != "finished" and not run.is_sfusion
        total += seconds
        rows.append(
            [str(run.folder), state, *(["", "small"] if run.is_sfusion else [str(left), f"{seconds / 60:.1f}"])]
        )
    title = f"{len(runs)} runs, roughly {total / 60:.0f} minutes of training here; compiling and scoring come on top"
    return Table(title, ["run", "state", "steps left", "minutes"], rows)


def _matrix_rate() -> float:
    platform = choose_platform(jax.devices()[0])
    size = 2048 if platform.kind == "cpu" else 8192
    matrix, times = jnp.ones((size, size), platform.compute_type), []
    for _ in range(3):
        began = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return jax.device_count() * 2 * size**3 / min(times)
