"""A planned sweep: it trains and scores what is left, and makes the tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from data_pipeline.prepared import PreparedData
from experiments.ablation import grid, results
from experiments.ablation.runs import Run, execute
from experiments.ablation.studies import Study, System
from mpdl_jax.api.extension import load_extension
from mpdl_jax.evaluation.comparison.build import compare, system_notices
from mpdl_jax.evaluation.comparison.systems import Replies, read_replies, warnings_about
from mpdl_jax.evaluation.comparison.table import Comparison
from mpdl_jax.evaluation.metrics.build import scorer_for_run
from mpdl_jax.evaluation.metrics.published import published_scores
from mpdl_jax.evaluation.metrics.scorer import OwnMetrics
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runs.sameness import differences, refuse
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import err, printable, warn


@dataclass
class Sweep:
    config: Config  # The full model's.
    data: PreparedData
    runs: list[Run]
    root: Path
    metrics: OwnMetrics
    failed: list[Run] = field(default_factory=list)

    def train(self, share: Sequence[Run], scored: bool) -> None:
        self.failed += [run for run in share if not self._complete(run, scored)]

    def rescore(self, again: Sequence[Run]) -> None:
        for run in again:
            err.print(printable(f"{run.folder}: {run.system.name}"), style="bold")
            if run in self.failed:
                continue
            if run.folder in (each.folder for each in self.failed) or not (
                run.is_finished(True) or execute(run, [], True)
            ):
                self.failed.append(run)

    def tuned(self, study: Study, by: str | None, split: str) -> tuple[Study, list[Run]]:
        """Shows a grid's validation scores. Returns each variant's best system, and its runs, scored on `split`."""
        if not (validation := self._compared(study, self.runs, {})):
            return study, []
        grid.write_effects(self._stem(study), study.systems, validation, by)
        best = grid.choose(study.systems, validation, by)
        runs = [run.scored_on(split) for run in self.runs if run.system in best]
        self.rescore(runs)
        return study._replace(title="The best of each variant", systems=best), runs

    def show(
        self, study: Study, runs: Sequence[Run], others: Mapping[str, list[Replies]], sizes: Mapping[str, int]
    ) -> None:
        if runs and (comparison := self._compared(study, runs, others)):
            comparison = results.for_study(
                study, comparison, bool(published_scores(self.config, self.data)), self.metrics
            )
            comparison.print()
            results.write_results(self._stem(study), study, comparison, sizes)

    def _stem(self, study: Study) -> Path:
        return self.root / "tables" / f"{self.config.name}-{study.name}"

    def _complete(self, run: Run, scored: bool) -> bool:
        finished = run.is_finished(scored)
        if finished and not run.is_sfusion:
            stored = RunFolder.open(run.folder)
            RunFolder(run.folder, stored.manifest, run.config).data()  # Refuses corpora that have changed since.
            algorithm = load_extension(run.extension).algorithm(run.config)
            refuse(stored, differences(stored.manifest.algorithm or {}, algorithm.describe() if algorithm else {}))
        err.print(printable(f"{run.folder}: {'already finished' if finished else run.system.name}"), style="bold")
        if scored and (result := run.current_result()):
            result.make_latest()
        return finished or execute(run, self.runs, scored)

    def _compared(self, study: Study, runs: Sequence[Run], others: Mapping[str, list[Replies]]) -> Comparison | None:
        config, missing = self.config, {run.system for run in self.failed}
        runs, present = (
            [run for run in runs if run.system in study.systems],
            [s for s in study.systems if s not in missing],
        )
        if not any(system._replace(settings=()) == System() for system in present):
            warn(f"{study.title}: the full model failed, so there is nothing to compare with.")
            return None
        systems = {system.name: [_replies(run) for run in runs if run.system == system] for system in present} | {
            **others
        }
        warnings = warnings_about(systems, config.machine.data_dir)
        warnings += [f"{system.name} failed and is left out." for system in study.systems if system in missing]
        for warning in warnings:
            warn(warning)
        first = next(run for run in runs if run.system in present)
        notes = [
            f"The recipe is {config.name}, {config.training.steps} steps of {config.training.batch_size}.",
            *warnings,
        ]
        said = system_notices(systems)  # Scores from before format 3 have no word of an overlap.
        overlaps = map(str, self.data.overlaps if first.config.evaluation.split == "test" else ())
        notes += [overlap for overlap in overlaps if not any(overlap in notice for notice in said)]
        judging = RunFolder.open(first.folder)
        data = judging.data() if first.system.settings else self.data  # A grid may vary the base, and so the tokens.
        return compare(
            scorer_for_run(judging, data, config.evaluation).with_own(self.metrics), systems, config.data.styles, notes
        )


def _replies(run: Run) -> Replies:
    result = run.current_result() if run.only_scores or run.system.settings else None
    return read_replies(result.folder)._replace(wanted=run.config) if result else read_replies(run.folder)
