"""A run's results on disk: what made them, whether they are current, and where the earlier ones are kept.

The latest lie in the run's folder. Whatever replaces them first moves them into a folder of their own in `results/`.
"""

import filecmp
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from data_pipeline.buckets import absolute
from data_pipeline.corpora import is_path
from data_pipeline.errors import UserError
from data_pipeline.files import checksum
from data_pipeline.in_memory import kept_in
from data_pipeline.prepare import cases_checksum, checksums_of_tests
from data_pipeline.prepared import PreparedData
from data_pipeline.storage import read_json, replacing, set_aside, write_text
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import MANIFEST, STYLES, RunFolder, data_folder, read_config, read_manifest
from mpdl_jax.runs.lock import results_lock
from mpdl_jax.runs.migration import outdated_reranking, upgraded_scoring
from mpdl_jax.runs.sameness import SCORING, experiment_settings
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, Flat, flatten, with_overrides
from mpdl_jax.terminal import err, printable

PREDICTIONS, REPLIES, SCORES = "predictions.jsonl", "replies.jsonl", "scores.json"
REPORT, FIGURES, EARLIER = "report.html", "figures", "results"
PARTS = (FIGURES, REPORT, PREDICTIONS, REPLIES, SCORES)  # The scores vouch for the rest, so they come and go last.
ORIGIN = ("step", "checkpoint", "training", "inputs", "seed", "generation", "evaluation", "test", "test_checksum")


def origin(run: Path, config: Config, data: PreparedData, step: int) -> dict[str, Any]:
    """What scores record of their making. `config` has the settings of this scoring, which need not be the run's."""
    inputs = read_manifest(run).checksums if (run / MANIFEST).is_file() else data.checksums
    return {
        "step": step,
        "checkpoint": Checkpoints.of(run).fingerprint(step),
        "training": experiment_settings(read_config(run / CONFIG)),
        "inputs": {role: value for role, value in inputs.items() if role != "test"},
        "seed": config.seed,
        "generation": config.generation.model_dump(mode="json"),
        "evaluation": config.evaluation.model_dump(),
        "test": [absolute(name, "--test") if is_path(name) else name for name in config.data.test],
        "test_reading": config.data.reading.test.model_dump(mode="json", exclude_defaults=True),
        "test_checksum": data.checksums.get("test"),
        "rewrite_test_checksum": cases_checksum(data.rewrite_test),
    }


@dataclass(frozen=True)
class Result:
    run: Path
    folder: Path  # The run's own, or one in its `results/` or `styles/`.
    scores: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self:
        run = folder if (folder / CONFIG).is_file() else folder.resolve().parent.parent
        run = run.parent.parent if run.parent.name == STYLES and not (run / CONFIG).is_file() else run
        if not (run / CONFIG).is_file():
            raise UserError(f"{folder} is neither a run nor a folder in a run's {EARLIER}/. Name one, or a file.")
        if not all((folder / name).is_file() for name in (SCORES, PREDICTIONS, REPLIES)):
            raise UserError(f"{folder} has no results. Run `mpdl evaluate {run}` first.")
        scores = read_json(folder / SCORES)
        kinds = {"step": int, "seed": int, "generation": dict, "evaluation": dict}
        later = {
            "training": dict,
            "inputs": dict,
            "test": list,
            "test_reading": dict,
            "notices": list,
            "target_style": int,
        }
        if not all(
            isinstance(scores.get(k, kind() if k in later else None), kind) for k, kind in (kinds | later).items()
        ):
            raise UserError(f"{folder / SCORES} does not say what made it. Run `mpdl evaluate {run}` again.")
        return cls(run, folder, scores)

    @classmethod
    def readable(cls, folders: Iterable[Path]) -> Iterator[Self]:
        for folder in folders:
            try:
                yield cls.open(folder)
            except UserError:
                continue

    @classmethod
    def every(cls, run: Path) -> Iterator[Self]:
        """The latest first."""
        return cls.readable([run, *sorted((run / EARLIER).glob("[!.]*"))])

    @property
    def style(self) -> int:
        """The number of the target style that was scored."""
        return self.scores.get("target_style", 0)

    def opened(self, changes: Flat) -> RunFolder:
        """Its run, as that style sees it."""
        return RunFolder.open(self.run, changes).of_style(self.style)

    @property
    def origin(self) -> dict[str, Any]:
        return {key: self.scores[key] for key in ORIGIN if key in self.scores}

    @property
    def settings(self) -> Flat:
        """What the seeds of one system have in common."""
        flat = {"step": self.scores["step"]} | self.scores.get("training", {}) | self.scoring_settings
        flat |= {f"their {role.replace('_', ' ')}": value for role, value in self.scores.get("inputs", {}).items()}
        return {
            key: value
            for key, value in flat.items()
            if key != "seed" and not key.startswith(("evaluation.", "data.test", "data.reading.test."))
        }

    @property
    def scoring_settings(self) -> Flat:
        """As `mpdl evaluate --set` would repeat them. Older scores lack newer keys, which had their defaults."""
        test = {"data.test": [kept_in(self.run, name) for name in self.scores["test"]]} if "test" in self.scores else {}
        test |= {f"data.reading.test.{key}": value for key, value in self.scores.get("test_reading", {}).items()}
        made = upgraded_scoring(_scoring_settings(self.scores), lambda: read_config(self.run / CONFIG))
        return _scoring_settings(Config().model_dump(mode="json")) | made | test

    def differences(self, config: Config | None = None, data_dir: str | None = None) -> list[str]:
        """Lists how the results differ from the finished run as it now is. They are current if nothing does.

        `config` is what is wanted, if not the run's stored settings.
        """
        config, scores, found = config or read_config(self.run / CONFIG), self.scores, []
        config = with_overrides(config, {"machine.data_dir": data_dir} if data_dir else {})
        # SFusion has no manifest. It counts steps of its own, and is scored only at its end.
        if (self.run / MANIFEST).is_file() and scores["step"] != config.training.steps:
            found.append(f"step {scores['step']}, where the run has {config.training.steps}")
        kept = Checkpoints.of(self.run).fingerprint(scores["step"])
        if kept and scores.get("checkpoint", kept) not in (kept, None):
            found.append(f"other weights than those of the run's step {scores['step']}")
        made = scores.get("training", {}) | self.scoring_settings
        wanted = experiment_settings(config) | _scoring_settings(config.model_dump(mode="json"))
        found += [
            f"{key}={_shown(value)}, where the run has {_shown(wanted[key])}"
            for key, value in made.items()
            if wanted.get(key, value) != value
        ]
        found += outdated_reranking(scores, config)
        if scores.get("replies_checksum", now := replies_checksum(self.folder)) != now:
            found.append("replies that were edited after they were scored")
        return found + self._test_differences(config.of_style(self.style))

    def _test_differences(self, config: Config) -> list[str]:
        try:
            now = checksums_of_tests(config.data, data_folder(config))
        except UserError as error:
            return [f"test data that cannot be checked ({str(error).splitlines()[0]})"]
        found, test = [], self.scores.get("test", list(config.data.test))
        if self.scores.get("test_checksum") != now["test_checksum"]:
            named, own = (" and ".join(names) or "null" for names in (test, config.data.test))
            found.append(
                f"other test data than {own} now holds"
                if named == own
                else f"data.test={named}, where the run has {own}"
            )
        if self.scores.get("rewrite_test_checksum", now["rewrite_test_checksum"]) != now["rewrite_test_checksum"]:
            found.append("other test data for rewriting than the transfer corpus now holds")
        return found

    def make_latest(self) -> None:
        if self.folder != self.run:
            with results_lock(self.run):
                keep_results(self.run)
                copy_results(self.folder, self.run)


def caveats(differences: Sequence[str]) -> list[str]:
    """To be shown with the results."""
    return [f"These results were made with {'; '.join(differences)}."] if differences else []


def replies_checksum(folder: Path) -> str:
    return checksum([folder / PREDICTIONS, folder / REPLIES])


def store_results(run: Path, folder: Path, scores: dict[str, Any], data_dir: str | None, into: Path) -> dict[str, Any]:
    """`folder` has the predictions and replies. Returns the scores as they are stored, with their differences."""
    scores = scores | {"replies_checksum": replies_checksum(folder)}
    scores["differences"] = Result(run, folder, scores).differences(data_dir=data_dir)
    write_text(folder / SCORES, json.dumps(scores, indent=1) + "\n")
    if not same_results(folder, into):
        into.mkdir(parents=True, exist_ok=True)
        keep_results(into)
        copy_results(folder, into)
    return scores


def same_results(first: Path, second: Path) -> bool:
    return len(filecmp.cmpfiles(first, second, (PREDICTIONS, REPLIES, SCORES), shallow=False)[0]) == 3


def has_results(run: Path) -> bool:
    return any((run / name).exists() for name in (*PARTS, EARLIER)) or any(run.glob(f"{STYLES}/*/{SCORES}"))


def keep_results(run: Path) -> None:
    """Clears the way for other results, and says where the present ones went."""
    if (run / EARLIER).is_symlink():
        raise UserError(f"{run / EARLIER} is a link, and a run writes only inside its folder. Remove it.")
    if paths := [run / name for name in PARTS if (run / name).exists() and not (run / name).is_symlink()]:
        latest = next(Result.readable([run]), None)
        label = f"step{latest.scores['step']}-seed{latest.scores['seed']}" if latest else "unscored"
        err.print(printable(f"The earlier results are kept in {set_aside(paths, run / EARLIER, label)}."))


def copy_results(source: Path, target: Path) -> None:
    for name in PARTS:
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, dirs_exist_ok=True)
        elif (source / name).is_file():
            with replacing(target / name) as scratch:
                shutil.copyfile(source / name, scratch)


def _scoring_settings(sections: dict[str, Any]) -> Flat:
    return {key: value for key, value in flatten(sections).items() if key == "seed" or key.startswith(SCORING)}


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
