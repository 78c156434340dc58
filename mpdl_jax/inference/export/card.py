"""The model card of an export."""

import re
from pathlib import Path

from mpdl_jax.inference.export.merged import Merged
from mpdl_jax.method.mappings import REPLY
from mpdl_jax.runs.folder import notices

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
- Dialogue: `{dialogue}`
- Style: `{style_source}`

{usage}

## Limits

It learned from texts of at most {max_tokens} tokens{history}.
It had no safety training from us, and may repeat its training text or say false or offensive things.
The terms of the base model and of the corpora apply to it. {notices}
"""


def model_card(model: Merged, library: str, usage: str, licence: str | None) -> str:
    run, data = model.run, model.run.config.data
    return CARD.format(
        library=library,
        does="replies" if model.mapping.operation == REPLY else "rewrites",
        style=code(data.styles[bool(model.mapping.style)]),
        step=model.step,
        strength=model.mapping.style,
        base=code(run.config.model.base),
        licence=f"`{code(licence)}`, by its own card" if licence else "not found, so ask the base's makers",
        dialogue=code(*data.dialogue),
        style_source=code(*data.transfer, *data.style_text, *filter(None, [data.speaker])),
        usage=usage,
        max_tokens=data.max_tokens,
        history="" if run.tokenizer.template.jinja else ", so the chat template keeps only the last message",
        notices=" ".join(notices(run.config)),
    )


def code(*names: str) -> str:
    """For a Markdown code span, and without the folders of this machine."""
    return re.sub(r"[`\s]+", " ", ", ".join(Path(name).name if Path(name).is_absolute() else name for name in names))
