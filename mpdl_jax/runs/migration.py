"""All that is needed to read a run folder of an earlier format. docs/run-folder.md says what each format changed."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from data_pipeline.corpora import is_from_a_chat
from data_pipeline.errors import UserError
from data_pipeline.template import Template
from data_pipeline.tokenizer import END_OF_TEXT
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat

FORMAT = 3
_REPLY_LENGTHS = ("generation.reply.min_tokens", "generation.reply.soft_max_tokens")


def format_1_template(backend: tokenizers.Tokenizer, run: Path) -> Template:
    """Format 1 stores no template, since it knew only DialoGPT's."""
    if (end_id := backend.token_to_id(END_OF_TEXT)) is None:
        raise UserError(f"The tokenizer in {run} has no {END_OF_TEXT} token. Copy the run again.")
    return Template.plain(end_id)


def upgraded_settings(settings: Flat) -> Flat:
    """A run from before format 3 keeps the rows that it trained on, and the length at which it was scored."""
    if "data.private" in settings:
        return _with_relevance(settings)
    length = settings.get("data.max_tokens", Config().data.max_tokens)
    settings = {"data.private": "keep", "data.version": 1, "evaluation.max_tokens": length} | _with_relevance(settings)
    # The chat recipes ended a reply at its first full stop after ten tokens.
    is_cut = [settings.get(key) for key in _REPLY_LENGTHS] == [5, 10]
    return settings | dict(zip(_REPLY_LENGTHS, (1, 0), strict=True)) if is_cut else settings


def upgraded_scoring(made: Flat, config: Callable[[], Config]) -> Flat:
    """The settings of stored scores. Before format 3, every text was stopped at the length of a training row."""
    length = {} if "evaluation.max_tokens" in made else {"evaluation.max_tokens": config().data.max_tokens}
    return length | _with_relevance(made)


def outdated_reranking(scores: dict[str, Any], config: Config) -> list[str]:
    """Before format 3, the reranker asked D_ỹ even in a run without it."""
    reranked = scores["generation"].get("rerank", 1) > 1 and "max_tokens" not in scores["evaluation"]
    return ["a reranker that asked D_ỹ, which the run lacks"] if reranked and not config.method.use_dy else []


def chat_and_style(config: Config, data_dir: Path) -> tuple[bool, str]:
    """Whether the style is from a chat, and a name for it that can be shared. Before format 3, a chat gave its own."""
    is_chat, style = is_from_a_chat(config.data, data_dir), config.data.styles[1]
    return is_chat, "styled" if is_chat and (style == config.data.own_name or config.name.startswith(style)) else style


def misreading_note(first_format: int, run: Path) -> str:
    """It follows an error about a corpus whose records have changed."""
    if first_format == FORMAT:
        return ""
    return (
        " (if its file is unchanged, this release reads it differently than the one that began the run. The run still "
        "replies and exports. Check the file with `mpdl data`, and go on from the run's weights with "
        f"--init-from {run} and another --out)"
    )


def upgraded_optimizer(restore: Callable[[Any], Any], number: int, layout: Any, freeze_steps: int) -> Any:
    """`restore` reads the optimizer's state in a given layout, from a checkpoint whose format has that `number`."""
    if number > 1:
        return restore(layout)
    import jax
    import jax.numpy as jnp

    from mpdl_jax.runtime.flat import named_arrays

    wanted = named_arrays(layout)
    stored = restore({_in_format_1(name): array for name, array in wanted.items()})
    arrays = {name: stored[_in_format_1(name)] for name in wanted}
    # One Adam count served both discriminators. It is D_ỹ's: D_x sat out the freeze.
    arrays["discriminators.context.count"] = jnp.maximum(stored["discriminators.count"] - freeze_steps, 0)
    # One number counted the applied updates in a row, and below 0 the skipped ones.
    arrays["applied_in_a_row"] = jnp.maximum(stored["streak"], 0)
    arrays["skipped_in_a_row"] = jnp.maximum(-stored["streak"], 0)
    return jax.tree.unflatten(jax.tree.structure(layout), arrays.values())


def _in_format_1(name: str) -> str:
    name = re.sub(r"^discriminators\.\w+\.count$", "discriminators.count", name)
    name = re.sub(r"^discriminators\.(\w+)\.(mu|nu)\.", r"discriminators.\2.\1.", name)
    return "streak" if name.endswith("_in_a_row") else name


def _with_relevance(settings: Flat) -> Flat:
    """A run that is older than the relevance judge, and that spared itself one BERT, is spared this one too."""
    return {"evaluation.relevance": settings.get("evaluation.bert", True)} | settings
