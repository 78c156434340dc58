"""The checks. Each returns what it found, or raises what went wrong."""

import secrets
import shutil
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from data_pipeline.corpora import locate
from data_pipeline.storage import cache_folder
from data_pipeline.template import Template
from mpdl_jax.inference.model import Model
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method.mappings import X_TO_Y, Y_TO_X
from mpdl_jax.models.families.gpt2 import GPT2Architecture
from mpdl_jax.models.pretrained.random_weights import write_random_model
from mpdl_jax.runs.folder import METRICS, RunFolder
from mpdl_jax.runtime.devices import AXIS, BY_ROWS, Devices
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.terminal import silenced
from mpdl_jax.training.kernels import fused_attention_failure
from mpdl_jax.training.loop import train

# GPT-2's head size, and a vocabulary that needs padding and is large enough for the top-k in blocks.
SIZES = GPT2Architecture(n_layer=2, n_embd=128, n_head=2, vocab_size=6001, n_positions=64)
FREEZE_STEPS, FIRST_STEPS, STEPS = 24, 30, 36
SETTINGS = {
    "name": "check",
    "model.attention_dropout": 0.0,  # So that cuDNN's attention is tried.
    "data.transfer": "sample",
    "data.max_tokens": 15,
    "data.validation_size": 16,
    "method.freeze_steps": FREEZE_STEPS,
    "method.dual_ramp_steps": 0,
    "training.steps": FIRST_STEPS,
    "training.batch_size": 8,
    "training.learning_rate": 3e-3,
    "training.warmup_steps": 4,
    "training.tag_rate_factor": 1,
    "machine.micro_batch_tokens": 64,
}
LOSS_TOLERANCE = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 2e-2}  # A GPU's float32 products round to TF32.
SUMMED_NUMBERS = 2**22


class Failed(Exception):
    pass


class Checks:
    def __init__(self) -> None:
        self.config, self.facts = with_overrides(Config(), SETTINGS), dict[str, Any]()
        self.folder = Path()
        self.cleanup = ExitStack()

    def devices(self) -> str:
        self.mesh = Devices.of(jax.devices())
        if failure := fused_attention_failure(self.mesh.platform, self.config, SIZES, Template.plain(0)):
            self.mesh, attention = self.mesh.with_plain_attention(), f"plain attention, since cuDNN's fails ({failure})"
        elif self.mesh.platform.fused_attention:
            attention = "cuDNN's attention in runs with model.attention_dropout=0, and plain attention in others"
        else:
            attention = "plain attention"
        platform, kind, limit = self.mesh.platform, jax.devices()[0].device_kind, self.mesh.memory_limit()
        self.facts["devices"] = {
            "kind": kind,
            "count": self.mesh.count,
            "processes": jax.process_count(),
            "memory_gib": limit and round(limit / 2**30, 1),
            "driver": " ".join(jax.local_devices()[0].client.platform_version.split()),
        }
        self.facts["platform"] = {key: None if value == np.inf else value for key, value in asdict(platform).items()}
        return f"{self.mesh.count} × {kind}, {platform.compute_type}, {attention}"

    def collectives(self) -> str:
        count, mesh = self.mesh.count, self.mesh

        def exchange(own: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.lax.psum(own, AXIS), jax.lax.all_gather(own[:, 0], AXIS, axis=1)

        program = jax.jit(mesh.shard_map(exchange, BY_ROWS))
        numbers = mesh.put_local(np.repeat(np.array(mesh.local, np.float32)[:, None] + 1, SUMMED_NUMBERS, 1))
        jax.block_until_ready(program(numbers))
        began = time.perf_counter()
        sums, gathered = jax.block_until_ready(program(numbers))
        seconds = time.perf_counter() - began
        if not all((np.asarray(part.data) == count * (count + 1) / 2).all() for part in sums.addressable_shards):
            raise Failed("a sum over the devices is wrong")
        if not all((np.asarray(part.data) == np.arange(count) + 1).all() for part in gathered.addressable_shards):
            raise Failed("the devices' numbers were gathered wrongly")
        if count == 1:
            return "there is one device, so nothing was exchanged"
        return f"{4 * SUMMED_NUMBERS // 2**20} MiB summed over {count} devices in {1000 * seconds:.1f} ms"

    def files(self) -> str:
        name = multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31)))
        self.folder = cache_folder("check") / f"{int(name):x}"
        paths = {"model.base": "model", "data.dialogue": "dialogue.tsv", "machine.out": "run"}
        self.config = with_overrides(self.config, {key: str(self.folder / path) for key, path in paths.items()})
        if jax.process_index() == 0:
            self.folder.mkdir()
            self.cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            pairs = locate(["sample"], "transfer", self.folder).read().records
            (self.folder / "dialogue.tsv").write_text("".join(f"{s1}\t{s0}\n" for s0, s1 in pairs), encoding="utf-8")
            write_random_model(self.folder / "model", SIZES, (text for pair in pairs for text in pair))
        multihost_utils.sync_global_devices("check")
        seen = multihost_utils.process_allgather(np.array((self.folder / "model").is_dir()))
        if not seen.all():
            raise Failed(f"process {seen.argmin()} does not see {self.folder}")
        return f"every process sees {self.folder.parent}"

    def training(self) -> str:
        log = self._train(FIRST_STEPS)
        first, last = log[0]["loss_dia"], log[-1]["loss_dia"]
        if None in (first, last) or not last < 0.9 * first:
            raise Failed(f"the loss went from {first} to {last}")
        return f"{FIRST_STEPS} steps through both stages, in which the loss fell from {first:.2f} to {last:.2f}"

    def resuming(self) -> str:
        before = list(self._run().log(METRICS))
        log = self._train(STEPS)
        if log[:FIRST_STEPS] != before or len(log) != STEPS:
            raise Failed("the run did not go on from its checkpoint")
        was, now = before[-1]["validation_dia"], log[-1]["validation_dia"]
        if None in (was, now) or not now < 1.1 * was:
            raise Failed(f"the validation loss went from {was} to {now}")
        stages = {"supervised": log[1:FREEZE_STEPS], "dual": log[FREEZE_STEPS + 1 : FIRST_STEPS]}
        seconds = {stage: float(np.median([row["seconds"] for row in rows])) for stage, rows in stages.items()}
        self.facts["step_seconds"] = seconds
        return f"saved at step {FIRST_STEPS}, and went on to step {STEPS}"

    def precision(self) -> str:
        """Against the saved weights in float32, on one device, with plain kernels and another packing."""
        run, compute_type = self._run(), self.mesh.platform.compute_type
        held_out, probe = run.data().validation, Probe(Weights(run, "float32"))
        x, y = (sentences.take(np.arange(len(sentences))) for sentences in (held_out.contexts, held_out.replies))
        with jax.default_matmul_precision("highest"):
            expected = sum(
                probe.nll(mapping, sources, targets).sum() / sum(len(target) + 1 for target in targets)
                for mapping, sources, targets in ((X_TO_Y, x, y), (Y_TO_X, y, x))
            )
        found = list(run.log(METRICS))[-1]["validation_dia"]
        message = f"the validation loss is {found:.4f} as trained in {compute_type}, and {expected:.4f} in float32"
        if not abs(found - expected) <= LOSS_TOLERANCE[compute_type] * expected:
            raise Failed(message)
        return message

    def generation(self) -> str:
        model, contexts = Model(self._run()), ["How are you?", "What time is it?", "Thank you.", "See you soon."]
        replies = model.reply(contexts)
        began = time.perf_counter()
        again = model.reply(contexts)
        seconds = time.perf_counter() - began
        if not any(replies) or replies != again:
            raise Failed("the replies are empty, or the same seed gave two different sets")
        return f"{len(replies)} replies in {1000 * seconds:.0f} ms, the same for the same seed"

    def _train(self, steps: int) -> list[dict[str, Any]]:
        with silenced():  # A random model's replies, and the warnings about them, would only alarm.
            train(with_overrides(self.config, {"training.steps": steps}))
        multihost_utils.sync_global_devices("check")
        return list(self._run().log(METRICS))

    def _run(self) -> RunFolder:
        return RunFolder.open(self.folder / "run")
