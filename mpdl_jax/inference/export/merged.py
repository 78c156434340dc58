"""A mapping merged into its base's weights, which is what every format writes."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from data_pipeline.errors import UserError
from mpdl_jax.inference.weights import check_size, not_finite
from mpdl_jax.method.mappings import REPLY, Mapping
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.lora import LowRank, low_rank, merged_tensors
from mpdl_jax.models.tensors import blank_backbone, to_tensors
from mpdl_jax.runs.best import choose_step
from mpdl_jax.runs.checkpoints import WEIGHTS, Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runs.sharing import shareable
from mpdl_jax.runs.state import initial_weights
from mpdl_jax.runtime.devices import Devices, layout
from mpdl_jax.settings.config import Config, Decoding
from mpdl_jax.settings.loading import with_overrides

# For a base without a template. Training saw one turn of context, so it keeps only the last message.
LAST_MESSAGE = "{{ messages[-1]['content'] | trim }}{{ eos_token }}"
# A system message follows the prompt that the model was trained with, as it does in our server.
ADD_TO_THE_PROMPT = (
    '{%- if messages[0]["role"] == "system" and messages[0]["content"] is string '
    'and PROMPT not in messages[0]["content"] -%}'
    '{%- set messages = [{"role": "system", "content": PROMPT + "\\n" + messages[0]["content"]}] + messages[1:] -%}'
    "{%- endif -%}"
)


class Merged(NamedTuple):
    run: RunFolder
    mapping: Mapping
    step: int
    sizes: Architecture
    tensors: Iterator[tuple[str, np.ndarray]]  # In float32. Each is made when it is needed.
    low_rank: LowRank  # What adapters added to them.
    shown: Config  # The run's, as others may see it.

    @property
    def max_tokens(self) -> int:
        """Other programs do not stop at the model's last position."""
        return min(self.run.config.generation.max_tokens, self.sizes.positions // 2)

    @property
    def decoding(self) -> Decoding:
        generation = self.run.config.generation
        return generation.reply if self.mapping.operation == REPLY else generation.rewrite

    @property
    def chat_template(self) -> str:
        template = self.run.tokenizer.template
        if template.jinja and (prompt := self.run.config.model.system_prompt):
            return ADD_TO_THE_PROMPT.replace("PROMPT", json.dumps(prompt, ensure_ascii=False)) + template.jinja
        return template.jinja or ("{{ bos_token }}" if template.prefix else "") + LAST_MESSAGE

    @property
    def start_id(self) -> int:
        template = self.run.tokenizer.template
        return (*template.prefix, template.end_id)[0]

    @property
    def special_tokens(self) -> dict[str, Any]:
        """Those that `chat_template` may name."""
        tokenizer, template = self.run.tokenizer, self.run.tokenizer.template
        start, end = map(tokenizer.token, (self.start_id, template.end_id))
        return dict(template.special_tokens) or {"bos_token": start, "eos_token": end}


def merge(run: RunFolder, mapping: Mapping, step: int | str | None) -> Merged:
    method = run.config.method
    if run.config.model.form != "joint":
        raise UserError("A `routed` tower is not a plain model, so it cannot be exported. Train with model.form=joint.")
    if mapping.operation == REPLY and mapping.style and method.dual == "none":
        raise UserError(
            "A pipeline replies in two passes. Export them one by one: --style s0, and --style s1 --rewrite."
        )
    if mapping.operation != REPLY and method.transfer == "none":
        raise UserError("This run has method.transfer=none, so it never learned to rewrite. Leave out --rewrite.")
    step = choose_step(run, step)
    check_size(run, step)
    towers, _ = initial_weights(run.config, blank_backbone(run.architecture), run.tokenizer.template)
    shapes = layout(towers[mapping.tower], Devices.of(jax.local_devices()[:1]).replicated)
    tower = jax.device_get(Checkpoints.of(run.path).restore(step, WEIGHTS[mapping.tower], shapes))
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(tower)):
        raise not_finite(run, step, "float32")
    if tower.adapters:
        sizes, changes = run.architecture, low_rank(tower.adapters, run.styles.tag(mapping.tag))
        tensors = merged_tensors(sizes, run.base().stored, changes)
    else:
        plain = tower.merged(run.styles.tag(mapping.tag))
        sizes, changes, tensors = plain.sizes, {}, iter(to_tensors(plain).items())
    shown = shareable(run).config
    if max(run.styles.shares) < 1:
        shown = with_overrides(shown, {"data.styles": [shown.data.styles[0], run.style_name]})
    return Merged(run, mapping, step, sizes, tensors, changes, shown)
