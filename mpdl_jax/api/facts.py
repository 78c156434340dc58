"""The facts that a preset's `when` sections ask about: the device, the base and the user's text."""

from collections.abc import Callable
from dataclasses import dataclass

from data_pipeline.corpora import is_from_a_chat
from data_pipeline.styled_dialogue import transfer_pairs_in
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import silenced

LEAST_BYTES = {"1.7B": 3.8e9, "3B": 6e9}  # That a device must have usable, to train such a base in 8 bits.


def usable_here(asked: Config) -> float:
    import jax

    from mpdl_jax.runs.placement import usable_bytes
    from mpdl_jax.runtime.devices import Devices

    return usable_bytes(asked, Devices.of(jax.local_devices(), asked.machine.compute_type))


def on_a_cpu() -> bool:
    """This starts JAX's devices."""
    import jax

    return jax.default_backend() == "cpu"


@dataclass(frozen=True)
class Machine:
    """Each fact is a method, which gets the settings that the user gave."""

    is_cpu: Callable[[], bool] = on_a_cpu
    routed: bool = False  # Whether some run of a sweep needs the routed form, which a chat base cannot take.
    usable: Callable[[Config], float] = usable_here  # Of one device, in bytes.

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

    def taught(self, asked: Config) -> bool:
        return bool(asked.data.styled_dialogue) or asked.has_teacher or "name" not in asked.teacher.model_fields_set

    def has_styled_dialogue(self, asked: Config) -> bool:
        """A run of no steps asks no teacher by itself, so if it is made longer it goes on without one."""
        return self.taught(asked) and bool(asked.training.steps or asked.has_teacher or asked.data.styled_dialogue)

    def needs_a_teacher(self, asked: Config) -> bool:
        return not asked.data.styled_dialogue and asked.training.steps > 0

    def room_for_1_7b(self, asked: Config) -> bool:
        return self._has_room(asked, "1.7B")

    def smollm3(self, asked: Config) -> bool:
        """The base is one, or none is named and there is room for it."""
        from mpdl_jax.models.pretrained import load_architecture

        if asked.model.init_from:
            return RunFolder.open(asked.model.init_from).architecture.model_type == "smollm3"
        if "base" in asked.model.model_fields_set:
            return load_architecture(asked.model.base).model_type == "smollm3"
        return self._has_room(asked, "3B")

    def init_from(self, asked: Config) -> bool:
        return bool(asked.model.init_from)

    def only_styled_replies(self, asked: Config) -> bool:
        """There is styled dialogue, but nothing gives transfer pairs."""
        data = asked.data
        if not data.styled_dialogue or data.transfer or data.phrase_pairs or asked.has_teacher:
            return False
        return transfer_pairs_in(data.styled_dialogue, data, data_folder(asked)) is None

    def from_a_chat(self, asked: Config) -> bool:
        named = asked.data.model_copy(update={"styles": ("everyday", asked.data.own_name)})
        return is_from_a_chat(named, data_folder(asked))

    def _has_room(self, asked: Config, size: str) -> bool:
        trains_every_weight = "adapter_rank" in asked.model.model_fields_set and not asked.model.adapter_rank
        return not trains_every_weight and self.usable(asked) >= LEAST_BYTES[size]
