"""Which systems each table and figure of the paper needs."""

import hashlib
import re
from collections.abc import Callable
from typing import NamedTuple

from mpdl_jax.runs.sameness import SCORING
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.settings.variants import WITHOUT_ADDITIONS

GYAFC_PAIRS = 104_562
TRANSFER_SIZES = (80_000, 60_000, 40_000, 20_000)
DIALOGUE_SHARES = (0.8, 0.6, 0.4, 0.2)
PUBLISHED_COLUMNS = ("bleu1", "bleu2", "distinct", "bert", "svm")
PROMPTED, NO_RERANK = "prompted", "no-rerank"  # Variants that score the full model's run again, and train nothing.

LORA, NO_EXTENSION = "lora", "no-extension"  # Variants that are another algorithm.
Point = tuple[tuple[str, str], ...]  # Of a grid: each key with its value as typed.


class System(NamedTuple):
    variants: tuple[str, ...] = ()
    transfer_size: int | None = None
    dialogue_size: int | None = None
    settings: Point = ()

    @property
    def trained(self) -> "System":
        return self._replace(
            variants=tuple(name for name in self.variants if name not in (PROMPTED, NO_RERANK)),
            settings=tuple(setting for setting in self.settings if not setting[0].startswith(SCORING)),
        )

    @property
    def name(self) -> str:
        sizes = [f"{label}{size}" for label, size in (("tra", self.transfer_size), ("dia", self.dialogue_size)) if size]
        return " ".join(
            [
                "-".join([*self.variants, *sizes]) or "mpdl",
                *(f"{key}={shown_value(value)}" for key, value in self.settings),
            ]
        )

    @property
    def suffix(self) -> str:
        """Of its runs' names."""
        own = self._replace(settings=()).name
        settings = [key.rpartition(".")[2] + shown_value(value) for key, value in self.settings]
        whole = "-".join(filter(None, [own * (own != "mpdl"), *settings]))
        safe = re.sub(r"[^\w.+-]", "_", whole)[:100]
        return safe if safe == whole else f"{safe}-{_short_hash(whole)}"


def shown_value(value: str) -> str:
    """A name goes into tables and trackers, where a path does not belong."""
    return f"file-{_short_hash(value)}" if value.startswith(("/", "~", ".")) and "/" in value else value


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


class Study(NamedTuple):
    name: str
    title: str
    systems: list[System]  # The full model first.
    columns: tuple[str, ...] = (*PUBLISHED_COLUMNS, "relevance", "bleu1_lift", "copy_rate")
    styles: tuple[str, ...] = ("s1",)


def against_the_prompted_base(reranks: bool) -> list[System]:
    return [System((PROMPTED,)), *([System((NO_RERANK,)), System((PROMPTED, NO_RERANK))] if reranks else [])]


def additions(config: Config) -> Study:
    """An addition that the recipe does not use gets no row."""
    used = [
        name
        for name, off in WITHOUT_ADDITIONS.items()
        if with_overrides(config, off).model_dump() != config.model_dump()
        and (config.data.transfer or name != "no-clearest-pairs")
        and (config.has_teacher or name != "no-choice")
    ]
    without_dual = "no-dual" if config.has_styled_replies else "pipeline"
    systems = [System(), *(System((name,)) for name in (without_dual, "no-dx", "no-dy", *used))]
    return Study("additions", "What each part is worth", systems, styles=("s1", "s0"))


def table(number: int, count_rows: Callable[[str], int]) -> Study:
    """`count_rows` gives the training rows of a corpus, by role."""

    def systems(*names: str) -> list[System]:
        return [System(), *(System((name,)) for name in names)]

    if number == 6:
        return Study("table6", "Discriminators (Table 6)", systems("transformer2", "transformer8"))
    if number == 8:
        return Study(
            "table8",
            "Variants (Table 8)",
            systems("pred", "unpaired", "no-dx", "no-dy", "pipeline"),
            styles=("s1", "s0"),
        )
    if number == 10:
        return Study("table10", "One aggregate score (Table 10)", systems("srjt"), ("bleu1", "bert", "svm", "j"))
    pairs = count_rows("transfer")  # A smaller corpus than GYAFC is cut to the same shares.
    sizes = (
        TRANSFER_SIZES
        if pairs > TRANSFER_SIZES[0]
        else [max(pairs * size // GYAFC_PAIRS, 1) for size in TRANSFER_SIZES]
    )
    return Study(
        "table9",
        "Size of the transfer corpus (Table 9)",
        systems("srjt") + [System((), size) for size in dict.fromkeys(sizes)],
    )


def figure6(count_rows: Callable[[str], int]) -> Study:
    sizes = dict.fromkeys(max(int(count_rows("dialogue") * share), 1) for share in DIALOGUE_SHARES)
    return Study(
        "figure6",
        "Size of the dialogue corpus (Figure 6)",
        [System(), *(System((), None, size) for size in sizes)],
        ("bleu2", "distinct"),
    )
