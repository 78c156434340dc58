"""The model card of an export."""

import re
from collections.abc import Sequence

from mpdl_jax.inference.export.merged import Merged
from mpdl_jax.method.mappings import REPLY
from mpdl_jax.models.pretrained.licence import licence_of
from mpdl_jax.runs.folder import notices
from mpdl_jax.runs.sharing import OWN_FILE
from mpdl_jax.settings.config import is_address

CARD = """---
library_name: {library}
pipeline_tag: text-generation
tags: [conversational, style-transfer, mpdl]
---

# A model that {does} in the style `{style}`

Trained for {step} steps with mpdl-jax, an implementation of Multi-Pass Dual Learning (Li et al., NeurIPS 2021).

- Strength of the style: {strength:g}, where 0 is the everyday style and 1 is the target
- Base model: `{base}`
- Licence of the base model: {licence}
- Dialogue: {dialogue}
- Style: {style_source}{teacher}

{usage}

## Limits

It learned from texts of at most {max_tokens} tokens{history}.
It had no safety training from us, and may repeat its training text or say false or offensive things.
The terms of the base model, of any teacher and of the corpora apply to it. {notices}
"""


def model_card(model: Merged, library: str, usage: str, licence: str | None) -> str:
    config, data = model.shown, model.shown.data
    return CARD.format(
        library=library,
        does="replies" if model.mapping.operation == REPLY else "rewrites",
        style=code(data.styles[bool(model.mapping.style)]),
        step=model.step,
        strength=model.mapping.style,
        base=code(config.model.base),
        licence=_licence(licence),
        teacher=_teacher(model, licence) if config.has_teacher else "",
        dialogue=_corpora(data.dialogue),
        style_source=_corpora((*data.transfer, *data.style_text, *data.styled_dialogue) or data.dialogue),
        usage=usage,
        max_tokens=data.max_tokens,
        history="" if model.run.tokenizer.template.jinja else ", so the chat template keeps only the last message",
        notices=" ".join(notices(config)),
    )


def _teacher(model: Merged, base_licence: str | None) -> str:
    config = model.run.config
    name = config.teacher_name
    licence = base_licence if name == config.model.base else None if is_address(name) else licence_of(name)
    return (
        f"\n- Teacher, which wrote its first training pairs: `{code(model.shown.teacher.name)}`"
        f"\n- Licence of the teacher: {_licence(licence)}"
    )


def _licence(licence: str | None) -> str:
    return f"`{code(licence)}`, by its own card" if licence else "not found, so ask its makers"


def code(text: str) -> str:
    """For a Markdown code span."""
    return re.sub(r"[`\s]+", " ", text)


def _corpora(names: Sequence[str]) -> str:
    return ", ".join("its maker's own text" if name == OWN_FILE else f"`{code(name)}`" for name in dict.fromkeys(names))
