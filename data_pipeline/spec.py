"""Which corpora a run uses: the `data` section of its config."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt


class Settings(BaseModel):
    """Immutable, and a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _as_tuple(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


# A corpus's name, a file, two line-aligned files, `tfds:NAME`, or nothing.
Source = Annotated[tuple[str, ...], BeforeValidator(_as_tuple), Field(max_length=2)]


class DataSpec(Settings):
    dialogue: Source = ("chitchat",)
    transfer: Source = ()
    style_text: Source = ()  # Empty: the S1 side of the transfer corpus.
    test: Source = ()  # Empty: held-out contexts, without references.
    styles: tuple[str, str] = ("everyday", "styled")
    max_tokens: Annotated[int, Field(ge=2, le=500)] = 44  # For each side of a training row.
    history: Annotated[int, Field(ge=0, multiple_of=2)] = 0  # The most earlier turns before a training context.
    validation_size: NonNegativeInt = 500  # Rows held out of each corpus; at most a tenth of it.
    dialogue_size: PositiveInt | None = None  # Nested, seeded subsets of the training rows.
    transfer_size: PositiveInt | None = None
    clearest_pairs: PositiveInt | None = None  # Train on at most so many transfer pairs: see selection.py.
