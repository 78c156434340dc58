"""A study's results as Markdown, LaTeX, CSV and plots."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from data_pipeline.storage import write_text
from experiments.ablation.studies import Study
from mpdl_jax.evaluation.compare import with_spread
from mpdl_jax.evaluation.figures import plot
from mpdl_jax.evaluation.published import PUBLISHED
from mpdl_jax.evaluation.scoring import COLUMNS, Scores
from mpdl_jax.evaluation.sheets import as_cell
from mpdl_jax.evaluation.tables import Table, number

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": "$<$",
    ">": "$>$",
}
LABEL_COLUMNS = 2


def study_table(study: Study, comparison: Scores, styles: Sequence[str], published: bool) -> Table:
    keys = [key for key in study.styles if key in comparison]
    columns = [column for column in study.columns if all(column in comparison[key]["mpdl"] for key in keys)]
    rows = []
    for key in keys:
        for name, found in comparison[key].items():
            rows.append([name, styles[int(key[1])], *(with_spread(found[column]) for column in columns)])
            if published and name in PUBLISHED[key]:
                rows.append(
                    [
                        f"{name} (published)",
                        rows[-1][1],
                        *(number(PUBLISHED[key][name].get(column)) for column in columns),
                    ]
                )
    return Table(study.title, ["system", "style", *(COLUMNS[column] for column in columns)], rows)


def write_results(
    stem: Path, study: Study, table: Table, comparison: Scores, notes: Sequence[str], sizes: Mapping[str, int]
) -> None:
    """`sizes` has the training rows of each whole corpus, by role."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    documents = {"md": markdown(table, notes), "tex": latex(table, notes), "csv": _csv(table)}
    for suffix, text in (
        documents | {"json": json.dumps(comparison | {"notes": list(notes)}, indent=1) + "\n"}
    ).items():
        write_text(stem.with_name(f"{stem.name}.{suffix}"), text)
    found = comparison.get("s1", {})
    for column in (column for column in study.columns if column in found.get("mpdl", {})):
        _plot(
            stem.with_name(f"{stem.name}-{column}.png"),
            study,
            {name: scores[column] for name, scores in found.items()},
            column,
            sizes,
        )


def markdown(table: Table, notes: Sequence[str]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", " ".join(cell.split())) for cell in cells) + " |"

    rule = ["---"] * LABEL_COLUMNS + ["---:"] * (len(table.header) - LABEL_COLUMNS)
    return "\n".join([f"**{table.title}**", "", *map(line, [table.header, rule, *table.rows]), "", *notes, ""])


def latex(table: Table, notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\~^±<>&%$#_{}]", lambda mark: _LATEX.get(mark[0], f"\\{mark[0]}"), text)

    header, *rows = (" & ".join(map(escape, cells)) + r" \\" for cells in [table.header, *table.rows])
    layout = "l" * LABEL_COLUMNS + "r" * (len(table.header) - LABEL_COLUMNS)
    caption = escape(" ".join([f"{table.title}.", *notes]))
    body = [rf"\begin{{tabular}}{{{layout}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join([r"\begin{table}", r"\centering", *body, rf"\caption{{{caption}}}", r"\end{table}", ""])


def _csv(table: Table) -> str:
    rows = [[*map(as_cell, row[:LABEL_COLUMNS]), *row[LABEL_COLUMNS:]] for row in [table.header, *table.rows]]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def _plot(path: Path, study: Study, figures: Mapping[str, Scores], column: str, sizes: Mapping[str, int]) -> None:
    """A curve over corpus size where the study varies one, and else a bar for each system."""
    role = {"figure6": "dialogue", "table9": "transfer"}.get(study.name)
    if role is None:
        with plot(path, COLUMNS[column], "") as axes:
            spreads = [found.get("spread", 0) for found in figures.values()]
            axes.barh(list(figures), [found["value"] for found in figures.values()], xerr=spreads, label="measured")
            axes.invert_yaxis()
        return
    varied = {
        getattr(s, f"{role}_size") or sizes[role]: figures[s.name]
        for s in study.systems
        if not s.variants and s.name in figures
    }
    points = [(size, found["value"], found.get("spread", 0)) for size, found in sorted(varied.items())]
    with plot(path, f"{role} pairs", COLUMNS[column]) as axes:
        axes.errorbar(*zip(*points, strict=True), marker="o", label="mpdl")
        if "srjt" in figures:
            axes.axhline(figures["srjt"]["value"], color="grey", linestyle="--", label="srjt")
