"""How a base model is spoken to: the tokens around a source and its target."""

from typing import Self

from pydantic import Field, NonNegativeInt

from data_pipeline.errors import UserError
from data_pipeline.spec import Settings

Ids = tuple[NonNegativeInt, ...]
LEAST_ROOM = 32  # Positions that a prompt must leave for a message and its reply.


class Template(Settings):
    """An example is `prefix source suffix target end`. A run stores this, so using it needs no transformers."""

    prefix: Ids = ()  # A chat template's system turn, and the start of the user's.
    suffix: Ids = Field(min_length=1)
    end_id: NonNegativeInt
    other_ends: Ids = ()  # They end a turn too, but no target is given them.
    between_turns: tuple[Ids, Ids] | None = None  # After an earlier message, and after an earlier reply.
    # A text is encoded after `lead`, and `lead_tokens` are dropped, so that it gets the ids it has in the template.
    lead: str = ""
    lead_tokens: NonNegativeInt = 0
    jinja: str | None = None  # The chat template, with the run's system prompt built in.
    special_tokens: tuple[tuple[str, str], ...] = ()  # Those that `jinja` may name, such as bos_token.

    @classmethod
    def plain(cls, end_id: int) -> Self:
        """DialoGPT's format, in which one token ends both turns."""
        return cls(suffix=(end_id,), end_id=end_id)

    def room_in(self, positions: int, advice: str, needed: int = LEAST_ROOM) -> int:
        """Returns the positions that are left for a source and its target. `advice` is for when they are too few."""
        if (room := positions - len(self.prefix + self.suffix)) < needed:
            raise UserError(f"The model has only {positions} positions, which leaves no room for the text. {advice}.")
        return room

    @property
    def ends(self) -> Ids:
        return (self.end_id, *self.other_ends)

    @property
    def ids(self) -> Ids:
        between = self.between_turns or ((), ())
        return (*self.prefix, *self.suffix, *self.ends, *between[0], *between[1])
