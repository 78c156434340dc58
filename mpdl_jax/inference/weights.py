"""A run's weights on one device, each part loaded when it is first needed."""

from functools import cached_property
from typing import Any

import jax
from jaxtyping import Array, Float

from data_pipeline.errors import UserError
from mpdl_jax.models.discriminators import Discriminator, Discriminators
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.checkpoints import WEIGHTS, Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.process import use_compilation_cache
from mpdl_jax.training.state import state_layout


class Weights:
    def __init__(self, run: RunFolder, compute_type: str = "auto") -> None:
        use_compilation_cache()
        # cuDNN's attention would gain little on scoring's few rows, and would need a trial first.
        self.run, self.devices = run, Devices.of(jax.local_devices()[:1], compute_type).with_plain_attention()
        self._checkpoints = Checkpoints(run.path / "checkpoints")
        step = self._checkpoints.newest_whole(WEIGHTS)
        if step is None:
            raise UserError(f"{run.path} has no checkpoint yet. Let `mpdl train` run until it has saved one.")
        self.step = step
        self._check_size()
        self._layout = state_layout(run.config, run.architecture, self.devices)
        self._towers: dict[int, Tower] = {}

    def tower(self, side: int) -> Tower:
        if side not in self._towers:
            stored = self._restore(WEIGHTS[side], self._layout.towers[side])
            self._towers[side] = cast_linears(stored, self.devices.platform.compute_type)
        return self._towers[side]

    @cached_property
    def discriminators(self) -> Discriminators[Discriminator]:
        return self._restore("discriminators", self._layout.discriminators)

    @cached_property
    def embeddings(self) -> Float[Array, "vocabulary width"]:
        return self.devices.put(self.run.embeddings(), self.devices.replicated)  # type: ignore[return-value]

    def _restore(self, item: str, layout: Any) -> Any:
        return self._checkpoints.restore(self.step, item, layout)

    def _check_size(self) -> None:
        """A forged manifest must not make us allocate far more than the checkpoint holds."""
        files = (self._checkpoints.folder / str(self.step) / WEIGHTS[0]).rglob("*")
        sizes = self.run.architecture
        least = sizes.width * (
            sizes.vocabulary_size + sizes.positions + sizes.layers * (sizes.width + sizes.inner_width)
        )
        if sum(file.stat().st_size for file in files) < least:
            raise UserError(f"{self.run.path} describes a larger model than its checkpoint holds. Copy the run again.")
