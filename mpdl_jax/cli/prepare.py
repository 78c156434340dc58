"""`mpdl prepare`: all the downloading, done on a machine that has a network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from data_pipeline.errors import UserError
from mpdl_jax.cli.own_recipe import other_recipes
from mpdl_jax.cli.train_options import Source, TrainOptions, choose_source, with_train_options
from mpdl_jax.runs.folder import data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import load_config
from mpdl_jax.terminal import out, printable, warn

if TYPE_CHECKING:
    from data_pipeline.prepared import PreparedData
    from mpdl_jax.models.architecture import Architecture


@with_train_options
def prepare(options: TrainOptions, source: Source = None) -> None:
    """Download and tokenise all that a run or a sweep needs, so that it can work on a node with no network."""
    from mpdl_jax.models.pretrained import locate_model

    source, typed = choose_source(source, options)
    config = load_config(source, typed)
    data = _fetch(config, not options.no_eval)
    for corpus in data.statistics:
        out.print("\n".join(map(printable, corpus.lines())))
    for warning in data.warnings:
        warn(warning)
    for other in other_recipes(source):  # A login node seldom has the nodes' kind of device.
        with _optional("Another kind of device, or a routed variant, takes another recipe"):
            _fetch(load_config(other, typed), not options.no_eval)
    if not (options.no_eval or config.evaluation.bert):
        with _optional("`ablate.py --table 10` needs the BERT judge"):
            locate_model(config.evaluation.bert_model, option="--set evaluation.bert_model")


def fetch_judges(config: Config, architecture: "Architecture") -> None:
    """Now, not after hours of training."""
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
        from mpdl_jax.evaluation.judges.relevance import fetch

        with _optional("The relevance score needs its judge"):
            fetch(config.evaluation.relevance_model, data_folder(config))


def _fetch(config: Config, scored: bool) -> "PreparedData":
    from data_pipeline.prepare import find_sources
    from data_pipeline.prepare import prepare as prepare_data
    from mpdl_jax.models.pretrained import load_architecture, load_tokenizer, locate_model
    from mpdl_jax.training.initialization import fitted

    find_sources(config.data, data_folder(config))
    architecture = load_architecture(config.model.base)
    tokenizer = load_tokenizer(config.model.base, config.model.system_prompt)
    config = fitted(config, architecture, tokenizer)
    locate_model(config.model.base)
    if scored:
        fetch_judges(config, architecture)
    return prepare_data(config.data, tokenizer, data_folder(config), config.seed)


@contextmanager
def _optional(purpose: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        warn(f"{purpose}, which is not prepared. {str(error).splitlines()[0]}")
