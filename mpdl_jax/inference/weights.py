"""A run's weights on one device, each part loaded when it is first needed."""

from functools import cached_property
from typing import Any

import jax
from jaxtyping import Array, Float

from data_pipeline.errors import UserError
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.tensors import blank_backbone
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.best import choose_step
from mpdl_jax.runs.checkpoints import WEIGHTS, Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runs.state import Frozen, initial_weights, put_frozen
from mpdl_jax.runtime.devices import Devices, layout
from mpdl_jax.runtime.process import use_compilation_cache
from mpdl_jax.settings.loading import CONFIG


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
            self.base = beside.base if beside else put_frozen(run.base(), self.devices).base
        else:
            self._check_size()
        blank = initial_weights(run.config, blank_backbone(run.architecture), run.tokenizer.template)
        self._tower_layouts, self._discriminator_layouts = layout(blank, self.devices.replicated)
        self._towers: dict[int, Tower] = {}

    def tower(self, side: int) -> Tower:
        if side not in self._towers:
            stored = self._restore(WEIGHTS[side], self._tower_layouts[side])
            self._towers[side] = cast_linears(stored, self.devices.platform.compute_type)
        return self._towers[side]

    @cached_property
    def discriminators(self) -> dict[str, Any]:
        """The paper's two."""
        return self._restore("discriminators", self._discriminator_layouts)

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

    def _restore(self, item: str, shapes: Any) -> Any:
        return self._checkpoints.restore(self.step, item, shapes)

    def _check_size(self) -> None:
        """A forged manifest must not make us allocate far more than the checkpoint holds."""
        files = (self._checkpoints.folder / str(self.step) / WEIGHTS[0]).rglob("*")
        sizes = self.run.architecture
        least = sizes.width * (sizes.vocabulary_size + sizes.layers * (sizes.width + sizes.inner_width))
        if sum(file.stat().st_size for file in files) < least:
            raise UserError(f"{self.run.path} describes a larger model than its checkpoint holds. Copy the run again.")
