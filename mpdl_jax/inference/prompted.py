"""The prompted baseline: a run's untrained base, given a system line and examples."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.chat_template import with_system_prompt
from data_pipeline.errors import UserError
from data_pipeline.template import Template
from mpdl_jax.inference.batches import BatchDecoder
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.weights import Weights
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config, Generation
from mpdl_jax.settings.styles import tag_count


class PromptedGenerator(Generator):
    """It replies with the base. Its reranker and its rewriting are still the trained run's."""

    is_trained = False

    def _replier(self, style: int, settings: Generation) -> BatchDecoder:
        weights = self.weights
        template = prompted_template(weights.run, (settings.prompt_s0, settings.prompt_s1)[style])
        shape = tag_count(weights.run.config.data), weights.run.architecture.width
        tags = weights.devices.put(np.zeros(shape, "f4"), weights.devices.replicated)
        return BatchDecoder(
            weights, template, lambda _: (Tower(weights.plain_base, tags, None, prefix=template.prefix), None)
        )


def generator_for(weights: Weights) -> Generator:
    return (PromptedGenerator if weights.run.config.generation.prompted else Generator)(weights)


def require_chat_base(template: Template, config: Config) -> None:
    if template.jinja is None or template.between_turns is None:
        raise UserError(
            f"{config.model.base} has no chat template, so it cannot be prompted. "
            "Use the shakespeare_chat preset, or a chat model as --base-model."
        )


def prompted_template(run: RunFolder, prompt: Sequence[str]) -> Template:
    """The examples are earlier turns of every conversation, so they join the prefix, which a batch reads once."""
    template = run.tokenizer.template
    require_chat_base(template, run.config)
    if not prompt:
        return template
    system_line, *examples = prompt
    template = with_system_prompt(run.path, template, system_line)
    before = run.tokenizer.join_turns([*run.tokenizer.encode(examples), np.empty(0, np.int32)])
    template = template.model_copy(update={"prefix": (*template.prefix, *before.tolist())})
    template.room_in(run.architecture.positions, "Give the prompt fewer examples")
    return template
