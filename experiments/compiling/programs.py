"""A run's programs, lowered on shapes alone. Nothing is allocated, so the devices need not exist."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import numpy as np
from jax.stages import Lowered, Traced

from data_pipeline.spec import TAGS
from data_pipeline.template import Template
from mpdl_jax.decoding.decoder import Decoder
from mpdl_jax.decoding.text import Text, as_text
from mpdl_jax.inference.batches import batch_rows, usual_width
from mpdl_jax.method.mappings import REPLY, Towers
from mpdl_jax.method.paper import paper_algorithm
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.incremental import Decodable
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.runtime.devices import Devices, layout
from mpdl_jax.runtime.flat import flatten_modules
from mpdl_jax.settings.config import Config, Decoding
from mpdl_jax.training.chains import pass_settings, rounds
from mpdl_jax.training.discrimination import as_labelled
from mpdl_jax.training.memory import Planner
from mpdl_jax.training.programs import Programs
from mpdl_jax.training.state import frozen_layout, state_layout

SENTENCE_ENDS = (1, 2, 3)  # In place of a tokenizer's, since any three ids compile alike.


class Lowering:
    def __init__(
        self,
        config: Config,
        architecture: Architecture,
        template: Template,
        devices: Devices,
        usable: float = math.inf,
        backend: str | None = None,
    ) -> None:
        """`usable` is one device's bytes. With `backend`, such as tpu, programs are lowered that cannot be compiled."""
        self.backends = (backend,) if backend else None
        self.config, self.architecture, self.template, self.devices = config, architecture, template, devices
        self.algorithm = paper_algorithm(config)
        self.programs = Programs.of(config, self.algorithm, devices)
        self.state = state_layout(config, architecture, template, devices)
        self.frozen = frozen_layout(config, architecture, devices)
        self.planner = Planner(config, self.programs, template, self.state, self.frozen, usable, SENTENCE_ENDS)
        self.packer, self.decoder = self.planner.packer, self.planner.decoder()
        self.rows = devices.round_up(config.training.batch_size)

    def gradient(self, rows: int, rematerialize: bool = False) -> Lowered:
        return self._lower(self.planner.trace_accumulate(rows, rematerialize or self.config.machine.rematerialize))

    def validation(self, rows: int) -> Lowered:
        return self._lower(self.planner.trace_measure(rows))

    def update(self) -> Iterator[tuple[str, Lowered]]:
        devices, programs, schedule = self.devices, self.programs, self.planner.schedule()
        towers, networks, optimizer = flatten_modules(self.state)
        totals = flatten_modules(Towers(*map(programs.totals_layout, self.state.towers)))
        of_towers = optimizer._replace(discriminators={})
        reduce = self._lower(Programs.reduce.trace(programs, of_towers, totals, schedule))
        yield "reduce", reduce
        outcome = layout(reduce.out_info[1], devices.replicated)
        yield "update", self._lower(Programs.update.trace(programs, towers, of_towers, totals, schedule, outcome))
        network, moments, embeddings = networks["style"], optimizer.discriminators["style"], self.frozen.embeddings
        rows = self.rows * self.algorithm.discriminators["style"].batches
        labelled, text = layout(
            (as_labelled(((), ()), rows, self.decoder.max_tokens, 0), self._text(self.rows)), devices.by_rows
        )
        yield (
            "discriminator",
            self._lower(Programs.train_discriminator.trace(programs, network, moments, embeddings, labelled)),
        )
        if self.config.method.dual == "multi_pass":
            yield "weigh", self._lower(Programs.weigh.trace(programs, network, embeddings, text))

    def token_loops(self) -> Iterator[tuple[str, tuple[Decoding, ...]]]:
        """Each loop of a dual step, in order: its program's name, and the settings of the passes in it."""
        for _, by_chain in rounds(self.algorithm.chains):
            mappings = list(by_chain.values())
            settings = [pass_settings(self.config.method, mapping) for mapping in mappings]
            for group in self.decoder.groups(settings):
                kinds = sorted("reply" if mappings[number].operation == REPLY else "rewrite" for number in group)
                yield "_".join(["decode", *kinds]), tuple(settings[number] for number in group)

    def decoding(self, settings: tuple[Decoding, ...]) -> Lowered:
        weights = Decodable([self.state.towers.forward] * len(settings), self.frozen.base)
        return self._decoding(self.decoder, weights, self.rows, settings)

    def generation(self, settings: Decoding) -> Lowered:
        """Of a loaded model, which uses one device unless its base is sharded."""
        device = (self.devices if self.devices.shard_base else self.devices.first()).with_plain_attention()
        cast = jax.eval_shape(
            partial(cast_linears, compute_type=device.platform.compute_type), self.state.towers.forward
        )
        weights = Decodable(
            [layout(cast, device.replicated)], frozen_layout(self.config, self.architecture, device).base
        )
        most = usual_width(self.config)
        decoder = Decoder(device, self.template, most)
        return self._decoding(
            decoder, weights, device.round_up(batch_rows(most, 2 * most, settings.beams)), (settings,)
        )

    def _decoding(self, decoder: Decoder, weights: Decodable, rows: int, settings: Sequence[Decoding]) -> Lowered:
        count, devices = len(settings), decoder.devices
        tags = layout(np.zeros((count, TAGS), np.float32), devices.replicated)
        sources, keys = layout(
            ([as_text([], rows, decoder.max_tokens, 0)] * count, [np.zeros((rows, 2), np.uint32)] * count),
            devices.by_rows,
        )
        return self._lower(Decoder.program.trace(decoder, flatten_modules(weights), tags, sources, keys, settings))

    def _lower(self, traced: Traced) -> Lowered:
        return traced.lower(lowering_platforms=self.backends)

    def _text(self, rows: int) -> Text:
        return as_text([], rows, self.decoder.max_tokens, 0)
