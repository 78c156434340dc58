"""A run's weights on their devices, each part loaded when it is first needed."""

from collections.abc import Callable
from copy import copy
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
from mpdl_jax.runs.placement import Placement, place
from mpdl_jax.runs.state import Frozen, initial_weights, put_base
from mpdl_jax.runtime.devices import Devices, layout
from mpdl_jax.runtime.process import use_compilation_cache
from mpdl_jax.settings.loading import CONFIG, with_overrides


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
        self.run = run
        self._loaded: dict[str, Any] = {}  # All views share it.
        self._checkpoints, self.step = Checkpoints.of(run.path), choose_step(run, step)
        check_size(run, self.step)
        self.devices, self.bits = placement_of(run, compute_type)
        self.base: Backbone | None = None  # The frozen model under the towers' adapters.
        if run.config.model.adapter_rank:
            self.base = self._once("base", lambda: beside.base) if beside else self.plain_base
        blank = initial_weights(run.config, blank_backbone(run.architecture), run.tokenizer.template)
        self._tower_layouts, self._discriminator_layouts = layout(blank, self.devices.replicated)

    def of(self, view: RunFolder) -> "Weights":
        """The same weights, for another style's view of the run."""
        (shared := copy(self)).run = view
        return shared

    @property
    def plain_base(self) -> Backbone:
        """As it was before training."""
        return self._once("base", lambda: put_base(self.run.base(), self.bits, self.devices))

    def tower(self, side: int) -> Tower:
        item, kind = WEIGHTS[side], self.devices.platform.compute_type
        return self._once(item, lambda: cast_linears(self._restore(item, self._tower_layouts[side]), kind, frozen=True))

    @property
    def discriminators(self) -> dict[str, Any]:
        """D_x, and each target style's D_ỹ."""
        return self._once("discriminators", lambda: self._restore("discriminators", self._discriminator_layouts))

    @property
    def embeddings(self) -> Float[Array, "vocabulary width"]:
        if self.base:
            return Frozen(self.base, None).embeddings
        return self._once("embeddings", lambda: self.devices.put(self.run.embeddings(), self.devices.replicated))

    def not_finite(self) -> NotFiniteError:
        return not_finite(self.run, self.step, self.devices.platform.compute_type)

    def _once(self, name: str, load: Callable[[], Any]) -> Any:
        if name not in self._loaded:
            self._loaded[name] = load()
        return self._loaded[name]

    def _restore(self, item: str, shapes: Any) -> Any:
        return self._checkpoints.restore(self.step, item, shapes)


def placement_of(run: RunFolder, compute_type: str | None = None) -> Placement:
    config = with_overrides(run.config, {"machine.compute_type": compute_type}) if compute_type else run.config
    # cuDNN's attention would gain little on scoring's few rows, and would need a trial first.
    found = Devices.of(jax.local_devices(), config.machine.compute_type).with_plain_attention()
    return place(config, run.architecture, found, run.manifest.compute_type, training=False)


def not_finite(run: RunFolder, step: int, compute_type: str) -> NotFiniteError:
    advice = (
        "Its weights are broken. Try an earlier checkpoint with --step, or train anew at a lower rate."
        if compute_type == "float32"
        else f"They may overflow {compute_type}. Set machine.compute_type to float32 in {run.path / CONFIG}."
    )
    return NotFiniteError(f"At step {step}, {run.path} gives numbers that are not finite. {advice}")


def check_size(run: RunFolder, step: int) -> None:
    """A forged manifest must not make us allocate far more than the checkpoint holds."""
    files, sizes = (Checkpoints.of(run.path).folder / str(step) / WEIGHTS[0]).rglob("*"), run.architecture
    least = sizes.width * (sizes.vocabulary_size + sizes.layers * (sizes.width + sizes.inner_width))
    if not run.config.model.adapter_rank and sum(file.stat().st_size for file in files) < least:
        raise UserError(f"{run.path} describes a larger model than its checkpoint holds. Copy the run again.")
