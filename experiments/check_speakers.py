"""How well `--speaker` finds a novel's chief speakers, against a table of the Project Dialogism Novel Corpus."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

import csv
from collections import Counter, defaultdict
from pathlib import Path

import mpdl_jax
from data_pipeline.text import runs_of, words_of
from mpdl_jax.entry_point import run_script

SPEAKERS = 5


def check_speakers(book: Path, quotations: Path) -> None:
    """Print the precision and recall for each of the speakers with most quotations."""
    with quotations.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    holding = defaultdict[tuple[str, ...], set[int]](set)
    for number, row in enumerate(rows):
        for size in (1, 2, 3):
            for run in _runs(row["quoteText"], size):
                holding[run].add(number)

    def sources(line: str) -> set[int]:
        """Editions differ in spelling, so half of a line's runs of words are enough."""
        runs = _runs(line, 3) or _runs(line, 2) or _runs(line, 1)
        counts = Counter(number for run in runs for number in holding[run])
        most = max(counts.values(), default=0)
        return {number for number, count in counts.items() if count == most >= len(runs) / 2}

    print("| speaker | sentences taken | of which theirs, % | of their words, % |\n|---|---|---|---|")
    for name, _ in Counter(row["speaker"] for row in rows).most_common(SPEAKERS):
        own = {number for number, row in enumerate(rows) if row["speaker"] == name}
        lines = [line for (line,) in mpdl_jax.read(book, "text", speaker=name)]
        right = [line for line in lines if sources(line) & own]
        recall = len(words_of(" ".join(right))) / sum(len(words_of(rows[number]["quoteText"])) for number in own)
        print(f"| {name} | {len(lines)} | {100 * len(right) / len(lines):.1f} | {100 * recall:.1f} |")


def _runs(text: str, size: int) -> set[tuple[str, ...]]:
    return set(runs_of([text.replace("_", "").replace("’", "'")], size))


if __name__ == "__main__":
    run_script(check_speakers, "check_speakers.py")
