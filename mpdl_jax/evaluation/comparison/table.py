"""The one table of systems, which `compare`, the sweeps and the ratings all fill in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mpdl_jax.evaluation.comparison import markup
from mpdl_jax.evaluation.comparison.significance import MARKS_NOTE, mark
from mpdl_jax.evaluation.metrics.scorer import COLUMNS, Scores
from mpdl_jax.evaluation.summary import Table, number, print_table
from mpdl_jax.runs.sharing import without_folders
from mpdl_jax.terminal import out, printable


@dataclass(frozen=True)
class Comparison:
    title: str
    styles: Sequence[str]
    figures: Scores = field(default_factory=dict)  # s0 or s1 -> system -> score -> what `summarise` gives
    beside: Scores = field(default_factory=dict)  # s0 or s1 -> baseline -> score -> value
    published: Scores = field(default_factory=dict)  # s0 or s1 -> system -> score -> value
    shown: Sequence[str] = ("s1", "s0")  # The JSON has every style and score, and the tables these.
    columns: Mapping[str, str] = field(default_factory=COLUMNS.copy)  # score -> heading
    origins: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # system -> what made each seed
    notes: list[str] = field(default_factory=list)
    own_intervals: bool = False  # Each cell has its value's interval too, which only a narrow table has room for.

    @property
    def keys(self) -> list[str]:
        return [key for key in self.shown if key in self.figures]

    def style(self, key: str) -> str:
        return self.styles[int(key[1])]

    def scores(self, key: str) -> list[str]:
        return [score for score in self.columns if any(score in found for found in self.figures[key].values())]

    def tables(self) -> list[Table]:
        """One for each style."""
        return [
            Table(
                f"{self.title} in {self.style(key)}" if self.style(key) else self.title,
                ["system", *(self.columns[score] for score in self.scores(key))],
                self._rows(key),
            )
            for key in self.keys
        ]

    def caption(self) -> list[str]:
        made = [f"{name} is {sources}." for name in self.origins if (sources := self.sources(name)) != name]
        return [*made, *self.notes, MARKS_NOTE]

    def sources(self, system: str) -> str:
        def source(origin: Mapping[str, Any]) -> str:
            return origin["path"] + (f" (step {origin['step']}, seed {origin['seed']})" if "step" in origin else "")

        return ", ".join(map(source, self.origins.get(system, ())))

    def markdown(self) -> str:
        return markup.markdown(self.tables(), list(map(without_folders, self.caption())))

    def latex(self) -> str:
        return "\n".join(markup.latex(table, list(map(without_folders, self.caption()))) for table in self.tables())

    _repr_markdown_ = markdown  # A notebook shows the table.

    def print(self) -> None:
        for table in self.tables():
            print_table(table)
        for line in self.caption():
            out.print(printable(line))

    def _rows(self, key: str) -> list[list[str]]:
        def plain(label: str, values: Mapping[str, float]) -> list[str]:
            return [label, *(number(values.get(score)) for score in self.scores(key))]

        rows = []
        for name, found in self.figures[key].items():
            cells = [found.get(score, {}) for score in self.scores(key)]
            rows.append([name, *map(self._cell, cells)])
            if any("difference" in cell for cell in cells):
                labels = ("  difference", "  95% from", "  95% to", "  p")
                rows += map(list, zip(labels, *map(_difference, cells), strict=True))
            if name in self.published.get(key, {}):
                rows.append(plain(f"{name} (published)", self.published[key][name]))
        return rows + [plain(name, values) for name, values in self.beside.get(key, {}).items()]

    def _cell(self, figures: Scores) -> str:
        if self.own_intervals and figures:
            return f"{with_spread(figures)}{mark(figures)} [{', '.join(map(number, figures['value_interval']))}]"
        return with_spread(figures) + mark(figures)


def with_spread(figures: Mapping[str, float]) -> str:
    return number(figures.get("value")) + (f" ± {number(figures['spread'])}" if "spread" in figures else "")


def _difference(figures: Scores) -> list[str]:
    if "difference" not in figures:
        return [""] * 4
    p = "<0.001" if figures["p"] < 0.001 else f"{figures['p']:.3f}"
    return [*(f"{value + 0.0:+.2f}" for value in (figures["difference"], *figures["interval"])), p]
