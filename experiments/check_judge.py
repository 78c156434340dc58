"""Sets a chat model as a pairwise judge against people's ratings and against nonsense, beside the relevance judge."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from random import Random
from typing import Annotated

import numpy as np
from scipy.stats import binomtest
from typer import Option

from data_pipeline.corpora import obtain
from data_pipeline.files import read_text, split_lines
from experiments.check_relevance import TWO_STYLES, Rated, read_usr
from mpdl_jax.api.configs import settings_of
from mpdl_jax.cli.options import DataDir
from mpdl_jax.entry_point import run_script, start_devices
from mpdl_jax.evaluation.judges.pairwise import Pair, judge_sense, judge_style
from mpdl_jax.evaluation.judges.relevance import relevance_judge
from mpdl_jax.evaluation.judges.restyling import shuffled
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.inference.prompting.opening import asking
from mpdl_jax.settings.config import Evaluation

CLEAR_LEAD = 0.6  # On a scale from 1 to 3, between the means of three raters.
SHOWN_LINES = 10


def check_judge(
    judge: Annotated[str, Option(metavar="NAME|FOLDER|URL")] = "HuggingFaceTB/SmolLM3-3B",
    judge_model: Annotated[str | None, Option(metavar="NAME", help="The model at that address.")] = None,
    pairs: Annotated[int, Option(min=1, help="Of rated replies, drawn at random.")] = 100,
    data_dir: DataDir = None,
) -> None:
    """Print how often each judge prefers the reply that is known to be better."""
    start_devices()
    folder = Path(settings_of(None, data_dir=data_dir).get("machine.data_dir", "data")).expanduser()
    (usr,) = obtain("ratings", [folder / "ratings" / "pc_usr_data.json"])
    everyday, rng = [line.split("\t") for line in split_lines(read_text(TWO_STYLES))], Random(0)
    rated = clear_pairs(read_usr(usr))
    known = {
        "the reply that people rate higher": rng.sample(rated, min(pairs, len(rated))),
        "a sensible reply to an echo": [Pair(message, plain, message) for message, plain, _ in everyday],
        "a sensible reply to its shuffled words": [Pair(m, plain, shuffled(plain, rng)) for m, plain, _ in everyday],
    }
    relevance, rows = relevance_judge(Evaluation().relevance_model, folder), []
    with asking("judge", judge, judge_model, "public and built-in replies") as journal:
        for name, own in known.items():
            contexts, *sides = zip(*own, strict=True)
            theirs = (1 + np.sign(relevance(contexts, sides[0]) - relevance(contexts, sides[1]))) / 2
            rows.append([name, str(len(own)), _share(judge_sense(journal, own).wins.tolist()), _share(theirs)])
        styled = [Pair(message, archaic, plain) for message, plain, archaic in everyday[SHOWN_LINES:]]
        wins = judge_style(journal, styled, [archaic for _, _, archaic in everyday[:SHOWN_LINES]]).wins
        rows.append(["for style, Shakespeare's English to plain", str(len(styled)), _share(wins.tolist()), ""])
    print_table(
        Table("Preferences in %, with 95% intervals", ["", "pairs", judge_model or judge, "the relevance judge"], rows)
    )


def clear_pairs(rated: Rated) -> list[Pair]:
    """Two replies to one turn, the better first."""
    ordered = sorted(rated, key=lambda row: -row[2])
    return [Pair(a[0], a[1], b[1]) for a, b in combinations(ordered, 2) if a[0] == b[0] and a[2] - b[2] > CLEAR_LEAD]


def _share(wins: Sequence[float]) -> str:
    low, high = binomtest(round(sum(wins)), len(wins)).proportion_ci(method="wilson")
    return f"{100 * np.mean(wins):.0f} ({100 * low:.0f} to {100 * high:.0f})"


if __name__ == "__main__":
    run_script(check_judge, "check_judge.py")
