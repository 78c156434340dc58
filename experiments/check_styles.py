"""Says how well a classifier that took no part in training tells a run's target styles apart."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

import mpdl_jax
from data_pipeline.errors import UserError
from mpdl_jax.cli.options import Run
from mpdl_jax.entry_point import run_script, start_devices
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.terminal import out, printable

MOST_LINES, CONTEXTS, SHOWN, FOLDS = 2000, 100, 4, 5


def check_styles(run: Run, strength: float | None = None, rerank: int | None = None) -> None:
    """Print how often each style's replies to held-out messages are put in that style, and some of those replies."""
    start_devices()
    folder, model = RunFolder.open(run), mpdl_jax.load(run)
    if len(names := folder.config.data.target_names) < 2:
        raise UserError(f"{run} has one target style. Train several, with --style-of.")
    data = [folder.of_style(number).data() for number in range(len(names))]
    contexts = data[0].validation.contexts.texts(CONTEXTS)
    replies = [model.reply(contexts, name, strength=strength, rerank=rerank) for name in names]
    on_real_lines = classifier().fit(*labelled([own.train.style_text.texts(MOST_LINES) for own in data]))
    lines, real_styles = labelled([own.validation.style_text.texts() for own in data])
    texts, styles = labelled(replies)
    by_message = GroupKFold(FOLDS).split(texts, styles, np.arange(len(texts)) % len(contexts))
    found = {
        "held-out real lines, trained on real lines": (on_real_lines.predict(lines), real_styles),
        "replies, trained on real lines": (on_real_lines.predict(texts), styles),
        "replies, trained on those to other messages": (
            cross_val_predict(classifier(), texts, styles, cv=by_message),
            styles,
        ),
    }
    rows = []
    for name, (said, right) in found.items():
        shares = [100 * np.mean(said[right == number] == number) for number in range(len(names))]
        rows.append([name, *(f"{share:.0f}" for share in (*shares, np.mean(shares)))])
    print_table(Table("Put in the right style, in %", ["", *names, "mean"], rows))
    for context, *own in zip(contexts[:SHOWN], *replies, strict=False):
        out.print(
            "\n  ".join(map(printable, [context, *(f"{name}: {text}" for name, text in zip(names, own, strict=True))]))
        )


def classifier() -> Any:
    features = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    return make_pipeline(features, LogisticRegression(C=10, class_weight="balanced", max_iter=1000))


def labelled(groups: Sequence[Sequence[str]]) -> tuple[list[str], np.ndarray]:
    """Apostrophes are made alike, since each book has its own kind."""
    texts = [text.replace("’", "'") for group in groups for text in group]
    return texts, np.repeat(np.arange(len(groups)), list(map(len, groups)))


if __name__ == "__main__":
    run_script(check_styles, "check_styles.py")
