"""The commands that use a trained run, each timed from its start to its exit, with its peak memory."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from experiments.environment import RSS_BYTES, child_environment
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.platform import cpu_compute_type

MPDL = ("-m", "mpdl_jax")


def time_commands(
    run: Path,
    many: Annotated[int, Option(min=2, max=600, help="Texts in the large input. The small one has one.")] = 128,
) -> None:
    """Time generate, rewrite, evaluate and export on a copy of a run, the first two beside transformers."""
    most = RunFolder.open(run).config.data.max_tokens
    texts = list(dict.fromkeys(context for context, _ in locate(["sample"], "dialogue", Path()).read().records))
    with tempfile.TemporaryDirectory() as folder:
        scratch, rows = Path(folder), []
        copy = shutil.copytree(run, scratch / "run")
        environment = child_environment() | {"JAX_COMPILATION_CACHE_DIR": str(scratch / "xla")}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"

        def timed(*arguments: object) -> list[str]:
            return seconds_and_gigabytes([sys.executable, *map(str, arguments)], environment)

        for command, export in (("generate", ()), ("rewrite", ("--rewrite",))):
            exported = timed(*MPDL, "export", copy, scratch / command, *export)
            rows += [["export", "", *exported]] * (not export)
            for count in (1, many):
                (scratch / "texts.txt").write_text("\n".join(texts[:count]), encoding="utf-8")
                ours = (*MPDL, command, copy, "--input", scratch / "texts.txt", "--greedy", "--max-tokens", most)
                plain = ("-m", "experiments.speed.plain_generate", scratch / command, cpu_compute_type())
                first, again = timed(*ours), timed(*ours)
                rows.append([f"{command}, {count}", first[0], *again, *timed(*plain, scratch / "texts.txt", most)])
        rows.append(["export as GGUF", "", *timed(*MPDL, "export", copy, scratch / "model.gguf")])
        for count in (8, many // 2):
            limits = [f"--set=evaluation.{key}={count}" for key in ("max_contexts", "max_rewrites")]
            rows.append([f"evaluate, {count}", "", *timed(*MPDL, "evaluate", copy, *limits)])
    header = ["command, texts", "with no cache, s", "s", "GB", "transformers, s", "transformers, GB"]
    print_table(Table("Whole commands", header, [row + [""] * (len(header) - len(row)) for row in rows]))


def seconds_and_gigabytes(command: list[str], environment: dict[str, str]) -> list[str]:
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        said = process.stderr.read().decode(errors="replace") if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise UserError(f"{' '.join(command)} failed:\n{said[-1000:]}")
    return [f"{time.perf_counter() - began:.1f}", f"{usage.ru_maxrss * RSS_BYTES / 1e9:.1f}"]
