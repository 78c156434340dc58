"""Figures published for TCFC by Li et al. (NeurIPS 2021). None of them was measured here."""

from data_pipeline.prepared import PreparedData
from mpdl_jax.settings.config import Config

Figures = dict[str, float]
TCFC_TEST_POSTS = range(950, 1001)  # The paper counts 978. A small file in TCFC's layout is not TCFC.


def _figures(*values: float | None) -> Figures:
    names = ("bleu1", "bleu2", "distinct", "bert", "svm", "j")
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


PUBLISHED: dict[str, dict[str, Figures]] = {
    "s1": {
        "mpdl": _figures(16.5, 2.07, 51.3, 98.6, 97.1, 13.4),
        "srjt": _figures(15.1, 1.71, 43.4, 97.3, 96.1, 12.6),
        "pipeline": _figures(12.9, 1.33, 43.1, 94.5, 92.7),
        "s2s-bt": _figures(12.1, 1.25, 42.0, 86.3, 86.8),
        "sfusion": _figures(5.51, 0.28, 61.0, 21.9, 39.0),
        "human": _figures(None, None, 62.7, 89.6, 85.8),
        "transformer2": _figures(15.0, 1.81, 50.4, 98.4, 96.4),
        "transformer8": _figures(14.4, 1.62, 52.8, 95.6, 93.7),
        "pred": _figures(16.2, 2.01, 50.4, 98.2, 97.1),
        "unpaired": _figures(15.2, 1.76, 48.5, 98.7, 96.9),
        "no-dx": _figures(15.6, 1.72, 47.0, 98.9, 96.6),
        "no-dy": _figures(15.7, 1.76, 50.4, 97.9, 95.7),
        "tra80000": _figures(15.7, 1.80, 48.2, 98.7, 97.9),
        "tra60000": _figures(15.6, 1.78, 49.0, 98.1, 97.5),
        "tra40000": _figures(15.3, 1.83, 50.3, 98.4, 97.2),
        "tra20000": _figures(14.8, 1.38, 48.6, 98.5, 97.7),
    },
    "s0": {
        "mpdl": _figures(6.92, 0.69, 49.3, 70.3, 60.7),
        "srjt": _figures(6.96, 0.67, 49.4, 69.4, 59.2),
        "pred": _figures(6.60, 0.58, 47.2, 70.7, 60.2),
        "no-dx": _figures(6.78, 0.63, 43.6, 68.9, 60.6),
        "no-dy": _figures(6.32, 0.47, 44.5, 70.1, 59.4),
    },
}


def published_scores(config: Config, data: PreparedData) -> dict[str, dict[str, Figures]]:
    """The main rows, or nothing unless the run used the paper's corpora and its whole test set."""
    spec, evaluation = config.data, config.evaluation
    same_corpora = (spec.dialogue, spec.transfer, spec.style_text, spec.test) == (
        ("tcfc",),
        ("gyafc",),
        ("tcfc",),
        ("tcfc",),
    )
    whole_test = evaluation.split == "test" and evaluation.max_contexts is None
    if not (same_corpora and whole_test and len({row.context for row in data.test}) in TCFC_TEST_POSTS):
        return {}
    return {
        style: {name: rows[name] for name in ("mpdl", "srjt", "human") if name in rows}
        for style, rows in PUBLISHED.items()
    }
