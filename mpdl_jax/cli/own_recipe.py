"""The hidden preset that one's own files start from. It depends on the base and on the device."""

from collections.abc import Callable
from pathlib import Path

from data_pipeline.corpora import is_from_a_chat, locate_in
from data_pipeline.errors import UserError
from data_pipeline.phrases import rich_in_set_phrases
from mpdl_jax.runs.begun import is_same_base
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.settings.config import Config, samples
from mpdl_jax.settings.loading import CONFIG, Flat, flatten, load_config, preset_names, with_overrides
from mpdl_jax.terminal import err, printable_lines, silenced

# Each on a CPU, and on an accelerator.
CHAT, PHRASES, GPT2 = ((f"{name}_cpu", name) for name in ("_own_chat", "_own_phrases", "_own"))


def own_recipe(
    overrides: Flat, folder_of: Callable[[Config], Path], on_a_cpu: Callable[[], bool], routed: bool
) -> tuple[str, Flat]:
    """The preset, and the settings that go over it. `routed` says that a variant will need that form."""
    typed = before_the_recipe(overrides)
    if not (typed.data.style_text or typed.data.transfer or typed.data.speaker):
        raise UserError(
            f"Name a preset ({', '.join(preset_names())}), a config file, or your own text with --style-text FILE."
        )
    overrides = {"name": typed.data.own_name} | overrides
    if not samples(typed.generation.reply):  # Then there is nothing to rerank.
        overrides = {"generation.rerank": 1} | overrides
    device = 0 if on_a_cpu() else 1
    folder = folder_of(before_the_recipe(overrides))
    stored = flatten(RunFolder.open(folder).config.model_dump()) if (folder / CONFIG).is_file() else {}
    if "data.styles" not in overrides:
        overrides = overrides | {"data.styles": stored.get("data.styles") or _style_names(typed)}
        typed = before_the_recipe(overrides)
    # A run keeps its recipe, whatever the device or the release is now.
    if stored and is_same_base((stored | overrides)["model.base"], stored["model.base"]):
        preset = min(
            (pair[kind] for kind in (device, 1 - device) for pair in ((GPT2,) if routed else (CHAT, PHRASES, GPT2))),
            key=lambda preset: len(flatten(load_config(preset, overrides).model_dump()).items() - stored.items()),
        )
    elif routed or typed.model.form != "joint" or not _starts_from_a_chat_base(typed, overrides):
        preset = GPT2[device]
    else:
        phrases = typed.data.makes_pairs if "data.phrase_pairs" in overrides else _has_set_phrases(typed)
        preset = (PHRASES if phrases else CHAT)[device]
    _announce(load_config(preset, overrides))
    return preset, overrides


def before_the_recipe(overrides: Flat) -> Config:
    """What was typed, over the defaults. Only the recipe can say whether there are adapters for model.keep_base."""
    return with_overrides(Config(), {key: value for key, value in overrides.items() if key != "model.keep_base"})


def other_recipes(preset: str) -> list[str]:
    """Those that the same options may take on another device, or with a routed variant."""
    possible = next((dict.fromkeys(pair + GPT2) for pair in (CHAT, PHRASES, GPT2) if preset in pair), ())
    return [other for other in possible if other != preset]


def _style_names(typed: Config) -> tuple[str, str]:
    """The name goes into all that is shared, so a chat's file or speaker does not give it."""
    name = typed.data.own_name
    named = typed.data.model_copy(update={"styles": ("everyday", name)})
    return "everyday", "styled" if name in ("s0", "everyday") or is_from_a_chat(named, data_folder(typed)) else name


def _has_set_phrases(typed: Config) -> bool:
    if not typed.lacks_pairs:
        return False
    try:
        with silenced():
            return rich_in_set_phrases(locate_in(typed.data, "text", data_folder(typed)))
    except UserError:  # Too few. Training reports whatever else is wrong with the text.
        return False


def _starts_from_a_chat_base(typed: Config, overrides: Flat) -> bool:
    from mpdl_jax.models.pretrained import load_architecture, load_tokenizer

    if typed.model.init_from:
        run = RunFolder.open(typed.model.init_from)
        return bool(run.config.model.adapter_rank and run.tokenizer.template.jinja)
    if "model.base" not in overrides:
        return True
    with silenced():  # Training warns of the same things.
        base = typed.model.base
        return load_architecture(base).model_type != "gpt2" and bool(load_tokenizer(base).template.jinja)


def _announce(config: Config) -> None:
    adapters = f" with adapters of rank {config.model.adapter_rank}" if config.model.adapter_rank else ""
    err.print(
        printable_lines(
            f"No preset was named. For this machine: {config.model.base}{adapters}, "
            f"{config.training.steps} steps of {config.training.batch_size}, "
            f"dialogue from {' and '.join(config.data.dialogue)}. "
            f"The styles are called {' and '.join(config.data.styles)}."
        )
    )
