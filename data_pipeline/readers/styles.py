"""A file with a column that names each row's style -> the rows of one style."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from data_pipeline.readers.fields import plain_name
from data_pipeline.readers.unread import leave_out
from data_pipeline.records import Corpus

Row = TypeVar("Row")
_NAMES = ("style", "stylename", "stylelabel", "styleid", "targetstyle")


@lru_cache
def is_style_column(name: str) -> bool:
    return plain_name(name) in _NAMES


def in_one_style(
    rows: Sequence[tuple[str, Row]], label_of: Callable[[Row], object], corpus: Corpus
) -> Sequence[tuple[str, Row]]:
    """Dialogue is in the everyday style, and the other corpora are in the target style."""
    labels = ["" if (label := label_of(row)) is None else str(label).strip().lower() for _, row in rows]
    counts = Counter(filter(None, labels))
    if corpus.kind == "test" or len(counts) < 2:
        return rows
    side = int(corpus.kind != "dialogue")
    wanted = {name.lower() for name in corpus.style_names[side : side + 1]} & counts.keys()
    if not wanted and {*map(corpus.style_number, counts)} == {"0", "1"} and len(counts) == 2:
        wanted = {label for label in counts if corpus.style_number(label) == str(side)}
    if not wanted:
        listed = ", ".join(f"{label[:40]} ({count:,})" for label, count in counts.most_common(12))
        raise corpus.error(
            rows[0][0],
            f"the style column has {len(counts)} styles: {listed}. Choose one with "
            f"--styles {'everyday LABEL' if side else 'LABEL styled'}, or delete the column to take them all as one.",
        )
    for (where, row), label in zip(rows, labels, strict=True):
        if label not in wanted:
            leave_out(row, "of another style", where, corpus)
    return [row for row, label in zip(rows, labels, strict=True) if label in wanted]
