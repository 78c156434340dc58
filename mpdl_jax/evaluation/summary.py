"""Scores -> tables of plain text, which the terminal, the report and the paper's tables all draw from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import rich.segment
import rich.table
from rich import box
from rich.text import Text

from mpdl_jax.evaluation.metrics.scorer import COLUMNS, TRIVIAL_BASELINES, Scores
from mpdl_jax.evaluation.predictions import STYLES, Row
from mpdl_jax.runs.results import caveats
from mpdl_jax.terminal import out, printable


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def number(value: float | None) -> str:
    return "" if value is None else f"{value + 0.0:.2f}" if abs(value) < 10 else f"{value:.1f}"


def style_name(scores: Scores, style: int) -> str:
    return scores.get("styles", ("S0", "S1"))[style]


def score_tables(scores: Scores) -> list[Table]:
    tables = [_reply_table(scores, style) for style in reversed(STYLES) if f"s{style}" in scores]
    if rewrites := scores.get("rewrite"):
        judges = [name for name in scores["judges"] if name != "relevance"]
        rows = [
            [style_name(scores, int(key[1])), f"{found['texts']:,} ({found['split']})"]
            + [number(found[name]) for name in ("bleu", "bleu_of_copying", *judges)]
            for key, found in rewrites.items()
        ]
        tables.append(
            Table(
                "Rewriting",
                ["into", "texts", "BLEU", "BLEU of copying", *(COLUMNS[name] for name in judges)],
                rows,
            )
        )
    return tables


def remarks(scores: Scores) -> list[str]:
    lines = []
    for name, about in scores["judges"].items():
        if name == "relevance":
            lines.append(f"Relevance judge: {about['model']}; {about['accuracy']:.1f}% right on held-out pairs.")
            continue
        line = f"{COLUMNS[name]} judge: trained on {sum(about['trained_on']):,} sentences"
        if about.get("reduced"):
            line += f" for {about['epochs']} epoch(s), where the protocol has the whole corpus for 3"
        if "accuracy" in about:
            each = ", ".join(f"{about[f'accuracy_s{s}']:.1f}% of {style_name(scores, s)}" for s in STYLES)
            line += f"; {about['accuracy']:.1f}% right on held-out text ({each})"
        lines.append(f"{line}.")
    if "svm" in scores["judges"] and "bert" not in scores["judges"]:
        lines.append("The BERT judge was left out, and J with it.")
    if "left_out" in scores:
        lines.append(scores["left_out"])
    if perplexity := scores.get("reference_perplexity"):
        lines.append(
            "Perplexity of the references: "
            f"{', '.join(f'{number(v)} {style_name(scores, int(k[1]))}' for k, v in perplexity.items())}."
        )
    lines += [f"sacreBLEU: {signature}" for signature in dict.fromkeys(scores.get("sacrebleu_signature", {}).values())]
    return lines


def cautions(scores: Scores) -> list[str]:
    """What nobody may read the scores without."""
    return [*caveats(scores.get("differences", ())), *scores.get("notices", ())]


def random_rows(rows: Sequence[Row], count: int) -> list[Row]:
    return [rows[row] for row in np.random.default_rng(0).permutation(len(rows))[:count].tolist()]


def print_table(table: Table) -> None:
    drawn = rich.table.Table(
        title=Text(printable(table.title)),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for column, name in enumerate(table.header):
        drawn.add_column(Text(printable(name)), justify="right" if column else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    # Figures are never cut to fit a narrow terminal.
    natural = out.measure(drawn, options=out.options.update(width=1000)).maximum
    drawn.width = natural
    out.print(rich.segment.Segments(out.render(drawn, out.options.update(width=natural))), crop=False)


def print_summary(scores: Scores, rows: Sequence[Row] = ()) -> None:
    for table in score_tables(scores):
        print_table(table)
    for line in remarks(scores):
        out.print(printable(line))
    for row in random_rows(rows, 5):
        out.print(f"\n{printable(row.context)}")
        for style in (style for style in STYLES if row.predictions[style]):
            out.print(printable(f"  {style_name(scores, style)}: {row.predictions[style][0]}"))
    for notice in cautions(scores):
        out.print(f"\n{printable(notice)}", style="yellow")


def _reply_table(scores: Scores, style: int) -> Table:
    key = f"s{style}"
    names = [name for name in COLUMNS | scores[key] if name in scores[key]]

    def row(label: str, values: Mapping[str, float]) -> list[str]:
        return [label, *(number(values.get(name)) for name in names)]

    rows = [row("model", scores[key])]
    rows += [
        row(label, {name: ends[end] for name, ends in scores["intervals"][key].items()})
        for end, label in enumerate(("  95% from", "  95% to"))
    ]
    rows += [row(TRIVIAL_BASELINES[name], values) for name, values in scores["floors"][key].items()]
    rows += [row(f"{name} (published)", values) for name, values in scores.get("published", {}).get(key, {}).items()]
    split = f"{scores['split']} " if "split" in scores else ""
    return Table(
        f"Replies in {style_name(scores, style)}, {scores['contexts'][key]:,} {split}contexts",
        ["", *(COLUMNS.get(name, name) for name in names)],
        rows,
    )
