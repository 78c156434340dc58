"""Whether a config, its corpora and its algorithm are the experiment that a folder holds."""

from collections.abc import Mapping
from functools import partial

from data_pipeline.errors import UserError
from data_pipeline.in_memory import kept_in
from data_pipeline.spec import Reading, Readings
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.runs.begun import keeping
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import Change, RunFolder, data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import (
    SOURCES,
    Flat,
    flatten,
    given_keys,
    inherited_settings,
    with_corpora,
    with_overrides,
)
from mpdl_jax.settings.schedule import FREEZE, PRETRAIN, SCHEDULE

READING = tuple(f"data.reading.{corpus}.{key}" for corpus in Readings.model_fields for key in Reading.model_fields)
# What they give is compared by checksum.
LOCATIONS = ("model.base", "machine.data_dir", *SOURCES, "data.more_styles", *READING)
SCORING = ("generation.", "evaluation.")
FREE = ("name", "training.steps", *LOCATIONS)


def experiment_settings(config: Config) -> Flat:
    """Those that shape the weights of every step."""
    flat = flatten(config.model_dump(mode="json"))
    return {key: value for key, value in flat.items() if key not in FREE and not key.startswith(("machine.", *SCORING))}


def experiment_differences(first: RunFolder, second: RunFolder) -> list[str]:
    """Between two folders, as each began."""

    def described(run: RunFolder) -> Flat:
        checksums = {role: value for role, value in run.manifest.checksums.items() if role != "test"}
        return (
            experiment_settings(run.config)
            | {change.key: change.was for change in reversed(run.manifest.changes)}
            | {f"the {role.replace('_', ' ')}'s checksum": value[:8] for role, value in checksums.items()}
            | {"the algorithm": run.manifest.algorithm}
        )

    return differences(described(first), described(second))


def differences(was: Flat, now: Flat) -> list[str]:
    return [f"{key} was {was.get(key)}, and is now {now.get(key)}" for key in was | now if was.get(key) != now.get(key)]


def as_resumed(stored: RunFolder, config: Config, option: str = "--out") -> RunFolder:
    """The run under `config`, with its stored values where none was given. Refuses another experiment's settings."""
    copies = with_corpora(flatten(config.model_dump()), partial(kept_in, stored.path))
    config = keeping(with_overrides(config, copies), stored.config)
    done, given = max(Checkpoints.of(stored.path).steps(), default=0), given_keys(config)
    was, now = flatten(stored.config.model_dump()), flatten(config.model_dump())
    kept = {
        key: value
        for key, value in was.items()
        if key.startswith("machine.")
        and key not in (*given, "machine.out")
        and (key != "machine.data_dir" or data_folder(stored.config).is_dir())
    }
    following = [
        key for key in (*SCHEDULE, *([PRETRAIN] if was[PRETRAIN] and now[PRETRAIN] else [])) if key not in given
    ]
    schedule = {key: was[key] for key in following}
    if done < config.training.steps < stored.config.training.steps:
        schedule |= _shortened(was, {key: now[key] for key in following}, done)
    changes = [Change(done, key, was[key], value) for key, value in schedule.items() if value != was[key]]
    config = with_overrides(config, kept | schedule)

    found = differences(experiment_settings(stored.config) | schedule, experiment_settings(config))
    if config.training.steps < done:
        found.append(f"training.steps was {was['training.steps']}, and is now below the {done} that are done")
    refuse(stored, found, option)
    manifest = stored.manifest.model_copy(update={"changes": stored.manifest.changes + changes})
    return RunFolder(stored.path, manifest, config)


def _shortened(was: Flat, wanted: Flat, done: int) -> Flat:
    """The shorter run's schedule, except for what has already happened."""
    if done > was[FREEZE]:
        return {key: value for key, value in wanted.items() if key not in (FREEZE, PRETRAIN)}
    return {key: max(value, done) if key == FREEZE else value for key, value in wanted.items()}


def require_same(
    stored: RunFolder, config: Config, checksums: Mapping[str, str], algorithm: Mapping[str, str] | None
) -> None:
    """`checksums` are the corpora's. `algorithm` describes a researcher's own. The test file shapes no weight."""
    if (stored.manifest.algorithm is None) != (algorithm is None):
        had, has = ("the paper's", "your own") if algorithm else ("a script's own", "the paper's")
        refuse(stored, [f"the algorithm was {had}, and is now {has}"])
    was, now = stored.manifest.algorithm or {}, algorithm or {}
    changed = [name for name in {**was, **now} if was.get(name) != now.get(name)]
    refuse(
        stored, [f"the {name} was {was.get(name, 'absent')}, and is now {now.get(name, 'absent')}" for name in changed]
    )
    was, now = stored.manifest.checksums, {**checksums, "base_model": _base_checksum(stored, config)}
    changed = [role for role in sorted({*was, *now} - {"test"}) if was.get(role) != now.get(role)]
    refuse(
        stored, [f"the {role.replace('_', ' ')} has another checksum{stored.reading_note(role)}" for role in changed]
    )


def require_same_model(other: RunFolder, config: Config) -> None:
    """For a run that is to start from `other`'s weights."""
    theirs, ours = inherited_settings(other.config), inherited_settings(config)
    differing = [key for key in ("model.form", "model.adapter_rank", "model.keep_base") if theirs[key] != ours[key]]
    if _base_checksum(other, config) != other.manifest.checksums.get("base_model", ""):
        differing.append("model.base")
    if len(other.config.data.more_styles) != len(config.data.more_styles):
        raise UserError(
            f"{other.path} has {len(other.config.data.target_names)} target style(s), and its weights fit no other "
            "number. Give as many, or `mpdl export` the run, and give the exported folder as --base-model."
        )
    if (names := other.config.data.target_names) != config.data.target_names and {*names} == {
        *config.data.target_names
    }:
        raise UserError(f"{other.path} has these styles in another order. Give them as {', '.join(names)}.")
    if differing:
        key = differing[0]
        raise UserError(
            f"{other.path} has {key}={theirs[key]}, so its weights do not fit {key}={ours[key]}. Leave that setting "
            "out. Or `mpdl export` the run, and give the exported folder as --base-model."
        )


def _base_checksum(run: RunFolder, config: Config) -> str:
    if config.model.base == run.config.model.base:
        return run.manifest.checksums.get("base_model", "")
    return load_base_model(config.model.base, tokenizer=run.tokenizer).checksum


def refuse(stored: RunFolder, found: list[str], option: str = "--out") -> None:
    if found:
        listed = "".join(f"  {difference}\n" for difference in found[:6])
        raise UserError(
            f"{stored.path} holds another experiment:\n{listed}"
            f"Use its settings to resume it, or choose another {option}."
        )
