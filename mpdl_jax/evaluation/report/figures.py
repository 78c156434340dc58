"""The report's plots."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from data_pipeline.storage import replacing

Log = Sequence[Mapping[str, Any]]
INCHES = (3.6, 3.4)
STYLE = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
LOSSES = {
    "dia": "dialogue",
    "tra": "transfer",
    "dual_1": "dual, backward chain",
    "dual_2": "dual, forward chain",
}
WEIGHTS = {"x": "pseudo contexts", "y": "pseudo styled replies"}


@contextmanager
def plot(path: Path, x_label: str, y_label: str) -> Iterator[Axes]:
    """Saves `path` as PNG, and beside it a PDF. At this size, a phone or a paper's column can show its text."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(INCHES, layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes
        figure.legend(loc="outside lower center", ncols=2, fontsize="small", columnspacing=1, handlelength=1.2)
        path.parent.mkdir(parents=True, exist_ok=True)
        for kind in ("png", "pdf"):
            figure.savefig(drawn := io.BytesIO(), format=kind, dpi=240)
            with replacing(path.with_suffix(f".{kind}")) as scratch:
                scratch.write_bytes(drawn.getvalue())


def plot_losses(path: Path, log: Log) -> None:
    with plot(path, "step", "loss, both directions") as axes:
        own = {name: name for name in logged_names(log, "loss_") if name not in (*LOSSES, "discriminator")}
        for color, (name, label) in enumerate((LOSSES | own | {"style": "style text"}).items()):
            _curve(axes, log, f"loss_{name}", label, f"C{color}")
            if points := _points(log, f"validation_{name}"):
                axes.plot(
                    *zip(*points, strict=True),
                    "o",
                    color=f"C{color}",
                    markerfacecolor="white",
                    label=f"{label}, held out",
                )


def plot_held_out(path: Path, losses: Mapping[int, float]) -> None:
    with plot(path, "step", "held-out loss") as axes:
        axes.plot(list(losses), list(losses.values()), "o-", markerfacecolor="white", label="held out")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_weights(path: Path, log: Log) -> None:
    with plot(path, "step", "mean weight") as axes:
        own = {name: name for name in logged_names(log, "weight_") if name not in WEIGHTS}
        for color, (name, label) in enumerate((WEIGHTS | own).items(), 2):
            _curve(axes, log, f"weight_{name}", label, f"C{color}")
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, 0), max(high, 1.03))


def logged_names(log: Log, prefix: str) -> list[str]:
    return list(dict.fromkeys(key.removeprefix(prefix) for row in log for key in row if key.startswith(prefix)))


def plot_states(path: Path, groups: Sequence[tuple[str, Float[np.ndarray, "texts width"]]]) -> None:
    """Each feature is standardised first, since a few of GPT-2's dwarf all the others."""
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    projection = make_pipeline(StandardScaler(), PCA(2, random_state=0)).fit(
        np.concatenate([states for _, states in groups])
    )
    with plot(path, "first component", "second component") as axes:
        for (label, states), marker in zip(groups, "os^", strict=True):
            first, second = projection.transform(states).T
            axes.scatter(
                first,
                second,
                s=10,
                alpha=0.6,
                marker=marker,
                linewidths=0,
                label=f" {label}",
            )


def _points(log: Log, key: str) -> list[tuple[int, float]]:
    return [(row["step"], row[key]) for row in log if isinstance(row.get(key), int | float)]


def _curve(axes: Axes, log: Log, key: str, label: str, color: str) -> None:
    """Long runs are averaged into at most 200 points."""
    if points := _points(log, key):
        means = np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), 200))])
        axes.plot(*means.T, color=color, label=label, linewidth=1.2, marker="." if len(means) == 1 else None)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
