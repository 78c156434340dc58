"""Runs one system through the workload. Each function here is called in a process of its own."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from data_pipeline.tokenizer import Tokens
from experiments.environment import peak_host_bytes
from experiments.speed.workload import GENERATED_ROWS, Timings, Work
from mpdl_jax.decoding.decoder import Pass, row_keys
from mpdl_jax.inference.export import gpt2_tensors
from mpdl_jax.method.algorithm import Algorithm
from mpdl_jax.method.mappings import REPLY, X_TO_S
from mpdl_jax.method.terms import NLL
from mpdl_jax.models.discriminators import Discriminators
from mpdl_jax.models.pretrained import BaseModel, load_architecture, load_tokenizer
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime import process
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.training.pseudo import DUAL_CHAINS, queue_chains
from mpdl_jax.training.start import build_algorithm, start_new

MATRIX_SIZES = {"cpu": (1024, 2048), "gpu": (4096, 8192), "tpu": (4096, 8192)}
FROZEN = {"training.learning_rate": 1e-30}  # AdamW does all its work, and the weights stay as they are.


class System(NamedTuple):
    update: Callable[[list[NLL], Any], object]
    decode: Callable[[Work, int], int]  # Both chains; returns the tokens made.
    generate: Callable[[Work], object]


class Ours(NamedTuple):
    timings: Timings
    work: list[Work]
    platform: str
    compute_type: str
    device: str
    late_compiles: int


def run_ours(config: Config, folder: Path, repeats: int) -> Ours:
    """First trains until the freeze ends, since an untrained model never ends its turn and makes no pseudo pairs."""
    process.start()
    compiles: list[float] = []

    def note_compile(event: str, duration_secs: float, **kwargs: object) -> None:
        if event.endswith("backend_compile_duration"):
            compiles.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note_compile)
    algorithm = build_algorithm(start_new(config, folder))
    engine, first = algorithm.engine, config.method.freeze_steps + 1
    for step in range(1, first):
        jax.block_until_ready(algorithm.step(step).outcome)
    engine.config = with_overrides(config, FROZEN)
    for side, tower in enumerate(engine.state.towers):
        _save(tower, folder / f"{side}.safetensors")
    process.release_freed_memory()  # Those copies are no part of training.
    work = [_work(algorithm, first + number) for number in range(repeats + 1)]

    def decode(work: Work, number: int) -> int:
        made = queue_chains(engine, {"x": work.style_sentences, "y": work.contexts}, first + number).read().values()
        return sum(len(text) for pseudo in made for text in (*pseudo.middles, *pseudo.texts))

    def generate(work: Work) -> object:
        sources = engine.decoder.put(work.prompts, GENERATED_ROWS)
        keys, forward = row_keys(0, "benchmark", 0, len(sources.lengths)), engine.state.towers.forward
        return jax.device_get(engine.decoder(Pass(forward, X_TO_S, sources, keys, config.generation.reply)))

    def update(terms: list[NLL], lessons: Any) -> object:
        return jax.block_until_ready(engine.update({"dia": terms}, Discriminators(*lessons), first))

    platform, compute_type = engine.devices.platform.kind, engine.devices.platform.compute_type
    loss = float(engine.measure({"dia": work[0].supervised + work[0].dual}).sum())
    system, multiply = System(update, decode, generate), jax.jit(jnp.matmul)
    _time(system, work[:1])
    warm = len(compiles)
    seconds, tokens = _time(system, work[1:], 1)
    late, compile_seconds = len(compiles) - warm, sum(compiles)
    stats = jax.local_devices()[0].memory_stats()
    peak = stats["peak_bytes_in_use"] if stats else peak_host_bytes()
    rate = _matrix_rate(
        platform, lambda n: jnp.ones((n, n), compute_type), lambda a: multiply(a, a).block_until_ready()
    )
    timings = Timings(seconds, tokens, loss, compile_seconds, rate * engine.devices.count, peak)
    return Ours(timings, work, platform, compute_type, f"{engine.devices.count} × {jax.devices()[0].device_kind}", late)


def run_torch(config: Config, folder: Path, ours: Ours, tuning: dict[str, Any] | None) -> Timings:
    import torch

    from experiments.speed.torch_baselines import Plain, Tuned

    if tuning:
        process.use_one_arena()
        process.keep_freed_memory()  # It helps PyTorch as it helps us.
    torch.manual_seed(0)
    base = BaseModel(load_architecture(config.model.base), load_tokenizer(config.model.base), {})
    bases = [replace(base, tensors=load_file(folder / f"{side}.safetensors")) for side in range(2)]
    arguments = (bases, with_overrides(config, FROZEN), ours.platform, ours.compute_type)
    rival = Tuned(*arguments, **tuning) if tuning else Plain(*arguments)
    bases.clear()

    def decode(work: Work, _: int) -> int:
        made = 0
        for side, (chain, texts) in enumerate((("x", work.style_sentences), ("y", work.contexts))):
            for mapping in DUAL_CHAINS["multi_pass"][chain]:
                settings = config.method.reply_pass if mapping.operation == REPLY else config.method.rewrite_pass
                texts = rival.decode(mapping, texts, settings) if texts else []
                made += sum(min(len(text), config.data.max_tokens) for text in texts)
                texts = [text for text in texts if 0 < len(text) <= config.data.max_tokens]
            if texts:
                rival.discriminate(side, texts).sigmoid().tolist()
        return made

    rival.smoothing = 0.0
    loss = rival.loss(ours.work[0].supervised + ours.work[0].dual)
    rival.smoothing = config.training.label_smoothing
    system = System(rival.update, decode, lambda work: rival.decode(X_TO_S, work.prompts, config.generation.reply))
    began = time.perf_counter()
    _time(system, ours.work[:1])
    first_pass = time.perf_counter() - began
    seconds, tokens = _time(system, ours.work[1:], 1)
    later_pass = sum(np.mean(seconds[task]) for task in ("supervised_step", "dual_step", "generation"))
    peak = torch.cuda.max_memory_allocated() if ours.platform == "gpu" else peak_host_bytes()
    kind = getattr(torch, ours.compute_type)
    rate = _matrix_rate(
        ours.platform, lambda n: torch.ones(n, n, dtype=kind, device=rival.device), lambda a: (a @ a)[0, 0].item()
    )
    return Timings(seconds, tokens, loss, max(float(first_pass - later_pass), 0.0), rate, peak)


def _save(tower: Tower, path: Path) -> None:
    tensors = {name.removeprefix("transformer."): t for name, t in gpt2_tensors(tower, (0, 0, 0, 0)).items()}
    save_file(tensors | {"tags": np.asarray(tower.tags[...])}, path)


def _work(algorithm: Algorithm, step: int) -> Work:
    batch = algorithm.sample(step)
    losses = algorithm.losses(batch, algorithm.queue_chains(batch, step).read(), step)
    prompts = algorithm.corpora.contexts.take(
        np.random.default_rng(step).integers(len(algorithm.corpora.contexts), size=GENERATED_ROWS)
    )
    return Work(
        losses["dia"] + losses["tra"], losses["dual_1"] + losses["dual_2"], batch.s_sty, batch.x_fresh, batch.y, prompts
    )


def _time(system: System, steps: Sequence[Work], first_number: int = 0) -> tuple[dict[str, list[float]], int]:
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(task: str, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        seconds[task].append(time.perf_counter() - began)
        return result

    tokens = 0
    for number, work in enumerate(steps, first_number):
        style_lesson: tuple[Sequence[Tokens], ...] = (work.style_sentences, work.replies)
        timed("supervised_step", system.update, work.supervised, (((), ()), style_lesson))
        tokens += timed("decode", system.decode, work, number)
        timed(
            "update", system.update, work.supervised + work.dual, ((work.contexts, work.dual[0].sources), style_lesson)
        )
        seconds["dual_step"].append(seconds["decode"][-1] + seconds["update"][-1])
        timed("generation", system.generate, work)
    return dict(seconds), tokens


def _matrix_rate(platform: str, make: Callable[[int], Any], square: Callable[[Any], object]) -> float:
    """The best FLOP/s of any one product."""
    best = 0.0
    for size in MATRIX_SIZES[platform]:
        matrix = make(size)
        for _ in range(6):
            began = time.perf_counter()
            square(matrix)
            best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best
