"""A test set for a new style, made as SDGC was: people write a context for each reply, prompted by six guesses."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from mpdl_jax.evaluation.human.spreadsheets import read_sheet, require_new, write_sheet
from mpdl_jax.settings.config import Decoding
from mpdl_jax.terminal import warn

GUESSES, MAX_ROUNDS = 6, 30
TEMPERATURES = (1.0, 1.5, 2.5)  # Each serves a third of the rounds: a reply that is still short needs more variety.
REPLIES = ("everyday reply", "styled reply")
Guess = Callable[[Sequence[str], Decoding, int], list[str]]  # (replies, decoding, seed) -> contexts


def write_context_sheet(sheet: Path, replies: Sequence[tuple[str, str]], guess: Guess, seed: int) -> None:
    """`replies` are (S0, S1), where S0 may be empty."""
    require_new(sheet)
    guesses: list[dict[str, str]] = [{} for _ in replies]
    for attempt in range(MAX_ROUNDS):
        temperature = TEMPERATURES[attempt * len(TEMPERATURES) // MAX_ROUNDS]
        sampling = Decoding(top_k=40, temperature=temperature, min_tokens=2, no_repeat_ngram=3)
        waiting = [row for row, found in enumerate(guesses) if len(found) < GUESSES]
        for row, context in zip(
            waiting,
            guess([replies[row][0] or replies[row][1] for row in waiting], sampling, seed * MAX_ROUNDS + attempt),
            strict=True,
        ):
            if context.strip():
                guesses[row].setdefault(context.strip().casefold(), context.strip())
    if short := sum(len(found) < GUESSES for found in guesses):
        warn(f"{short} replies got fewer than {GUESSES} different contexts in {MAX_ROUNDS} tries.")
    header = [*REPLIES, *(f"guess {number + 1}" for number in range(GUESSES)), "context"]
    write_sheet(
        sheet,
        header,
        (
            [*pair, *found.values(), *[""] * (GUESSES + 1 - len(found))]
            for pair, found in zip(replies, guesses, strict=True)
        ),
    )


def read_context_sheet(sheet: Path, test_file: Path) -> tuple[int, int]:
    """Returns how many rows had a context, and how many were left blank."""
    require_new(test_file)
    rows = [
        {name: " ".join(cell.split()) for name, cell in cells.items()}
        for _, cells in read_sheet(sheet, (*REPLIES, "context"))
    ]
    filled = [row for row in rows if row["context"] and any(row[name] for name in REPLIES)]
    if not filled:
        raise UserError(f"{sheet} has no row with a context. Write one for each reply in the `context` column.")
    records = [
        {"style": style, "context": row["context"], "reply": row[name]}
        for row in filled
        for style, name in enumerate(REPLIES)
        if row[name]
    ]
    if test_file.suffix in (".jsonl", ".json"):
        text = "".join(json.dumps(record) + "\n" for record in records)
    else:
        writer = csv.DictWriter(
            buffer := io.StringIO(),
            list(records[0]),
            delimiter="," if test_file.suffix == ".csv" else "\t",
            lineterminator="\n",
        )
        writer.writeheader()
        writer.writerows(records)
        text = buffer.getvalue()
    write_text(test_file, text)
    return len(filled), len(rows) - len(filled)
