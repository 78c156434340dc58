"""An algorithm with its corpora and its learner: all that it takes to run a step and say how it went."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from data_pipeline.prepared import PreparedData
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.method.algorithm import Step, pretrain_discriminators, train_step
from mpdl_jax.method.batch import Batch, draw_batch
from mpdl_jax.method.paper import paper_algorithm
from mpdl_jax.method.pieces import Algorithm
from mpdl_jax.runs.placement import usable_bytes
from mpdl_jax.settings.config import Config
from mpdl_jax.training.initialization import Start
from mpdl_jax.training.learner import DeviceLearner
from mpdl_jax.training.memory import Planner
from mpdl_jax.training.programs import Programs


class Style(NamedTuple):
    """A target style's view of the run."""

    config: Config
    algorithm: Algorithm
    data: PreparedData


@dataclass(frozen=True)
class Trainer:
    """The target styles take turns, a step each."""

    learner: DeviceLearner
    styles: Sequence[Style]
    tokenizer: Tokenizer

    @classmethod
    def of(cls, start: Start) -> "Trainer":
        assert start.state is not None and start.frozen is not None
        config, corpora, template = start.run.config, start.data.train, start.tokenizer.template
        programs = Programs.of(config, start.algorithm, start.devices)
        usable, ends = usable_bytes(config, start.devices), start.tokenizer.sentence_ends
        planner = Planner(config, programs, template, start.state, start.frozen, usable, ends)
        pair_tokens = len(template.suffix) + float(corpora.replies.lengths.mean() + corpora.style_text.lengths.mean())
        learner = DeviceLearner(
            config, start.algorithm, programs, planner.compile(pair_tokens), start.state, start.frozen
        )
        is_own = start.run.manifest.algorithm is not None
        styles = [
            Style(view, start.algorithm if is_own else paper_algorithm(view), data)
            for view, data in zip(config.each_style, (start.data, *start.more_data), strict=True)
        ]
        return cls(learner, styles, start.tokenizer)

    def each_style(self) -> Iterator[Style]:
        """The learner is turned to each."""
        return map(self._turn_to, range(len(self.styles)))

    def batch(self, step: int) -> Batch:
        """Each style counts its own steps, so that it skips none of its rows."""
        return replace(self._draw((step - 1) // len(self.styles) + 1, ""), step=step)

    def step(self, number: int) -> Step:
        if number == self.learner.config.method.freeze_steps + 1:
            for style in self.each_style():
                pretrain_discriminators(style.algorithm, style.config.method, self.learner, self._draw)
        config, algorithm, _ = self._turn_to((number - 1) % len(self.styles))
        return train_step(algorithm, config.method, self.learner, self.batch(number))

    def metrics(self, step: Step) -> dict[str, Any]:
        """Waits for the step to end."""
        style = (step.number - 1) % len(self.styles)
        algorithm = self.styles[style].algorithm
        outcome, discriminator_losses = jax.device_get((step.outcome, step.discriminator_losses))
        losses = dict(zip(algorithm.terms, outcome.losses.tolist(), strict=False))
        row = {"loss": float(outcome.loss)} | {f"loss_{name}": losses[name] for name in step.terms}
        for name, pseudo in step.made.items():
            if algorithm.chains[name].weight is not None:
                row[f"weight_{name}"] = float(pseudo.weights[pseudo.usable].mean()) if pseudo.usable.any() else 0.0
            row[f"unusable_{name}"] = int((~pseudo.usable).sum())
        row |= {"loss_discriminator": float(sum(discriminator_losses)), "gradient_norm": float(outcome.gradient_norm)}
        row |= {"style": style + 1} if len(self.styles) > 1 else {}
        return row | ({"skipped": True} if outcome.skipped_in_a_row else {})

    def _turn_to(self, number: int) -> Style:
        self.learner.turn_to(number, *self.styles[number][:2])
        return self.styles[number]

    def _draw(self, step: int, stream: str) -> Batch:
        number = self.learner.mix.main
        config, _, data = self.styles[number]
        return draw_batch(config, data.train, self.tokenizer, step, stream + f"style {number} " * bool(number))
