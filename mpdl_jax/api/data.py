"""Reading a corpus, and fetching all that a run needs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from data_pipeline.in_memory import Given
from data_pipeline.prepare import find_sources
from data_pipeline.prepare import prepare as prepare_corpora
from data_pipeline.prepared import CorpusStatistics, PreparedData
from data_pipeline.records import FIELDS, Corpus, Speaker
from data_pipeline.spec import Reading
from mpdl_jax.api.configs import configure, load_config, settings_of
from mpdl_jax.api.facts import Machine, usable_here
from mpdl_jax.runs.folder import data_folder
from mpdl_jax.settings.config import Config, is_address
from mpdl_jax.settings.loading import from_flat
from mpdl_jax.settings.recipes import CHARACTER, read_recipe
from mpdl_jax.terminal import silenced, warn

if TYPE_CHECKING:
    from mpdl_jax.models.architecture import Architecture


class Records(list[tuple[Any, ...]]):
    """A tuple for each record. `corpus` says how they were read: its `layout`, `left_out` and `speakers`."""

    corpus: Corpus


def read(files: Given, kind: str, *, history: int = 0, **options: Any) -> Records:
    """Reads a corpus as training would, and returns the records that `mpdl data --dump` prints.

    Args:
        files: A file, a folder, several of them, a known corpus's name, "tfds:NAME", or an iterable of records.
        kind: What it holds: "dialogue", "transfer", "text" or "test".
        history: Above 0, each context of a dialogue is a list, with up to so many earlier turns before it.
        options: Those of `mpdl data`: speaker, styles, private, data_dir, columns, header, layout, prose and markup.
    """
    kind = "text" if kind == "style_text" else kind
    if kind not in FIELDS or (history and (kind != "dialogue" or not isinstance(history, int))):
        raise UserError(f"The kind is one of {', '.join(FIELDS)}, and only dialogue has earlier turns for --history.")
    given = {name: options.pop(name) for name in Reading.model_fields if options.get(name) is not None}
    reading = {f"data.reading.dialogue.{name}": value for name, value in given.items()}
    if files is None or (isinstance(files, str | list | tuple) and not files):
        raise UserError("There are no records. Give a file, or a list that has some.")
    spec = (config := from_flat(settings_of(reading, dialogue=files, **options), draft=True)).data
    how = spec.reading.dialogue, None if spec.speaker is None else Speaker(spec.speaker), spec.private == "drop"
    styles = spec.styles if options.get("styles") else ()
    corpus = locate(spec.dialogue, kind, data_folder(config), styles, *how).read()  # type: ignore[arg-type]
    records = Records(
        (corpus.turns_before(row, history) if history else int(first) if kind == "test" else first, *rest)
        for row, (first, *rest) in enumerate(corpus.records)
    )
    records.corpus = corpus
    return records


def prepare(
    source: str | Path | Config = CHARACTER,
    overrides: Mapping[str, Any] | None = None,
    *,
    no_eval: bool = False,
    **options: Any,
) -> Sequence[CorpusStatistics]:
    """Downloads and tokenises all that a run or a sweep needs, and returns the statistics of each corpus.

    Args:
        source: A config, a preset's name or a YAML file.
        overrides: Settings by dotted key, as for `--set`.
        no_eval: Leave out the judges' models.
        options: The options of `train`.
    """
    typed = settings_of(overrides, **options)
    config = load_config(source, typed if overrides or options else None)  # An iterator can be read only once.
    data = _fetch(config, not no_eval)
    for warning in data.warnings:
        warn(warning)
    if not isinstance(source, Config) and not Path(source).is_dir() and read_recipe(source).depends_on_the_machine:
        # A login node seldom has the nodes' kind of device.
        kinds = product(((True, usable_here), (False, lambda _: math.inf)), (False, True))
        for machine in (Machine(cpu.__bool__, routed, usable) for (cpu, usable), routed in kinds):
            with _optional("Another kind of device, or a routed variant, takes other settings"), silenced():
                _fetch(configure(source, typed, machine=machine, resumes=False), not no_eval)
    if not (no_eval or config.evaluation.bert):
        from mpdl_jax.models.pretrained import locate_model

        with _optional("`ablate.py --table 10` needs the BERT judge"):
            locate_model(config.evaluation.bert_model, option="--set evaluation.bert_model")
    return data.statistics


def fetch_judges(config: Config, architecture: "Architecture") -> None:
    """A missing judge then shows now, and not after hours of training."""
    from mpdl_jax.evaluation.judges.relevance import fetch
    from mpdl_jax.evaluation.metrics.build import scores_with_own_tokens
    from mpdl_jax.models.pretrained import locate_model

    if not scores_with_own_tokens(architecture):
        locate_model(config.evaluation.gpt2, option="--set evaluation.gpt2")
    if config.evaluation.bert:
        try:
            locate_model(config.evaluation.bert_model, option="--set evaluation.bert_model")
        except UserError as error:
            raise UserError(f"{error}\nOr leave the BERT judge out with --set evaluation.bert=false.") from error
    if config.evaluation.relevance:
        with _optional("The relevance score needs its judge"):
            fetch(config.evaluation.relevance_model, data_folder(config))


def _fetch(config: Config, scored: bool) -> PreparedData:
    from mpdl_jax.models.pretrained import load_architecture, load_tokenizer, locate_model
    from mpdl_jax.training.initialization import fitted

    find_sources(config.data, data_folder(config))
    architecture = load_architecture(config.model.base)
    tokenizer = load_tokenizer(config.model.base, config.model.system_prompt)
    config = fitted(config, architecture, tokenizer)
    locate_model(config.model.base)
    if config.has_teacher and not is_address(config.teacher_name):
        locate_model(config.teacher_name, option="--teacher")
    if scored:
        fetch_judges(config, architecture)
    first, *_ = [prepare_corpora(view.data, tokenizer, data_folder(config), config.seed) for view in config.each_style]
    return first


@contextmanager
def _optional(purpose: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        warn(f"{purpose}, which is not prepared. {str(error).splitlines()[0]}")
