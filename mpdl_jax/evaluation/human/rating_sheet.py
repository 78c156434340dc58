"""A blind sheet on which people rate replies, and the two files beside it that they must not see."""

import hashlib
import json
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic

from data_pipeline.errors import UserError
from data_pipeline.storage import read_json, write_text
from mpdl_jax.evaluation.comparison.systems import Systems
from mpdl_jax.evaluation.human.spreadsheets import require_new, write_sheet
from mpdl_jax.evaluation.predictions import as_scored
from mpdl_jax.terminal import warn

CRITERIA = ("fluency", "relevance", "style")
REFERENCE = "reference"
STYLE_EXAMPLES = 3


class Scale(NamedTuple):
    low: int = 0
    high: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        low, _, high = text.replace("..", "-").replace(" to ", "-").partition("-")
        if not (low.isdecimal() and high.isdecimal() and len(text) < 10 and int(low) < int(high)):
            raise UserError(f"--scale needs LOW-HIGH, such as 1-5 or 0-100, not {text[:20]!r}.")
        return cls(int(low), int(high))

    def __str__(self) -> str:
        return f"from {self.low} to {self.high}"


class About(pydantic.BaseModel):
    """What a sheet was made from. The defaults are those of a sheet that has only a key."""

    scale: Scale = Scale()
    style: str = ""
    origins: dict[str, list[dict[str, Any]]] = {}  # By system. The first is the one that the others are tested against.
    notes: list[str] = []
    contexts: dict[str, str] = {}  # By id, since a spreadsheet may alter the sheet's own.

    @staticmethod
    def path(key: Path) -> Path:
        return key.with_name(f"{key.name.removesuffix('.json').removesuffix('.key')}.about.json")

    @classmethod
    def read(cls, key: Path) -> Self:
        try:
            return cls.model_validate(read_json(cls.path(key)) if cls.path(key).exists() else {})
        except pydantic.ValidationError as error:
            raise UserError(f"{cls.path(key)} is damaged. Remove it, and give the sheet's --scale.") from error


def key_path(sheet: Path) -> Path:
    return sheet.with_suffix(".key.json")


def write_rating_sheet(sheet: Path, systems: Systems, style: int, contexts: int, seed: int, about: About) -> int:
    """Returns the number of items."""
    require_new(sheet)
    require_new(key := key_path(sheet), About.path(key))
    systems = {
        str(seeds[0].path) + " (system)" if name == REFERENCE else name: seeds for name, seeds in systems.items()
    }
    answered = {
        name: {as_scored(row.context): row for row in seeds[0].rows if row.predictions[style]}
        for name, seeds in systems.items()
    }
    shared = [
        context for context in next(iter(answered.values())) if all(context in rows for rows in answered.values())
    ]
    if not shared:
        raise UserError("These systems answer no context in common in that style. Use predictions for one test set.")
    if len(shared) < len(every := set().union(*answered.values())):
        lacking = ", ".join(name for name, rows in answered.items() if len(rows) < len(every))
        warn(note := f"Only {len(shared)} of {len(every)} contexts could be drawn, since {lacking} lacks the others.")
        about = about.model_copy(update={"notes": [*about.notes, note]})
    rng, items, examples = np.random.default_rng(seed), [], []
    for place, number in enumerate(rng.permutation(len(shared))):
        rows = {name: found[shared[number]] for name, found in answered.items()}
        context = next(iter(rows.values())).context
        references = [reply for row in rows.values() for reply in row.references[style]][:1]
        if place < contexts:
            items += [(name, context, row.predictions[style][0]) for name, row in rows.items()]
            items += [(REFERENCE, context, reply) for reply in references]
        else:
            examples += references
    items = [items[number] for number in rng.permutation(len(items))]
    # The prefix ties a sheet to its key, and keeps a spreadsheet from reading an id as a number.
    prefix = hashlib.sha256(json.dumps(items).encode()).hexdigest()[:6]
    ids = [f"x{prefix}_{number + 1}" for number in range(len(items))]
    rated = {reply for _, _, reply in items}  # An example among them would give the references away.
    lines = _instructions(about, [text for text in dict.fromkeys(examples) if text not in rated][:STYLE_EXAMPLES])
    if len(lines) > len(items):
        lines = [" ".join(lines)]
    write_sheet(
        sheet,
        ("id", "context", "reply", *CRITERIA, "instructions"),
        ([id_, *item[1:], "", "", "", line] for id_, item, line in zip_longest(ids, items, lines, fillvalue="")),
    )
    write_text(key, json.dumps({id_: item[0] for id_, item in zip(ids, items, strict=True)}, indent=1))
    origins = {name: [seeds[0].origin] for name, seeds in systems.items()}
    made = {"origins": origins, "contexts": {id_: item[1] for id_, item in zip(ids, items, strict=True)}}
    write_text(About.path(key), about.model_copy(update=made).model_dump_json(indent=1))
    return len(items)


def _instructions(about: About, examples: list[str]) -> list[str]:
    low, high = about.scale
    return [
        f"Each row has a message (context) and a reply to it. Give the reply three ratings, each {about.scale}.",
        f"{low} is the worst and {high} the best."
        + (
            " Decimals are welcome: up to 0.33 is poor, up to 0.66 fair, and above that good."
            if about.scale == Scale()
            else ""
        ),
        "Fluency: is the reply well-formed and easy to read, whatever it says?",
        "Relevance: does it make sense as an answer to the message, whatever its style?",
        f"Style: is it written in the style “{about.style}”, whatever it says?",
        *(f"An example of that style: {text}" for text in examples),
        "Rate each row by itself, and work alone. Leave a cell empty if you cannot judge it.",
        "Change no other cell, and save the sheet as CSV.",
    ]
