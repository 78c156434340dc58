"""A run's weights on one device, each part loaded when it is first needed."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.errors import UserError
from data_pipeline.packing import TAGS
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.best import choose_step
from mpdl_jax.runs.checkpoints import WEIGHTS, Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.process import use_compilation_cache
from mpdl_jax.settings.loading import CONFIG
from mpdl_jax.training.state import Frozen, put_frozen, state_layout


class NotFiniteError(UserError):
    pass


class Weights:
    def __init__(
        self,
        run: RunFolder,
        compute_type: str | None = None,
        step: int | str | None = None,
        beside: "Weights | None" = None,
    ) -> None:
        """`beside` is a run on the same frozen base, which is then not loaded again."""
        use_compilation_cache()
        machine = run.config.machine
        devices = Devices.of(jax.local_devices()[:1], compute_type or machine.compute_type, machine.use_amx)
        # cuDNN's attention would gain little on scoring's few rows, and would need a trial first.
        self.run = run
        self.devices: Devices = beside.devices if beside else devices.with_plain_attention()
        self._checkpoints, self.step = Checkpoints.of(run.path), choose_step(run, step)
        self.base: Backbone | None = None  # The frozen model under the towers' adapters.
        if run.config.model.adapter_rank:
            self.base = beside.base if beside else put_frozen(run.base().backbone(), self.devices).base
        else:
            self._check_size()
        self._layout = state_layout(run.config, run.architecture, run.tokenizer.template, self.devices)
        self._towers: dict[int, Tower] = {}

    def tower(self, side: int) -> Tower:
        if side not in self._towers:
            stored = self._restore(WEIGHTS[side], self._layout.towers[side])
            self._towers[side] = cast_linears(stored, self.devices.platform.compute_type)
        return self._towers[side]

    def untrained(self, prefix: tuple[int, ...]) -> Tower:
        """The base as a tower, which no tag changes."""
        tags = self.devices.put(np.zeros((TAGS, self.run.architecture.width), np.float32), self.devices.replicated)
        return Tower(self._untrained, tags, None, prefix=prefix)

    @cached_property
    def _untrained(self) -> Backbone | None:
        return self.base or put_frozen(self.run.base().backbone(), self.devices).base

    @cached_property
    def discriminators(self) -> dict[str, Any]:
        """The paper's two."""
        return self._restore("discriminators", self._layout.discriminators)

    @cached_property
    def embeddings(self) -> Float[Array, "vocabulary width"]:
        return (Frozen(self.base, None) if self.base else put_frozen(self.run.embeddings(), self.devices)).embeddings

    def not_finite(self) -> NotFiniteError:
        kind = self.devices.platform.compute_type
        advice = (
            "Its weights are broken. Try an earlier checkpoint with --step, or train anew at a lower rate."
            if kind == "float32"
            else f"They may overflow {kind}. Set machine.compute_type to float32 in {self.run.path / CONFIG}."
        )
        return NotFiniteError(f"At step {self.step}, {self.run.path} gives numbers that are not finite. {advice}")

    def _restore(self, item: str, layout: Any) -> Any:
        return self._checkpoints.restore(self.step, item, layout)

    def _check_size(self) -> None:
        """A forged manifest must not make us allocate far more than the checkpoint holds."""
        files = (self._checkpoints.folder / str(self.step) / WEIGHTS[0]).rglob("*")
        sizes = self.run.architecture
        least = sizes.width * (sizes.vocabulary_size + sizes.layers * (sizes.width + sizes.inner_width))
        if sum(file.stat().st_size for file in files) < least:
            raise UserError(f"{self.run.path} describes a larger model than its checkpoint holds. Copy the run again.")
