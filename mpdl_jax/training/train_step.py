"""An algorithm with its corpora and its learner: all that it takes to run a step and say how it went."""

from dataclasses import dataclass
from typing import Any

import jax

from data_pipeline.prepared import Corpora
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.method.algorithm import Step, pretrain_discriminators, train_step
from mpdl_jax.method.batch import Batch, draw_batch
from mpdl_jax.runs.placement import usable_bytes
from mpdl_jax.training.initialization import Start
from mpdl_jax.training.learner import DeviceLearner
from mpdl_jax.training.memory import Planner
from mpdl_jax.training.programs import Programs


@dataclass(frozen=True)
class Trainer:
    learner: DeviceLearner
    corpora: Corpora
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
        return cls(learner, corpora, start.tokenizer)

    def batch(self, step: int, stream: str = "") -> Batch:
        return draw_batch(self.learner.config, self.corpora, self.tokenizer, step, stream)

    def step(self, number: int) -> Step:
        algorithm, method = self.learner.algorithm, self.learner.config.method
        if number == method.freeze_steps + 1:
            pretrain_discriminators(algorithm, method, self.learner, self.batch)
        return train_step(algorithm, method, self.learner, self.batch(number))

    def metrics(self, step: Step) -> dict[str, Any]:
        """Waits for the step to end."""
        algorithm = self.learner.algorithm
        outcome, discriminator_losses = jax.device_get((step.outcome, step.discriminator_losses))
        losses = dict(zip(algorithm.terms, outcome.losses.tolist(), strict=False))
        row = {"loss": float(outcome.loss)} | {f"loss_{name}": losses[name] for name in step.terms}
        for name, pseudo in step.made.items():
            if algorithm.chains[name].weight is not None:
                row[f"weight_{name}"] = float(pseudo.weights[pseudo.usable].mean()) if pseudo.usable.any() else 0.0
            row[f"unusable_{name}"] = int((~pseudo.usable).sum())
        row |= {"loss_discriminator": float(sum(discriminator_losses)), "gradient_norm": float(outcome.gradient_norm)}
        return row | ({"skipped": True} if outcome.skipped_in_a_row else {})
