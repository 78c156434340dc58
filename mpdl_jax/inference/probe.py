"""What the towers and the discriminators make of given texts: likelihoods, states and style scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.packing import Examples, MicroBatch, Packer
from data_pipeline.spec import TAGS
from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.text import as_text
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method.mappings import FORWARD, Mapping
from mpdl_jax.models.backbone import Options
from mpdl_jax.models.discriminators import classify
from mpdl_jax.models.likelihood import weighted_loss
from mpdl_jax.models.matrices import partition_specs
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.state import style_discriminator
from mpdl_jax.runtime.devices import BY_ROWS, Devices

MICRO_BATCH_ROWS = 4
PLANNED_AT_ONCE = 1024
STYLE_ROWS = 64
SHORTEST_ROW = 128  # Longer texts double it, so few lengths are ever compiled.


@dataclass(frozen=True)
class Probe:
    weights: Weights

    def nll(
        self, mapping: Mapping, sources: Sequence[Tokens], targets: Sequence[Tokens]
    ) -> Float[np.ndarray, " pairs"]:
        """Summed over each target's tokens, the end token included."""
        return self._sums(_nll, mapping.tower, self.weights.run.styles.tag(mapping.tag), sources, targets)[:, 0]

    def states(self, texts: Sequence[Tokens]) -> Float[np.ndarray, "texts width"]:
        """The forward tower's mean last-layer state. A mapping's tag would give the style away, so it gets none.

        Without a tag, adapters would be switched off. They get half of every tag.
        """
        sums = self._sums(
            _states,
            FORWARD,
            self.weights.run.styles.tag((0.5 if self.weights.base else 0.0,) * TAGS),
            [text[:0] for text in texts],
            texts,
        )
        return sums / np.array([len(text) + 1 for text in texts])[:, None]

    def logits(self, discriminator: str, texts: Sequence[Tokens]) -> Float[np.ndarray, " texts"]:
        """For a mix of styles, those of their D_ỹ are mixed alike."""
        if discriminator != "style":
            return self._logits(discriminator, texts)
        shares = enumerate(self.weights.run.styles.shares)
        return np.sum([share * self._logits(style_discriminator(n), texts) for n, share in shares if share], 0)

    def _logits(self, name: str, texts: Sequence[Tokens]) -> Float[np.ndarray, " texts"]:
        network, parts = self.weights.discriminators[name], []
        for start in range(0, len(texts), STYLE_ROWS):
            some = texts[start : start + STYLE_ROWS]
            text = as_text(some, STYLE_ROWS, _row_for(max(map(len, some))), self.weights.run.tokenizer.end_id)
            parts.append(_logits(network, self.weights.embeddings, text.tokens, text.lengths))
        return self._checked(np.concatenate(parts)[: len(texts)])

    def _sums(
        self,
        program: Callable[[Tower, MicroBatch, Options], Array],
        side: int,
        tag: tuple[float, ...],
        sources: Sequence[Tokens],
        targets: Sequence[Tokens],
    ) -> Float[np.ndarray, "pairs size"]:
        run = self.weights.run
        template, tower = run.tokenizer.template, self.weights.tower(side).on(self.weights.base)
        longest = max(len(source) + len(target) for source, target in zip(sources, targets, strict=True))
        length = _row_for(longest + len(template.suffix))
        packer = Packer(length, (MICRO_BATCH_ROWS,), self.weights.devices.count, template, len(tag))
        sums = np.zeros((len(sources), 1 if program is _nll else run.architecture.width))
        for start in range(0, len(sources), PLANNED_AT_ONCE):
            chunk = slice(start, start + PLANNED_AT_ONCE)
            for batch in packer.pack(
                [Examples(sources[chunk], targets[chunk], tag, 1.0, np.arange(len(sources))[chunk])]
            ):
                found = _on_each(program, self.weights.devices, tower, batch)
                np.add.at(sums, batch.targets.groups, np.asarray(found))  # type: ignore[arg-type]
        return self._checked(sums)

    def _checked(self, numbers: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        if not np.isfinite(numbers).all():
            raise self.weights.not_finite()
        return numbers


def _row_for(tokens: int) -> int:
    return max(SHORTEST_ROW, 1 << (tokens - 1).bit_length())


@partial(jax.jit, static_argnums=(0, 1))
def _on_each(program: Callable[..., Array], devices: Devices, tower: Tower, batch: MicroBatch) -> Array:
    local = partial(program, options=Options(platform=devices.platform))
    return devices.shard_map(local, partition_specs(tower), BY_ROWS)(tower, batch)


def _nll(tower: Tower, batch: MicroBatch, options: Options) -> Float[Array, "targets 1"]:
    return weighted_loss(tower, batch, options, 0.0)[1][:, None]


def _states(tower: Tower, batch: MicroBatch, options: Options) -> Float[Array, "targets width"]:
    return tower(batch, options) * jnp.asarray(batch.targets.weights)[:, None]


_logits = jax.jit(classify)
