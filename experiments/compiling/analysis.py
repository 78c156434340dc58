"""What the compiled programs say of a run: its memory, its kernels, and what limits its speed."""

import math
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Lowered

from experiments.compiling.cards import Card
from experiments.compiling.hlo import Program
from experiments.compiling.programs import Lowering
from mpdl_jax.models.tensors import block_weights
from mpdl_jax.runs.placement import DoesNotFit
from mpdl_jax.runtime.devices import device_bytes
from mpdl_jax.terminal import err
from mpdl_jax.training.memory import Fit, scratch_bytes

GIB = 2**30
KERNEL_SECONDS = 3e-6  # An assumption: about the least that one small kernel after another takes.
SHARE_OF_PEAK = 0.4  # An assumption, between the published shares for models of this size.


class Analysis(NamedTuple):
    figures: dict[str, Any]
    texts: dict[str, str]  # Each program's scheduled text.


def analyse(run: Lowering, card: Card, pair_tokens: float) -> Analysis:
    err.print("Fitting the micro-batch.")
    try:
        fit, room = run.planner.fit_rows(pair_tokens), True
    except DoesNotFit:
        fit, room = Fit(1, "memory", None, True), False
    compiled = _compile_all(run, fit)
    texts = {name: program.as_text() or "" for name, program in compiled.items()}
    scratch = {name: scratch_bytes(program) for name, program in compiled.items()}
    resident, loaded = run.planner.resident_bytes(), device_bytes((run.frozen, run.state.towers))
    needed = {name: size + (loaded if name.startswith("generate") else resident) for name, size in scratch.items()}
    largest = max(needed, key=lambda name: needed[name])

    usable = run.planner.usable
    loops = [_token_loop(run, name, texts[name], len(settings)) for name, settings in run.token_loops()]
    seconds = _estimated_seconds(run, card, loops, pair_tokens)
    figures = {
        "card": card.name,
        "devices": run.devices.count,
        "compute_type": run.devices.platform.compute_type,
        "attention": "cuDNN" if run.devices.platform.fused_attention else "plain",
        "weight_bits": run.config.model.weight_bits,
        "base_sharded": run.devices.shard_base,
        "rematerialize": fit.rematerialize,
        "fits": room and needed[largest] <= usable,
        "memory_gib": round(needed[largest] / GIB, 2),
        "memory_limit_gib": round(usable / GIB, 2),
        "resident_gib": round(resident / GIB, 2),
        "scratch_gib": {name: round(size / GIB, 2) for name, size in scratch.items()},
        "memory_bound_by": largest,
        "micro_batch_tokens": fit.rows * run.packer.row_length,
        "micro_batch_bound_by": fit.bound_by,
        "assumed_pair_tokens": pair_tokens,
        "serial_kernels": sum(loop["kernels"] for loop in loops),
        "token_loops": loops,
        "estimated_seconds": {part: round(value, 4) for part, value in seconds.items()},
        "speed_bound_by": max(seconds, key=lambda part: seconds[part]),
    }
    return Analysis(figures, texts)


def _compile_all(run: Lowering, fit: Fit) -> dict[str, Compiled]:
    """Nothing is autotuned without a card, so here the compiles can share the machine."""
    pending: dict[str, Future[Compiled]] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:

        def add(name: str, lowered: Lowered) -> None:
            err.print(f"Compiling {name}.")
            pending[name] = pool.submit(lowered.compile)

        if fit.program is None:
            add("gradient", run.gradient(fit.rows, fit.rematerialize))
        for name, settings in dict(run.token_loops()).items():
            add(name, run.decoding(settings))
        for name, lowered in run.update():
            add(name, lowered)
        add("validation", run.validation(fit.rows))
        add("generate_reply", run.generation(run.config.generation.reply))
        add("generate_rewrite", run.generation(run.config.generation.rewrite))
    return ({"gradient": fit.program} if fit.program else {}) | {name: one.result() for name, one in pending.items()}


def _token_loop(run: Lowering, name: str, text: str, towers: int) -> dict[str, Any]:
    program, loop = Program(text), run.decoder.loop
    block = sum(1 for _ in program.kernels(program.token_loop()))  # With the check for the end.
    kernels = block * loop.steps // loop.platform.block_steps
    return {"program": name, "towers": towers, "most_steps": loop.steps, "kernels": kernels}


def _estimated_seconds(run: Lowering, card: Card, loops: list[dict[str, Any]], pair_tokens: float) -> dict[str, float]:
    """Of a dual step on one device, if every loop runs to its end. Communication is left out."""
    sizes, rows = run.architecture, run.rows / run.devices.count
    blocks, head = (
        sizes.layers * block_weights(sizes),
        sizes.width * sizes.vocabulary_size,
    )
    around, adapters = len(run.template.prefix + run.template.suffix) - 1, bool(run.config.model.adapter_rank)
    cache = (
        2
        * sizes.layers
        * sizes.key_value_heads
        * sizes.head_size
        * rows
        * (around + run.decoder.max_tokens + run.decoder.loop.steps)
    )
    number_bytes = jax.numpy.dtype(run.devices.platform.compute_type).itemsize
    tower_steps = sum(loop["towers"] * loop["most_steps"] for loop in loops)
    weight_reads = sum(loop["most_steps"] for loop in loops) if adapters else tower_steps
    examples = {"multi_pass": 8, "inverse": 5, "none": 4}[run.config.method.dual] * rows
    weights = sum(math.prod(array.sharding.shard_shape(array.shape)) for array in jax.tree.leaves(run.state.towers))
    return {
        "launching the token loops' kernels": sum(loop["kernels"] for loop in loops) * KERNEL_SECONDS,
        "reading weights and caches in the token loops": (weight_reads * (blocks + head) + tower_steps * cache)
        * number_bytes
        / card.bytes_per_second,
        "the gradients' arithmetic": (4 if adapters else 6)
        * examples
        * pair_tokens
        * (blocks + head / 2)
        / (SHARE_OF_PEAK * card.flops),
        "the optimizer's reads and writes": 11 * 4 * weights / card.bytes_per_second,  # It makes 11 passes.
    }
