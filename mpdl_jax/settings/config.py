"""Every setting of a run, typed and validated. docs/configuration.md explains each key."""

import re
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from data_pipeline.spec import STYLE_SOURCES, DataSpec, Settings
from mpdl_jax.settings.styles import parse_style

Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Tokens = Annotated[int, Field(ge=1, le=2**15)]


class Decoding(Settings):
    """How text is decoded. The defaults are the plain argmax."""

    top_k: NonNegativeInt = 1  # 0: the whole vocabulary
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    temperature: PositiveFloat = 1.0
    beams: Annotated[int, Field(ge=1, le=64)] = 1  # Above 1, beam search replaces sampling.
    length_penalty: float = 1.0
    min_tokens: NonNegativeInt = 0
    soft_max_tokens: NonNegativeInt = 0  # Above 0, a text that has this many tokens ends with its sentence.
    no_repeat_ngram: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_combinations(self, info: ValidationInfo) -> Self:
        if self.soft_max_tokens and self.beams > 1 and info.context != "draft":
            raise ValueError("Beam search has no soft limit. Set soft_max_tokens to 0, or beams to 1")
        return self


def samples(decoding: Decoding) -> bool:
    return decoding.top_k != 1 and decoding.beams == 1


def _usual_dropout(model: dict[str, Any]) -> float:
    """A frozen base cannot learn to live with dropout, and small adapters need none."""
    return 0.0 if model.get("adapter_rank") else 0.1


class ModelConfig(Settings):
    base: str = "microsoft/DialoGPT-small"  # A hub name or a folder.
    init_from: str | None = None  # A run whose weights this one starts from.
    adapter_rank: Annotated[int, Field(ge=0, le=1024)] = 0  # Of LoRA. 0 trains every weight of both towers.
    weight_bits: Literal[8, 16] = 16  # Of a frozen base. 16 stands for the compute type, which may be float32.
    keep_base: bool = False  # The adapters are off for everyday replies, which stay the base's own.
    system_prompt: str | None = None  # None: whatever a chat base's template does without one.
    form: Literal["joint", "routed"] = "joint"
    dropout: Fraction = Field(default_factory=_usual_dropout)
    attention_dropout: Fraction = Field(default_factory=_usual_dropout)


def is_address(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


class Teacher(Settings):
    name: Annotated[str, Field(min_length=1)] = "none"  # Or `base`, a hub name, a folder or an address.
    model: str | None = None  # At that address.
    persona: Annotated[str, Field(pattern=r"\S", max_length=1000)] | None = None
    messages: PositiveInt = 1000
    candidates: Annotated[int, Field(ge=1, le=64)] = 4  # For each message.
    lines: PositiveInt = 1000  # Real ones that it puts into plain words, where there are no transfer pairs.
    choose: bool = True  # False takes the first candidate without a plain fault.


class Method(Settings):
    transfer: Literal["paired", "unpaired", "none"] = "paired"
    dual: Literal["multi_pass", "inverse", "none"] = "multi_pass"
    freeze_steps: NonNegativeInt = 300
    transfer_weight: NonNegativeFloat = 1.0
    dual_weight: NonNegativeFloat = 0.5
    dual_ramp_steps: NonNegativeInt = 700
    pseudo_context_weight: NonNegativeFloat = 1.0  # Of L_dual,1, on top of dual_weight.
    use_dx: bool = True
    use_dy: bool = True
    discriminator: Literal["ffn", "transformer2", "transformer8"] = "ffn"
    discriminator_pretrain_steps: NonNegativeInt = 0  # Above 0, they are frozen afterwards.
    denoising_weight: NonNegativeFloat = 0.0  # Part of L_tra. `unpaired` denoises even at 0.
    dy_on_pairs: bool = False  # D_ỹ learns from both sides of the transfer pairs, and not from pseudo replies.
    real_replies: bool = False  # The forward chain rewrites the corpus's reply, and not one that it makes.
    reply_pass: Decoding = Decoding(top_k=20, temperature=0.8, min_tokens=1)
    rewrite_pass: Decoding = Decoding(min_tokens=1, no_repeat_ngram=3)


class Training(Settings):
    steps: NonNegativeInt = 8000
    batch_size: PositiveInt = 120
    styled_batch_factor: PositiveInt = 1  # A step has so many batches of the pairs whose reply has the style.
    learning_rate: PositiveFloat = 1.14e-4
    warmup_steps: NonNegativeInt = 1000
    decay_steps: PositiveInt | None = None  # None: inverse square root. Else linear, to a tenth at this step.
    tag_rate_factor: PositiveFloat = 20.0
    adapter_rate_factor: PositiveFloat = 5.0
    discriminator_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: PositiveFloat = 1.0
    label_smoothing: Fraction = 0.1


def _whole_examples(texts: tuple[str, ...]) -> tuple[str, ...]:
    if texts and (len(texts) % 2 == 0 or not all(map(str.strip, texts))):
        raise ValueError("a prompt is a system line, and then a message and its reply for each example")
    return texts


Prompt = Annotated[tuple[str, ...], AfterValidator(_whole_examples)]


class Generation(Settings):
    reply: Decoding = Decoding(top_k=20, temperature=0.8, min_tokens=1)
    rewrite: Decoding = Decoding(min_tokens=1, no_repeat_ngram=3)
    max_tokens: Tokens = 512  # Only for a text that the model never ends.
    rerank: Annotated[int, Field(ge=1, le=256)] = 1
    rerank_backward: bool = True  # Whether the reranker asks the backward tower, which doubles its time.
    strength: float = 1.0
    prompted: bool = False  # The untrained base replies, under these prompts.
    prompt_s0: Prompt = ()
    prompt_s1: Prompt = ()


class Evaluation(Settings):
    split: Literal["test", "validation"] = "test"
    max_tokens: Tokens | None = None  # The protocol's length. With it, a text is also rewritten in one piece.
    max_contexts: PositiveInt | None = None
    max_rewrites: NonNegativeInt | None = None
    gpt2: str = "distilbert/distilgpt2"  # Where the base is no GPT-2, scores use this one's tokens and embeddings.
    bert: bool = True
    bert_model: str = "google-bert/bert-base-cased"
    bert_epochs: PositiveInt = 3
    bert_max_sentences: PositiveInt | None = None
    relevance: bool = True
    relevance_model: str = "google-bert/bert-base-uncased"


class Machine(Settings):
    """What may change when a run is resumed."""

    out: str | None = None
    data_dir: str | None = None
    compute_type: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    use_amx: bool = False  # On a CPU that has it, adapters that were trained in float32 also run in bfloat16.
    memory_gb: PositiveFloat | None = None  # Of each device; None is all that it has.
    micro_batch_tokens: PositiveInt | None = None  # For each device; None fits the device.
    rematerialize: bool = False
    shard_state: bool = False  # As FSDP does.
    save_every: PositiveInt = 1000
    save_minutes: PositiveFloat = 30.0
    keep_checkpoints: PositiveInt = 2
    keep_best: bool = True
    wandb: Annotated[str, Field(pattern=r"^\w[\w. -]{0,127}$")] | None = None  # A project at Weights & Biases.
    validate_every: NonNegativeInt = 500


def _as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[-+]?\d+(\.\d*)?[eE][-+]?\d\d?", value) else value


class Config(Settings):
    name: Annotated[str, Field(pattern=r"^\w[\w.+-]{0,199}$")] = "run"
    seed: Seed = 0
    model: ModelConfig = ModelConfig()
    data: DataSpec = DataSpec()
    teacher: Teacher = Teacher()
    method: Method = Method()
    training: Training = Training()
    generation: Generation = Generation()
    evaluation: Evaluation = Evaluation()
    machine: Machine = Machine()
    # For a researcher's algorithm to read.
    own: dict[str, Annotated[bool | int | float | str | None, AfterValidator(_as_number)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_combinations(self, info: ValidationInfo) -> Self:
        if info.context == "draft":
            return self
        if self.method.transfer == "none" and self.method.dual != "inverse":
            raise ValueError("method.transfer=none leaves no way to the style but method.dual=inverse")
        if self.model.keep_base and not self.model.adapter_rank:
            raise ValueError("model.keep_base needs adapters. Set model.adapter_rank, or model.keep_base=false")
        if self.model.weight_bits == 8 and not self.model.adapter_rank:
            raise ValueError(
                "model.weight_bits=8 is for a frozen base. Set model.adapter_rank, or model.weight_bits=16"
            )
        if self.generation.rerank > 1 and not samples(self.generation.reply):
            raise ValueError(
                "Reranking chooses among sampled replies. Sample them (top-k above 1, one beam), or set rerank to 1"
            )
        if self.teacher.model and not is_address(self.teacher.name):
            raise ValueError("--teacher-model names a model at an address. Give that address as --teacher")
        s0, s1 = self.data.styles
        if s0 == s1 or s0 == "s1" or s1 == "s0":
            raise ValueError("data.styles needs two different names, the everyday style first")
        sources = attrgetter(*STYLE_SOURCES)
        first = (s1, sources(self.data))  # In a further style's view, it is that style.
        taken = {s0.lower(), s1.lower()}
        for style in (one for one in self.data.more_styles if (one.name, sources(one)) != first):
            if style.name.lower() in taken or re.fullmatch(r"s\d+", style.name):
                raise ValueError(f"The name {style.name} is taken. Give that style another")
            if not any(sources(style)):
                raise ValueError(f"The style {style.name} has no text. Give it style_text, transfer or styled_dialogue")
            taken.add(style.name.lower())
        return self

    @property
    def lacks_pairs(self) -> bool:
        """Then the run trains as `unpaired`."""
        return (
            self.method.transfer == "paired"
            and bool(self.data.style_text or self.data.speaker)
            and not (self.data.transfer or self.data.phrase_pairs or self.data.styled_dialogue or self.has_teacher)
        )

    @property
    def has_teacher(self) -> bool:
        return self.teacher.name != "none"

    @property
    def teacher_name(self) -> str:
        return self.model.base if self.teacher.name == "base" else self.teacher.name

    @property
    def has_styled_replies(self) -> bool:
        """Then they are trained from the first step."""
        return self.has_teacher or bool(self.data.speaker or self.data.makes_pairs or self.data.styled_dialogue)

    def of_style(self, number: int) -> "Config":
        """As that target style sees the run. They are counted from 0."""
        own = self.model_copy(update={"data": self.data.of_style(number)})
        return (
            own.model_copy(update={"method": own.method.model_copy(update={"transfer": "unpaired"})})
            if own.lacks_pairs
            else own
        )

    @property
    def each_style(self) -> list["Config"]:
        return list(map(self.of_style, range(len(self.data.target_names))))

    def style_index(self, name: str) -> int:
        """0 for the everyday style, and 1 for any other."""
        return int(parse_style(name, self.data) is not None)
