"""The benchmark of training: its options, its checks and its table."""

import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from typer import Option

from data_pipeline.errors import UserError
from experiments.environment import child_environment
from experiments.speed.host import narrowed, time_host
from experiments.speed.systems import Ours, run_ours, run_torch
from experiments.speed.workload import SIZES, Timings, useful_flops, write_random_base
from mpdl_jax import load_config
from mpdl_jax.cli.options import Assignments, Json
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.models.pretrained import load_architecture
from mpdl_jax.runs.folder import METRICS
from mpdl_jax.settings.config import Config, Generation
from mpdl_jax.settings.loading import parse_assignments, to_yaml
from mpdl_jax.terminal import err, out, warn

T = TypeVar("T")
TASKS = {
    "supervised_step": "supervised step",
    "decode": "pseudo-pair decoding",
    "update": "dual update",
    "dual_step": "whole dual step",
    "generation": "64 replies",
}
HOST_WORK = {
    "host_wait_ms": "what the devices wait for",
    "host_wait_at_most_ms": "the same, if their gradients hid none of it",
    "host_ms": "all of it",
}
LOSS_TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
LIKE_AMOUNTS = 0.25


def time_training(
    base_model: Annotated[str, Option(metavar="NAME_OR_DIR", help="Any supported model.")] = "distilbert/distilgpt2",
    random_weights: Annotated[
        str | None, Option(metavar="SIZE", help=f"Offline, on a model of this size: {', '.join(SIZES)}.")
    ] = None,
    data_dir: Annotated[
        Path, Option(envvar="MPDL_DATA_DIR", help="Without Shakespeare in it, the sample is used.")
    ] = Path("data"),
    batch_size: Annotated[int, Option(min=1, help="The paper's b.")] = 16,
    repeats: Annotated[int, Option(min=1, help="Timed steps.")] = 3,
    warm_steps: Annotated[int, Option(min=0, help="Training before the timing, so that turns end.")] = 20,
    tuned_tokens: Annotated[int | None, Option(min=1, help="The tuned baseline's micro-batch.")] = None,
    tuned_compile: Annotated[bool, Option(help="Let the tuned baseline use torch.compile.")] = True,
    plain: Annotated[bool, Option(help="Time the plain baseline too, which takes the longest.")] = True,
    only_ours: Annotated[bool, Option("--only-ours", help="Leave PyTorch out, as on a TPU.")] = False,
    host: Annotated[bool, Option("--host", help="Time only the host work of an accelerator's dual step.")] = False,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Time mpdl-jax against plain and tuned PyTorch, on the same sentences, weights and dropout."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "xla")  # So that compile time is measured cold.
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
        if random_weights and random_weights not in SIZES:
            raise UserError(f"--random-weights takes one of {', '.join(SIZES)}.")
        if random_weights or host:
            sizes = SIZES[random_weights] if random_weights else load_architecture(base_model)
            write_random_base(folder / "model", narrowed(sizes) if host else sizes)
        corpus = "shakespeare" if (data_dir / "shakespeare").is_dir() else "sample"
        settings: dict[str, Any] = {
            "model.base": str(folder / "model") if random_weights or host else base_model,
            "machine.data_dir": str(data_dir),
        }
        settings |= {
            "data.transfer": corpus,
            "data.test": None,
            "method.freeze_steps": warm_steps,
            "training.batch_size": batch_size,
        }
        config = load_config(
            "shakespeare",
            settings
            | {"training.warmup_steps": 0, "training.learning_rate": 3e-4}
            | {"generation": Generation().model_dump()}  # Plain sampling, whatever the preset prefers.
            | parse_assignments(assignments or ()),
        )

        if host:
            _print_host(_alone("the host", time_host, config, folder, repeats) | {"batch_size": batch_size}, as_json)
            return
        ours = _alone("mpdl-jax", run_ours, config, folder, repeats)
        systems = {"ours": ours.timings}
        if not only_ours:
            tuning = {
                "micro_batch_tokens": tuned_tokens or (512 if ours.platform == "cpu" else 8192),
                "compiled": tuned_compile,
            }
            if plain:
                systems["plain"] = _alone("plain PyTorch", run_torch, config, folder, ours, None)
            systems["tuned"] = _alone("tuned PyTorch", run_torch, config, folder, ours, tuning)
        results = _results(config, ours, systems) | {
            "seconds_to_first_step": round(_seconds_to_first_step(config, folder), 1)
        }
    results |= {
        "model": f"random {random_weights}" if random_weights else base_model,
        "corpus": f"chitchat and {corpus}",
        "batch_size": batch_size,
    }
    out.print(json.dumps(results, indent=1)) if as_json else _print(results)


def check_same_work(systems: dict[str, Timings], compute_type: str) -> None:
    ours = systems["ours"]
    for name, baseline in systems.items():
        if not abs(baseline.loss - ours.loss) <= LOSS_TOLERANCE[compute_type] * abs(ours.loss):
            raise RuntimeError(
                f"The {name} loss is {baseline.loss} and ours is {ours.loss}, so the times cannot be compared."
            )
        if abs(baseline.decoded_tokens - ours.decoded_tokens) > LIKE_AMOUNTS * ours.decoded_tokens:
            warn(
                f"{name} decoded {baseline.decoded_tokens} tokens and we {ours.decoded_tokens}. "
                "Raise --repeats before comparing."
            )


def _alone(name: str, function: Callable[..., T], *arguments: Any) -> T:
    """A fresh process has its own peak memory, and leaves the device free for the next."""
    err.print(f"Timing {name}.")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise UserError(f"{name} was killed, perhaps for memory. Lower --batch-size or --tuned-tokens.") from None


def _results(config: Config, ours: Ours, systems: dict[str, Timings]) -> dict[str, Any]:
    check_same_work(systems, max(ours.compute_type, ours.fastest_type, key=lambda kind: LOSS_TOLERANCE[kind]))
    sizes = load_architecture(config.model.base)
    flops = np.mean(
        [
            useful_flops(work.supervised + work.dual, sizes, ours.template, bool(config.model.adapter_rank))
            for work in ours.work[1:]
        ]
    )
    peak = max(system.matrix_flops for system in systems.values())
    means = {name: {task: float(np.mean(system.seconds[task])) for task in TASKS} for name, system in systems.items()}
    results: dict[str, Any] = {
        f"{task}_vs_{name}": round(means[name][task] / means["ours"][task], 2)
        for name in list(systems)[1:]
        for task in TASKS
    }
    results["update_share_of_peak"] = round(flops / means["ours"]["update"] / peak, 3)
    results["systems"] = {
        name: {
            "seconds": {task: round(value, 4) for task, value in means[name].items()},
            "compile_seconds": round(system.first_pass_seconds, 1),
            "peak_gigabytes": round(system.peak_bytes / 1e9, 2),
            "useful_gigaflops": round(flops / means[name]["update"] / 1e9, 1),
            "matrix_gigaflops": round(system.matrix_flops / 1e9, 1),
            "decoded_tokens": system.decoded_tokens,
            "loss": round(system.loss, 5),
        }
        for name, system in systems.items()
    }
    hardware = f"{ours.device}, {os.cpu_count()} cores, {platform.machine()}, {ours.compute_type}"
    hardware += f", PyTorch in {ours.fastest_type}" * (len(systems) > 1)
    return results | {"compiles_after_first_dual_step": ours.late_compiles, "hardware": hardware}


def _seconds_to_first_step(config: Config, folder: Path) -> float:
    """Of `mpdl train`, whose programs are in the compilation cache by now."""
    (folder / "config.yaml").write_text(to_yaml(config))
    command = [
        sys.executable,
        "-P",
        "-m",
        "mpdl_jax",
        "train",
        str(folder / "config.yaml"),
        "--no-eval",
        "--out",
        str(folder / "run"),
    ]
    log, began = folder / "run" / METRICS, time.perf_counter()
    with subprocess.Popen(command, env=child_environment(), stderr=subprocess.PIPE, text=True) as process:
        while not (log.is_file() and log.stat().st_size):
            if process.poll() is not None:
                raise RuntimeError(process.communicate()[1])
            time.sleep(0.05)
        process.kill()
        return time.perf_counter() - began


def _print_host(results: dict[str, Any], as_json: bool) -> None:
    title = f"The host's work in a dual step, b = {results['batch_size']}, {results['devices']} device(s)"
    rows = [[label, str(results[key])] for key, label in HOST_WORK.items()]
    out.print(json.dumps(results, indent=1)) if as_json else print_table(Table(title, ["", "ms"], rows))


def _print(results: dict[str, Any]) -> None:
    systems = results["systems"]
    baselines = list(systems)[1:]
    rows = [
        [
            f"{label}, s",
            *(f"{system['seconds'][task]:.3f}" for system in systems.values()),
            *(f"{results[f'{task}_vs_{name}']:.2f}×" for name in baselines),
        ]
        for task, label in TASKS.items()
    ]
    rows += [
        [key.replace("_", " "), *(str(system[key]) for system in systems.values())] for key in list(systems["ours"])[1:]
    ]
    title = f"{results['model']}, {results['corpus']}, b = {results['batch_size']}, {results['hardware']}"
    print_table(Table(title, ["", *systems, *(f"vs {name}" for name in baselines)], rows))
    out.print(f"The update does useful work at {results['update_share_of_peak']:.0%} of the best matrix-product rate.")
    out.print(f"Useful FLOPs: {useful_flops.__doc__}")
    out.print(f"Compiles after the first dual step: {results['compiles_after_first_dual_step']}.")
    out.print(f"A repeated run logs its first step after {results['seconds_to_first_step']} s.")
