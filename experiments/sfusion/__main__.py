"""One SFusion run, as ablate.py starts it. It is scored by the same code and judges as the others."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from data_pipeline.errors import UserError
from data_pipeline.prepare import prepare
from data_pipeline.storage import write_text
from experiments.sfusion.training import Baseline
from mpdl_jax import load_config
from mpdl_jax.entry_point import run_script
from mpdl_jax.evaluation.evaluate import Evaluated, answer, cases, describe, write_results
from mpdl_jax.evaluation.metrics.build import scorer_for, scores_with_own_tokens
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.runs.folder import data_folder
from mpdl_jax.runs.lock import claimed
from mpdl_jax.runs.results import has_results
from mpdl_jax.runtime import process
from mpdl_jax.settings.loading import CONFIG, to_yaml

CHECKSUMS = "sfusion.txt"


def sfusion(config_file: Path, out: Annotated[Path, Option()]) -> None:
    process.start()
    config = load_config(config_file)
    base = load_base_model(config.model.base)  # For its tokenizer, and for the judge's embeddings.
    data = prepare(config.data, base.tokenizer, data_folder(config), config.seed)
    with claimed(out, marker=CHECKSUMS):
        if (out / CHECKSUMS).is_file() and _without_test((out / CHECKSUMS).read_text()) != _without_test(
            data.checksums
        ):
            raise UserError(f"{out} was trained on other corpora. Restore them, or choose another --out.")
        write_text(out / CHECKSUMS, str(data.checksums))
        if not has_results(out):  # A finished run's settings are a record.
            write_text(out / CONFIG, to_yaml(config))
        baseline = Baseline(config, data.train, base.tokenizer)
        baseline.train(out)
        rows = answer(cases(data, config), baseline.reply)
        gpt2 = base if scores_with_own_tokens(base.architecture) else load_base_model(config.evaluation.gpt2)
        scores = scorer_for(data, gpt2.tokenizer, gpt2.embeddings, config.evaluation, data_folder(config)).scores(rows)
        write_results(out, config, Evaluated(scores | describe(out, config, data, baseline.steps), rows))


def _without_test(checksums: object) -> str:
    return re.sub(r", 'test': '\w+'", "", str(checksums))


def main() -> None:
    run_script(sfusion, "sfusion")


if __name__ == "__main__":
    main()
