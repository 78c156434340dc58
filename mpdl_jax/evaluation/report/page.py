"""report.html: one page that needs no other file, and that can be sent to anyone."""

import base64
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import jinja2

from data_pipeline.corpora import is_path
from data_pipeline.errors import UserError
from data_pipeline.prepared import CorpusStatistics, PreparedData
from data_pipeline.storage import write_text
from mpdl_jax.evaluation.evaluate import Evaluated, evaluate_run, write_results
from mpdl_jax.evaluation.metrics.scorer import COLUMNS, OwnMetrics, Scores
from mpdl_jax.evaluation.predictions import read_predictions
from mpdl_jax.evaluation.report import figures, glossary
from mpdl_jax.evaluation.report.examples import shown_replies
from mpdl_jax.evaluation.report.headline import headline, next_step
from mpdl_jax.evaluation.report.methods import methods_table
from mpdl_jax.evaluation.report.verdict import verdict
from mpdl_jax.evaluation.summary import Table, cautions, remarks, score_tables
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.prompted import generator_for
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.best import held_out_losses
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import METRICS, PSEUDO, RunFolder, read_config
from mpdl_jax.runs.lock import results_lock
from mpdl_jax.runs.results import FIGURES, REPLIES, REPORT, Result
from mpdl_jax.runs.sharing import shareable, shown_source, without_files
from mpdl_jax.settings.loading import CONFIG, to_yaml
from mpdl_jax.terminal import err, printable

PLOTTED_TEXTS = 200
RECENT_PSEUDO, PSEUDO_PER_BAND = 200, 2
BACK_TRANSLATIONS = ("into_s0", "into_s1")  # They all weigh the same.


def evaluate_and_report(weights: Weights, show: Callable[[Evaluated], object], own: OwnMetrics) -> Evaluated:
    """The scores are written and shown even if the report then fails."""
    run, generator, data = weights.run, generator_for(weights), weights.run.data()
    evaluated = evaluate_run(generator, data, own)
    with results_lock(run.path):
        evaluated = write_results(run.path, run.config, evaluated, run.style_path)
        try:
            err.print(printable(f"Report: {write_report(run, data, evaluated, generator.weights)}"))
        finally:
            show(evaluated)
    return evaluated


def report_again(result: Result, data_dir: str | None) -> tuple[Path, Evaluated]:
    """With the settings and the checkpoint that made the scores, and with how they differ from the run as it now is."""
    run = result.opened(result.scoring_settings | ({"machine.data_dir": data_dir} if data_dir else {}))
    scores, step = result.scores | {"differences": result.differences(data_dir=data_dir)}, result.scores["step"]
    kept = Checkpoints.of(run.path).fingerprint(step)
    weights = Weights(run, step=step) if kept and scores.get("checkpoint", kept) == kept else None
    evaluated = Evaluated(scores, read_predictions(result.folder / REPLIES))
    with results_lock(run.path):
        return write_report(run, run.data(), evaluated, weights), evaluated


def write_report(run: RunFolder, data: PreparedData, evaluated: Evaluated, weights: Weights | None) -> Path:
    """`weights` is None if the scored checkpoint is gone."""
    shown, log, spec = shareable(run), list(run.log(METRICS)), run.config.data
    scores: Scores = evaluated.scores | {"styles": shown.config.data.styles}
    files = [*spec.dialogue, *spec.transfer, *spec.style_text, *spec.styled_dialogue]
    plain = partial(without_files, names=[*files, *spec.test, *read_config(run.path / CONFIG).data.test])
    if "left_out" in scores:
        scores["left_out"] = plain(scores["left_out"])
    step, same_test = scores["step"], data.checksums.get("test") == scores.get("test_checksum")
    drawn = _draw(run, log, step, data, weights, scores["styles"])
    findings = verdict(scores, evaluated.rows, log, _prompted_scores(run, scores), run.config) if "s1" in scores else []
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpdl_jax.evaluation.report", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.jinja").render(
        run=shown,
        scores=scores,
        cautions=list(map(plain, cautions(scores))),
        further_styles=[] if run.whole else run.config.data.target_names[1:],
        findings=findings,
        headline=findings and headline(findings),
        next_step=next_step(findings),
        meanings={COLUMNS[name]: text for name, text in glossary.SCORES.items() if name in scores.get("s1", ())},
        methods=methods_table(shown),
        score_tables=score_tables(scores),
        remarks=list(map(plain, remarks(scores))),
        examples=shown_replies(run, data, evaluated, weights),
        figures=[(glossary.FIGURES[path.stem], base64.b64encode(path.read_bytes()).decode()) for path in drawn],
        has_own_text=(has_own_text := any(map(is_path, files))),
        pseudo_tables=[] if has_own_text else list(_pseudo_tables(run, step)),
        corpora=_corpus_table([corpus for corpus in data.statistics if same_test or corpus.role != "test"]),
        config=to_yaml(shown.config),
    )
    write_text(run.style_path / REPORT, page)
    return run.style_path / REPORT


def _prompted_scores(run: RunFolder, scores: Scores) -> Scores | None:
    """The prompted base's on the same contexts, if the run keeps any. As many reranked samples come first."""
    same = ("split", "test_checksum", "contexts")
    baselines = [
        result.scores
        for result in Result.every(run.style_path)
        if result.scores["generation"].get("prompted") and all(result.scores.get(k) == scores.get(k) for k in same)
    ]
    return min(
        baselines, key=lambda one: one["generation"].get("rerank") != scores["generation"].get("rerank"), default=None
    )


def _draw(
    run: RunFolder, log: figures.Log, step: int, data: PreparedData, weights: Weights | None, styles: Sequence[str]
) -> Iterator[Path]:
    folder = run.style_path / FIGURES
    if folder.is_symlink():
        raise UserError(f"{folder} is a link, and a run writes only inside its folder. Remove it.")
    if held_out := held_out_losses(log):  # Of the whole run, like the verdict.
        figures.plot_held_out(folder / "held_out.png", held_out)
        yield folder / "held_out.png"
    if log := [row for row in log if row["step"] <= step]:
        figures.plot_losses(folder / "losses.png", log)
        yield folder / "losses.png"
    if figures.logged_names(log, "weight_"):
        figures.plot_weights(folder / "weights.png", log)
        yield folder / "weights.png"
    if weights:
        _draw_states(folder / "states.png", data, weights, styles)
    if (folder / "states.png").is_file():
        yield folder / "states.png"


def _draw_states(path: Path, data: PreparedData, weights: Weights, styles: Sequence[str]) -> None:
    run = weights.run
    corpora = data.validation if len(data.validation.style_text) and len(data.validation.contexts) else data.train
    everyday = corpora.transfer_s0 if len(corpora.transfer_s0) else corpora.replies
    groups = zip(("contexts", *styles), (corpora.contexts, everyday, corpora.style_text), strict=True)
    states = [
        (label, Probe(weights).states(run.tokenizer.encode(texts.texts(PLOTTED_TEXTS)))) for label, texts in groups
    ]
    figures.plot_states(path, states)


def _pseudo_tables(run: RunFolder, step: int) -> Iterator[Table]:
    titles = {
        "x": "Pseudo contexts: styled text → everyday text → context",
        "y": "Pseudo styled replies: context → everyday reply → styled reply",
    }
    if run.config.method.real_replies:
        titles["y"] = "Pseudo styled replies: the corpus's reply → styled reply"
    log = [row for row in run.log(PSEUDO) if row["step"] <= step]
    log = [row for row in log if (row["step"] - 1) % len(run.styles.shares) == run.styles.main]
    for chain in dict.fromkeys(row.get("chain") for row in log if row.get("chain") not in BACK_TRANSLATIONS):
        title = titles.get(str(chain), f"The chain {chain}")
        rows = sorted(
            [row for row in log if row.get("chain") == chain][-RECENT_PSEUDO:], key=lambda row: -row["weight"]
        )
        starts = {"high": 0, "middle": (len(rows) - PSEUDO_PER_BAND) // 2, "low": len(rows) - PSEUDO_PER_BAND}
        bands = {
            place: band
            for band, start in starts.items()
            for place in range(start, start + PSEUDO_PER_BAND)
            if 0 <= place < len(rows)
        }
        if rows:
            cells = [
                [f"{rows[n]['weight']:.2f} {band}", rows[n]["source"], rows[n]["middle"], rows[n]["text"]]
                for n, band in sorted(bands.items())
            ]
            yield Table(title, ["weight", "source", "first pass", "pseudo text"], cells)


def _corpus_table(statistics: list[CorpusStatistics]) -> Table:
    rows = [
        [
            corpus.role.replace("_", " "),
            shown_source(corpus.source),
            corpus.layout,
            f"{corpus.train_rows:,}",
            f"{corpus.validation_rows:,}",
            f"{corpus.mean_words:.1f}",
            "; ".join(f"{count:,} {reason}" for reason, count in corpus.left_out.items()),
        ]
        for corpus in statistics
    ]
    header = ["role", "source", "read as", "rows", "held out", "mean words", "left out"]
    return Table("As in the paper's Table 5", header, rows)
