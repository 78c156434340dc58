"""Runs one system through the workload. Each function here is called in a process of its own."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokens
from experiments.environment import peak_host_bytes
from experiments.speed.workload import GENERATED_ROWS, Timings, Work
from mpdl_jax.decoding.decoder import Pass, row_keys
from mpdl_jax.method.algorithm import pseudo_losses, pseudo_pairs, supervised_losses
from mpdl_jax.method.mappings import X_TO_S
from mpdl_jax.method.paper import paper_algorithm
from mpdl_jax.method.pieces import PAPER_DISCRIMINATORS, Pairs
from mpdl_jax.models.incremental import Decodable
from mpdl_jax.models.pretrained import load_architecture, load_base_model
from mpdl_jax.models.tensors import to_tensors
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.placement import WIDE
from mpdl_jax.runtime import process
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.runtime.platform import choose_platform
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.training.chains import pass_settings
from mpdl_jax.training.initialization import start_new
from mpdl_jax.training.train_step import Trainer

MATRIX_SIZES = {"cpu": (1024, 2048), "gpu": (4096, 8192), "tpu": (4096, 8192)}
FROZEN = {"training.learning_rate": 1e-30}  # AdamW does all its work, and the weights stay as they are.


class System(NamedTuple):
    update: Callable[[list[Pairs], Any], object]
    decode: Callable[[Work, int], int]  # Both chains; returns the tokens made.
    generate: Callable[[Work], object]


class Ours(NamedTuple):
    timings: Timings
    work: list[Work]
    platform: str
    compute_type: str
    fastest_type: str  # Of this device, which PyTorch gets whatever ours is set to.
    device: str
    late_compiles: int
    template: Template


def run_ours(config: Config, folder: Path, repeats: int) -> Ours:
    """First trains until the freeze ends, since an untrained model never ends its turn and makes no pseudo pairs."""
    process.start()
    compiles: list[float] = []

    def note_compile(event: str, duration_secs: float, **kwargs: object) -> None:
        if event.endswith("backend_compile_duration"):
            compiles.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note_compile)
    trainer = Trainer.of(start_new(config, folder))
    learner, first = trainer.learner, config.method.freeze_steps + 1
    for step in range(1, first):
        jax.block_until_ready(trainer.step(step).outcome)
    for side, tower in enumerate(learner.state.towers):
        _save(tower, folder / f"{side}.safetensors")
    process.release_freed_memory()  # Those copies are no part of training.
    work = [_work(trainer, first + number) for number in range(repeats + 1)]

    def decode(work: Work, number: int) -> int:
        made = pseudo_pairs(learner.algorithm, learner, trainer.batch(first + number)).values()
        return sum(len(text) for pseudo in made for text in (*pseudo.middles, *pseudo.texts))

    def generate(work: Work) -> object:
        sources = learner.decoder.put(work.prompts, GENERATED_ROWS)
        keys, forward = row_keys(0, "benchmark", 0, len(sources.lengths)), learner.state.towers.forward
        return jax.device_get(
            learner.decoder(
                partial(Decodable, base=learner.frozen.base),
                Pass(forward, X_TO_S.tag, sources, keys, config.generation.reply),
            )
        )

    def update(terms: list[Pairs], examples: Any) -> object:
        learner.add_losses({"dia": terms})
        outcome = learner.apply_gradients(0)  # The rate is 0 there, so AdamW does all its work and no weight moves.
        return jax.block_until_ready(
            (outcome, learner.train_discriminators(dict(zip(PAPER_DISCRIMINATORS, examples, strict=True))))
        )

    platform, compute_type = learner.devices.platform.kind, learner.devices.platform.compute_type
    loss = learner.measure({"dia": work[0].supervised + work[0].dual})["dia"]
    system, multiply = (
        System(update, decode, generate),
        jax.jit(partial(jnp.matmul, preferred_element_type=jnp.float32)),
    )
    _time(system, work[:1])
    warm = len(compiles)
    seconds, tokens = _time(system, work[1:], 1)
    late, compile_seconds = len(compiles) - warm, sum(compiles)
    stats = jax.local_devices()[0].memory_stats()
    peak = stats["peak_bytes_in_use"] if stats else peak_host_bytes()
    rate = _matrix_rate(
        platform,
        lambda n: jax.random.normal(jax.random.key(0), (n, n), compute_type),
        lambda a: multiply(a, a).block_until_ready(),
    )
    timings = Timings(seconds, tokens, loss, compile_seconds, rate * learner.devices.count, peak)
    return Ours(
        timings,
        work,
        platform,
        compute_type,
        choose_platform(jax.devices()[0]).compute_type,
        f"{learner.devices.count} × {jax.devices()[0].device_kind}",
        late,
        trainer.tokenizer.template,
    )


def run_torch(config: Config, folder: Path, ours: Ours, tuning: dict[str, Any] | None) -> Timings:
    import torch

    from experiments.speed.torch_baselines import Plain, Tuned, TunedForGpu

    if tuning and load_architecture(config.model.base).width < WIDE:  # Or its heap would grow past 20 GB.
        process.use_one_arena()
        process.keep_freed_memory()  # It helps PyTorch as it helps us.
    torch.manual_seed(0)
    base = load_base_model(config.model.base, config.model.system_prompt)
    trained = [load_file(folder / f"{side}.safetensors") for side in range(2)]
    arguments: Any = (base, trained, with_overrides(config, FROZEN), ours.platform, ours.fastest_type)
    tuned = TunedForGpu if ours.platform == "gpu" else Tuned
    baseline, chains = tuned(*arguments, **tuning) if tuning else Plain(*arguments), paper_algorithm(config).chains
    del base, trained, arguments

    def decode(work: Work, _: int) -> int:
        made = 0
        for side, (chain, texts) in enumerate((("x", work.style_sentences), ("y", work.contexts))):
            for mapping in chains[chain].passes:
                settings = pass_settings(config.method, mapping)
                texts = baseline.decode(mapping, texts, settings) if texts else []
                made += sum(min(len(text), config.data.max_tokens) for text in texts)
                texts = [text for text in texts if 0 < len(text) <= config.data.max_tokens]
            if texts:
                baseline.discriminate(side, texts).sigmoid().tolist()
        return made

    baseline.smoothing = 0.0
    loss = baseline.loss(ours.work[0].supervised + ours.work[0].dual)
    baseline.smoothing = config.training.label_smoothing
    system = System(
        baseline.update, decode, lambda work: baseline.decode(X_TO_S, work.prompts, config.generation.reply)
    )
    began = time.perf_counter()
    _time(system, ours.work[:1])
    first_pass = time.perf_counter() - began
    seconds, tokens = _time(system, ours.work[1:], 1)
    later_pass = sum(np.mean(seconds[task]) for task in ("supervised_step", "dual_step", "generation"))
    peak = torch.cuda.max_memory_allocated() if ours.platform == "gpu" else peak_host_bytes()
    kind = getattr(torch, ours.fastest_type)
    rate = _matrix_rate(
        ours.platform, lambda n: torch.randn(n, n, dtype=kind, device=baseline.device), lambda a: (a @ a)[0, 0].item()
    )
    return Timings(seconds, tokens, loss, max(float(first_pass - later_pass), 0.0), rate, peak)


def _save(tower: Tower, path: Path) -> None:
    arrays = named_arrays(tower) if tower.adapters else to_tensors(tower.backbone) | {"tags": tower.tags[...]}
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)


def _work(trainer: Trainer, step: int) -> Work:
    algorithm, batch, contexts = trainer.learner.algorithm, trainer.batch(step), trainer.styles[0].data.train.contexts
    made = pseudo_pairs(algorithm, trainer.learner, batch)
    losses = supervised_losses(algorithm, batch, True) | pseudo_losses(algorithm, batch, made)
    prompts = contexts.take(np.random.default_rng(step).integers(len(contexts), size=GENERATED_ROWS))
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
        style_examples: tuple[Sequence[Tokens], ...] = (work.style_sentences, work.replies)
        timed("supervised_step", system.update, work.supervised, (((), ()), style_examples))
        tokens += timed("decode", system.decode, work, number)
        timed(
            "update",
            system.update,
            work.supervised + work.dual,
            ((work.contexts, work.dual[0].sources), style_examples),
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
