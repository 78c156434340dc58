"""The baseline: a run's untrained base, given a system line and examples."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.chat_template import with_system_prompt
from data_pipeline.errors import UserError
from data_pipeline.template import LEAST_ROOM, Template
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config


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
    prefix = (*template.prefix, *before.tolist())
    if len(prefix) + len(template.suffix) + LEAST_ROOM > run.architecture.positions:
        raise UserError("The prompt leaves no room for a message in the model's positions. Give fewer examples.")
    return template.model_copy(update={"prefix": prefix})
