"""The facts that a preset's `when` sections ask about: the device, the base and the user's text."""

from collections.abc import Callable
from dataclasses import dataclass

from data_pipeline.corpora import is_from_a_chat, locate_in
from data_pipeline.errors import UserError
from data_pipeline.phrases import rich_in_set_phrases
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import silenced


def on_a_cpu() -> bool:
    """This starts JAX's devices."""
    import jax

    return jax.default_backend() == "cpu"


@dataclass(frozen=True)
class Machine:
    """Each fact is a method, which gets the settings that the user gave."""

    is_cpu: Callable[[], bool] = on_a_cpu
    routed: bool = False  # Whether some run of a sweep needs the routed form, which a chat base cannot take.

    def __call__(self, fact: str, asked: Config) -> bool:
        with silenced():  # Training warns of the same things.
            return getattr(self, fact)(asked)

    def cpu(self, _: Config) -> bool:
        return self.is_cpu()

    def chat_base(self, asked: Config) -> bool:
        from mpdl_jax.models.pretrained import load_architecture, load_tokenizer

        model = asked.model
        if self.routed or model.form != "joint":
            return False
        if model.init_from:
            run = RunFolder.open(model.init_from)
            return bool(run.config.model.adapter_rank and run.tokenizer.template.jinja)
        if "base" not in model.model_fields_set:
            return True
        return load_architecture(model.base).model_type != "gpt2" and bool(load_tokenizer(model.base).template.jinja)

    def set_phrases(self, asked: Config) -> bool:
        if "phrase_pairs" in asked.data.model_fields_set:
            return asked.data.makes_pairs
        try:
            return asked.lacks_pairs and rich_in_set_phrases(locate_in(asked.data, "text", data_folder(asked)))
        except UserError:  # There are too few. Training reports whatever else is wrong with the text.
            return False

    def from_a_chat(self, asked: Config) -> bool:
        named = asked.data.model_copy(update={"styles": ("everyday", asked.data.own_name)})
        return is_from_a_chat(named, data_folder(asked))
