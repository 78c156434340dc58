"""`mpdl train`, `prepare`, `data` and `check`."""

import gc
import json
import os
import re
import sys
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import mpdl_jax
from data_pipeline.buckets import folder_for, try_place
from data_pipeline.errors import UserError
from data_pipeline.in_memory import Names, kept_in
from data_pipeline.readers import describe_speakers
from data_pipeline.records import FIELDS, Corpus
from mpdl_jax.api.configs import choose_source, configure
from mpdl_jax.api.extension import load_extension
from mpdl_jax.api.facts import Machine, on_a_cpu
from mpdl_jax.cli.options import (
    ClusterOptions,
    Extend,
    Json,
    ReadingOptions,
    Source,
    TrainOptions,
    Variants,
    with_option_groups,
)
from mpdl_jax.runs.begun import as_begun
from mpdl_jax.runs.folder import RunFolder, out_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat, flatten, given_keys
from mpdl_jax.terminal import err, out, printable, silenced, warn

SAMPLES = 5


@with_option_groups
def train(
    options: TrainOptions,
    peers: ClusterOptions,
    source: Source = None,
    variant: Variants = None,
    extend: Extend = None,
    backup: Annotated[
        Path | None, Option(metavar="DIR", help="Copy checkpoints and results here, and resume from here if need be.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Trace three steady steps, or the FIRST-LAST after it.")] = False,
    profile_steps: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Train, evaluate and write the report. The same command resumes a run, and so does naming its folder."""
    if backup and (peers.cluster or peers.coordinator):
        raise UserError("--backup is for one process. On a cluster, point --out at a shared file system or a bucket.")
    steps = profile_steps and tuple(map(int, (profile_steps.split("-") * 2)[:2]))
    # JAX starts only when it is needed, so that most mistakes show at once.
    start, typed, scored = cache(partial(_start, peers)), options.overrides, not options.no_eval

    def is_cpu() -> bool:
        start()
        return on_a_cpu()

    backup = backup and folder_for(backup, "--backup")
    config = configure(choose_source(source, typed), typed, variant or (), Machine(is_cpu), backup)
    start()

    import jax

    from mpdl_jax.runtime.cluster import leave_and_score
    from mpdl_jax.runtime.process import release_freed_memory
    from mpdl_jax.training.loop import Stopped

    config = as_begun(config, out_folder(config), backup)
    own = load_extension(extend)
    algorithm, callbacks = own.algorithm(config), own.callbacks
    # Stopping unscored exactly at the freeze is how that stage is trained by itself.
    if config.method.dual != "none" and 0 < config.training.steps < config.method.freeze_steps + scored:
        freeze = config.method.freeze_steps
        warn(f"The dual stage starts after step {freeze}, so this run has none. Lower --freeze-steps.")
    try:
        folder = mpdl_jax.train(
            config,
            algorithm=algorithm,
            callbacks=callbacks,
            backup=backup,
            profile=steps or profile,  # type: ignore[arg-type]
            check_judges=scored,
        )
    except Stopped as stopped:
        raise Exit(128 + stopped.signal_number) from None
    if jax.process_index() > 0 or not scored:
        return
    changes = _scoring_changes(folder, config)
    if jax.process_count() > 1:
        leave_and_score(
            folder,
            [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]
            + [f"--extend={extend}"] * bool(extend),
        )
    gc.collect()
    release_freed_memory()
    try:
        mpdl_jax.evaluate(folder, changes, backup=backup, metrics=own.metrics, summary=True)
    except Exception:
        err.print(printable(f"The training is saved. To score it again: mpdl evaluate {folder}"))
        raise


@with_option_groups
def prepare(options: TrainOptions, source: Source = None) -> None:
    """Download and tokenise all that a run or a sweep needs, so that it can work on a node with no network."""
    typed = options.overrides
    for corpus in mpdl_jax.prepare(choose_source(source, typed), typed, no_eval=options.no_eval):
        out.print("\n".join(map(printable, corpus.lines())))


@with_option_groups
def data(
    options: ReadingOptions,
    files: Annotated[list[str], Argument(help="Files or folders, a corpus's name, or tfds:NAME.")],
    kind: Annotated[Literal["dialogue", "transfer", "text", "test"], Option(help="What it should hold.")],
    dump: Annotated[bool, Option("--dump", help="Print the records, one JSON array a line.")] = False,
    history: Annotated[
        int, Option(min=0, help="With --dump, a context is a list with up to N earlier turns.", metavar="N")
    ] = 0,
) -> None:
    """Show what is understood of a corpus."""
    records = mpdl_jax.read(Names(files), kind, history=history, **vars(options))
    corpus = records.corpus
    left_out = [f"Left out {n:,} ({why}; first at {corpus.first_left_out[why]})" for why, n in corpus.left_out.items()]
    if not dump:
        return _describe(corpus, left_out)
    sys.stdout.writelines(f"{_as_json(record)}\n" for record in records)
    err.print(printable(f"Read as: {corpus.layout}"))
    for line in left_out:
        warn(line)
    return None


@with_option_groups
def check(
    peers: ClusterOptions,
    place: Annotated[str | None, Option("--out", metavar="DIR|ADDRESS", help="Try saving runs there, first.")] = None,
    as_json: Json = False,
) -> None:
    """Find out whether this machine can train, with a small random model. It downloads nothing."""
    import jax

    from mpdl_jax.checking.report import ADVICE, as_lines, check_machine

    if place:
        try_place(place)
        err.print(printable(f"A file was written, read and deleted at {place}."))
    try:
        _start(peers)
    except (RuntimeError, AssertionError) as error:  # JAX asserts when JAX_PLATFORMS=cuda finds no card.
        cause = str(error).partition("\n")[0] or "it found none of the kind in JAX_PLATFORMS"
        raise UserError(f"JAX cannot start its devices: {cause}\n{ADVICE['devices']}") from error
    report = check_machine()
    if jax.process_index() == 0 or not report["ok"]:
        out.print(json.dumps(report, indent=1) if as_json else "\n".join(as_lines(report)))
    if not report["ok"]:
        if jax.process_count() > 1:
            sys.stdout.flush()
            os._exit(1)  # A normal exit would wait for the other hosts, which may be waiting for this one.
        raise Exit(1)


def _start(peers: ClusterOptions) -> None:
    """Joins the other processes, if there are any, and starts the devices."""
    from mpdl_jax.runtime import process
    from mpdl_jax.runtime.cluster import Cluster

    given = (peers.coordinator, peers.processes, peers.process_id)
    if any(part is not None for part in given) and (None in given or (given[2] or 0) >= (given[1] or 0)):
        raise UserError("Give --coordinator, --processes and --process-id together, with ids counted from 0.")
    process.start(Cluster(*given) if peers.cluster or peers.coordinator else None)


def _scoring_changes(folder: Path, config: Config) -> Flat:
    """Returns where the command differs from a run that was already finished."""
    from mpdl_jax.training.initialization import resolve

    with silenced():
        stored, given = flatten(RunFolder.open(folder).config.model_dump()), flatten(resolve(config).model_dump())
    keys = [key for key in given if key.startswith(("generation.", "evaluation.", "data.test", "data.reading.test."))]
    keys += {"machine.compute_type"}.intersection(given_keys(config))
    changes = {key: given[key] for key in keys if given[key] != stored[key]}
    if [kept_in(folder, name) for name in changes.get("data.test", ())] == list(stored["data.test"]):
        changes.pop("data.test", None)
    if changes:
        err.print(
            printable(
                f"The run is finished, so its config.yaml keeps its own {', '.join(changes)}. Yours hold only for "
                "the scores of this command. To change the run's defaults, edit that file."
            )
        )
    return changes


def _as_json(record: tuple) -> str:
    """It stays readable, but whatever could steer a terminal is escaped."""
    text = json.dumps(record, ensure_ascii=False)
    return text if text.isprintable() else re.sub(r"[^ -~]", lambda odd: json.dumps(odd[0])[1:-1], text)


def _describe(corpus: Corpus, left_out: list[str]) -> None:
    records, fields = corpus.records, FIELDS[corpus.kind]
    means = [
        f"{name} {sum(len(record[n].split()) for record in records) / len(records):.1f}"
        for n, name in enumerate(fields)
        if name != "style"
    ]
    lines = [
        f"{corpus.source}: {corpus.layout}",
        f"{len(records):,} {corpus.kind} records; mean words: {', '.join(means)}",
    ]
    lines += left_out or ["Nothing was left out."]
    if corpus.speakers:
        lines.append(f"Speakers: {describe_speakers(corpus)}")
    for record in corpus.samples(SAMPLES):
        lines += ["", *(f"  {line}" for line in record)]
    out.print("\n".join(map(printable, lines)))
