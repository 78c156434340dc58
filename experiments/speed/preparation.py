"""Times the preparation of corpora of the paper's size.

The text is Chit-Chat's, recombined so that rows differ, in TCFC's and GYAFC's layouts.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

from data_pipeline.corpora import FILES, locate
from data_pipeline.prepare import prepare
from experiments.environment import peak_host_bytes
from mpdl_jax import load_config
from mpdl_jax.models.pretrained import load_tokenizer

DIALOGUE_PAIRS, TRANSFER_PAIRS, STYLE_SENTENCES, TEST_ROWS = 217_222, 104_562, 500_000, 2934


def write_corpora(folder: Path, scale: float) -> None:
    halves = [" ".join(reply.split()[:7]) for _, reply in locate(["chitchat"], "dialogue", folder).read().records]
    rng = np.random.default_rng(0)

    def lines(template: str, count: float) -> Iterator[str]:
        for numbers in rng.integers(len(halves), size=(int(count), 4), dtype=np.int32):
            yield template.format(*(halves[number] for number in numbers)) + "\n"

    contents = {
        FILES["tcfc"]["dialogue"][0]: lines("0\t{} {}\t{} {}", DIALOGUE_PAIRS * scale),
        FILES["tcfc"]["text"][0]: lines("1\t\t{} {}", STYLE_SENTENCES * scale),
        FILES["tcfc"]["test"][0]: lines("0\t{} {}\t{} {}", TEST_ROWS),
    }
    for name, content in (
        contents | {name: lines("{} {}", TRANSFER_PAIRS * scale / 2) for name in FILES["gyafc"]["transfer"]}
    ).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("w", encoding="utf-8") as file:
            file.writelines(content)


def time_preparation(scale: Annotated[float, Argument(min=0.001, help="Times the paper's size.")] = 1) -> None:
    """Time the reading and tokenising of corpora of the paper's size."""
    tokenizer, spec = load_tokenizer("distilbert/distilgpt2"), load_config("tcfc_formal").data
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MPDL_CACHE_DIR"] = scratch
        write_corpora(Path(scratch), scale)
        for label in ("first time", "from the cache"):
            began = time.perf_counter()
            prepare(spec, tokenizer, Path(scratch), 0)
            print(f"{label}: {time.perf_counter() - began:.1f} s")
    print(f"peak memory: {peak_host_bytes() / 1e9:.2f} GB")
