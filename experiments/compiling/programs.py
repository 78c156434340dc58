"""A run's programs, lowered on shapes alone. Nothing is allocated, so the devices need not exist."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.stages import Lowered, Traced

from data_pipeline.packing import TAGS, Packer, row_length
from mpdl_jax.decoding.decode import Prompts, as_text
from mpdl_jax.decoding.decoder import Decoder
from mpdl_jax.decoding.loop import Text
from mpdl_jax.inference.generator import batch_rows
from mpdl_jax.method.mappings import REPLY, Towers
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.discriminators import Discriminators
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import Devices, layout
from mpdl_jax.runtime.flat import flatten_modules
from mpdl_jax.settings.config import Config, Decoding
from mpdl_jax.training.discrimination import BATCHES_IN_LESSON, as_lesson
from mpdl_jax.training.engine import pass_settings, programs_for
from mpdl_jax.training.memory import decoding_devices, schedule_layout, trace_accumulate, trace_measure
from mpdl_jax.training.programs import Programs
from mpdl_jax.training.pseudo import rounds
from mpdl_jax.training.state import state_layout


class Lowering:
    def __init__(
        self,
        config: Config,
        architecture: Architecture,
        devices: Devices,
        limit: int | None = None,
        backend: str | None = None,
    ) -> None:
        """`limit` is one device's bytes. With `backend`, such as tpu, programs are lowered that cannot be compiled."""
        self.backends = (backend,) if backend else None
        self.config, self.architecture, self.devices = config, architecture, devices
        self.programs, self.state = programs_for(config, devices), state_layout(config, architecture, devices)
        self.packer = Packer(row_length(config.data.max_tokens), (), devices.count, 0)
        self.decoder = Decoder(decoding_devices(self.programs, self.state, config, limit), 0, config.data.max_tokens)
        self.rows = devices.round_up(config.training.batch_size)

    def gradient(self, rows: int) -> Lowered:
        return self._lower(trace_accumulate(self.programs, self.state, self.packer, rows))

    def validation(self, rows: int) -> Lowered:
        return self._lower(trace_measure(self.programs, self.state, self.packer, rows))

    def update(self) -> Iterator[tuple[str, Lowered]]:
        devices, state, schedule = self.devices, flatten_modules(self.state), schedule_layout(self.devices)
        totals = flatten_modules(Towers(*map(self.programs.totals_layout, self.state.towers)))
        shape = (self.architecture.vocabulary_size, self.architecture.width)
        embeddings = jax.ShapeDtypeStruct(shape, np.float32, sharding=devices.replicated)
        lessons = (as_lesson(((), ()), self.rows * n, self.decoder.max_tokens, 0) for n in BATCHES_IN_LESSON)
        lessons_layout, requests = layout(
            (Discriminators(*lessons), np.zeros(devices.count, np.int32)), devices.by_rows
        )
        reduce = self._lower(
            Programs.reduce.trace(self.programs, state, totals, embeddings, lessons_layout, schedule, requests)
        )
        yield "reduce", reduce
        outcome = layout(reduce.out_info[1], devices.replicated)
        yield "update", self._lower(Programs.update.trace(self.programs, state, totals, schedule, outcome))
        if self.config.method.dual == "multi_pass":
            text = layout(self._text(self.rows), devices.by_rows)
            yield (
                "weigh",
                self._lower(
                    Programs.weigh.trace(self.programs, state.discriminators, embeddings, Discriminators(text, text))
                ),
            )

    def token_loops(self) -> Iterator[tuple[str, tuple[Decoding, ...]]]:
        """Each loop of a dual step, in order: its program's name, and the settings of the passes in it."""
        for _, by_chain in rounds(self.config.method):
            mappings = list(by_chain.values())
            settings = [pass_settings(self.config, mapping) for mapping in mappings]
            for group in self.decoder.groups(settings):
                kinds = sorted("reply" if mappings[number].operation == REPLY else "rewrite" for number in group)
                yield "_".join(["decode", *kinds]), tuple(settings[number] for number in group)

    def decoding(self, settings: tuple[Decoding, ...]) -> Lowered:
        return self._decoding(self.decoder, self.state.towers.forward, self.rows, settings)

    def generation(self, settings: Decoding) -> Lowered:
        """Of a loaded model, which uses one device."""
        device, most = Devices.of([self.devices.mesh.devices[0]]).with_plain_attention(), self.decoder.max_tokens
        tower = layout(self.state.towers.forward, device.replicated)
        tower = layout(
            jax.eval_shape(lambda tower: cast_linears(tower, device.platform.compute_type), tower), device.replicated
        )
        return self._decoding(Decoder(device, 0, most), tower, batch_rows(most, most, settings.beams), (settings,))

    def _decoding(self, decoder: Decoder, tower: Tower, rows: int, settings: Sequence[Decoding]) -> Lowered:
        tags, keys = np.zeros((rows, TAGS), np.float32), np.zeros((rows, 2), np.uint32)
        prompts = layout(Prompts(self._text(rows), tags, keys), decoder.devices.by_rows)  # type: ignore[arg-type]
        return self._lower(
            Decoder.program.trace(
                decoder, [flatten_modules(tower)] * len(settings), [prompts] * len(settings), settings
            )
        )

    def _lower(self, traced: Traced) -> Lowered:
        return traced.lower(lowering_platforms=self.backends)

    def _text(self, rows: int) -> Text:
        return as_text([], rows, self.decoder.max_tokens, 0)
