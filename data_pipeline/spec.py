"""Which corpora a run uses: the `data` section of its config."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

MOST_TOKENS = 500
TAGS = 4  # reply, rewrite, S0, S1. Each further target style has one more.


class Settings(BaseModel):
    """Immutable, and a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _as_tuple(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


# A corpus's name, `tfds:NAME`, files or folders, or nothing.
Source = Annotated[tuple[str, ...], BeforeValidator(_as_tuple)]


def _as_columns(value: Any) -> Any:
    items = value.split(",") if isinstance(value, str) else value
    return tuple(map(str, items)) if isinstance(items, list | tuple) else items


class Reading(Settings):
    """What settles a file that could be read in two ways."""

    columns: Annotated[tuple[str, ...], BeforeValidator(_as_columns)] = ()
    header: bool | None = None
    layout: Literal["lines", "prose", "script", "table", "aligned"] | None = None
    prose: Literal["speech", "narration", "all"] | None = None
    markup: Literal["keep", "strip"] | None = None


class Readings(Settings):
    dialogue: Reading = Reading()
    transfer: Reading = Reading()
    style_text: Reading = Reading()
    styled_dialogue: Reading = Reading()
    test: Reading = Reading()


class TargetStyle(Settings):
    """A further one. Its name also names a folder."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]{0,49}$")]
    style_text: Source = ()
    transfer: Source = ()
    styled_dialogue: Source = ()


STYLE_SOURCES = ("style_text", "transfer", "styled_dialogue")  # What each target style has of its own.


class DataSpec(Settings):
    dialogue: Source = ("chitchat",)
    transfer: Source = ()
    style_text: Source = ()  # Empty: the S1 side of the transfer corpus.
    styled_dialogue: Source = ()  # Its replies are in S1. It may be a teacher.jsonl, which has transfer pairs too.
    test: Source = ()  # Empty: held-out contexts, without references.
    speaker: str | None = None  # Their lines are the style text, and their replies are training pairs.
    reading: Readings = Readings()
    styles: tuple[str, str] = ("everyday", "styled")
    more_styles: tuple[TargetStyle, ...] = ()
    max_tokens: Annotated[int, Field(ge=2, le=MOST_TOKENS)] = 44  # Of each side of a training row: see sizing.py.
    private: Literal["drop", "keep"] = "drop"  # What happens to own files' records that hold a secret.
    # How records become rows. 1 splits no long text, keeps no line break, and holds out no reply of a speaker.
    version: Literal[1, 2] = 2
    history: Annotated[int, Field(ge=0, multiple_of=2)] = 0  # The most earlier turns before a training context.
    validation_size: NonNegativeInt = 500  # Rows held out of each corpus; at most a tenth of it.
    dialogue_size: PositiveInt | None = None  # Nested, seeded subsets of the training rows.
    transfer_size: PositiveInt | None = None
    clearest_pairs: PositiveInt | None = None  # Train on at most so many transfer pairs: see selection.py.
    phrase_pairs: bool = False  # Without transfer pairs, make some, and styled replies: see phrases.py.

    @property
    def target_names(self) -> tuple[str, ...]:
        return (self.styles[1], *(style.name for style in self.more_styles))

    @property
    def all_names(self) -> tuple[str, ...]:
        return (self.styles[0], *self.target_names)

    def of_style(self, number: int) -> "DataSpec":
        """With that target style in the first one's place. They are counted from 0."""
        if not number:
            return self
        own = self.more_styles[number - 1]
        firsts = {"test": (), "speaker": None, "reading": Readings(dialogue=self.reading.dialogue)}
        changes = {role: getattr(own, role) for role in STYLE_SOURCES} | {"styles": (self.styles[0], own.name)}
        return self.model_copy(update=firsts | changes)

    @property
    def own_name(self) -> str:
        """For the run and its style: the speaker's, or the last file's."""
        files = self.style_text or self.transfer or self.styled_dialogue or ("",)
        name = self.speaker or Path(files[-1]).name.split(".")[0]
        return re.sub(r"[^\w+-]+", "_", name).strip("_+-")[:50] or "mine"

    @property
    def has_style(self) -> bool:
        return bool(self.style_text or self.transfer or self.speaker or self.styled_dialogue)

    @property
    def makes_pairs(self) -> bool:
        return self.phrase_pairs and not self.transfer
