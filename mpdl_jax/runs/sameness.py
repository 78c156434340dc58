"""Whether a config, its corpora and its algorithm are the experiment that a folder holds."""

from collections.abc import Mapping

from data_pipeline.errors import UserError
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import flatten, inherited_settings, with_overrides

SOURCES = ("data.dialogue", "data.transfer", "data.style_text", "data.test")
# A resumed run may change these. The corpora and the base model are compared by checksum instead.
FREE = ("name", "machine.", "generation.", "evaluation.", "training.steps", "model.base", *SOURCES)


def as_resumed(stored: RunFolder, config: Config) -> Config:
    """With the stored values of the machine's settings that were not given. Refuses another experiment's settings."""
    kept = {
        f"machine.{key}": value
        for key, value in stored.config.machine
        if key not in (*config.machine.model_fields_set, "out")
        and (key != "data_dir" or data_folder(stored.config).is_dir())
    }
    config = with_overrides(config, kept)
    was, now = flatten(stored.config.model_dump()), flatten(config.model_dump())
    changed = [key for key in was if was[key] != now[key] and not key.startswith(FREE)]
    if config.training.steps < stored.config.training.steps:
        changed.append("training.steps")
    _refuse(stored, [f"{key} was {was[key]}, and is now {now[key]}" for key in changed])
    return config


def require_same(
    stored: RunFolder, config: Config, checksums: Mapping[str, str], algorithm: Mapping[str, str] | None
) -> None:
    """`checksums` are the corpora's. `algorithm` describes a researcher's own."""
    if (stored.manifest.algorithm is None) != (algorithm is None):
        had, has = ("the paper's", "your own") if algorithm else ("a script's own", "the paper's")
        _refuse(stored, [f"the algorithm was {had}, and is now {has}"])
    was, now = stored.manifest.algorithm or {}, algorithm or {}
    changed = [name for name in {**was, **now} if was.get(name) != now.get(name)]
    _refuse(
        stored, [f"the {name} was {was.get(name, 'absent')}, and is now {now.get(name, 'absent')}" for name in changed]
    )
    was, now = stored.manifest.checksums, {**checksums, "base_model": _base_checksum(stored, config)}
    changed = [role for role in sorted({*was, *now}) if was.get(role) != now.get(role)]
    _refuse(stored, [f"the {role.replace('_', ' ')} has another checksum" for role in changed])


def require_same_model(other: RunFolder, config: Config) -> None:
    """For a run that is to start from `other`'s weights."""
    theirs, ours = inherited_settings(other.config), inherited_settings(config)
    differing = [key for key in ("model.form", "model.adapter_rank") if theirs[key] != ours[key]]
    if _base_checksum(other, config) != other.manifest.checksums.get("base_model", ""):
        differing.append("model.base")
    if differing:
        key = differing[0]
        raise UserError(
            f"{other.path} has {key}={theirs[key]}, so its weights do not fit {key}={ours[key]}. Leave that setting "
            "out. Or `mpdl export` the run, and give the exported folder as --base-model."
        )


def _base_checksum(run: RunFolder, config: Config) -> str:
    if config.model.base == run.config.model.base:
        return run.manifest.checksums.get("base_model", "")
    return load_base_model(config.model.base, tokenizer=run.tokenizer).checksum()


def _refuse(stored: RunFolder, differences: list[str]) -> None:
    if differences:
        listed = "".join(f"  {difference}\n" for difference in differences[:6])
        raise UserError(
            f"{stored.path} holds another experiment:\n{listed}Use its settings to resume it, or choose another --out."
        )
