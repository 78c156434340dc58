"""The settings that are worked out when a run begins. It keeps them from then on, unless others are given."""

from pathlib import Path

from mpdl_jax.runs.folder import has_checkpoint, read_config
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, flatten, given_keys, with_overrides

KEPT = (
    "model.keep_base",
    "model.weight_bits",
    "data.styles",
    "data.max_tokens",
    "data.private",
    "data.version",
    "teacher.messages",
    "teacher.lines",
    "evaluation.max_tokens",
)


def as_begun(config: Config, *folders: Path | None) -> Config:
    """With the values of the first of `folders` that holds a run with a checkpoint."""
    begun = next((folder for folder in folders if folder and has_checkpoint(folder)), None)
    return keeping(config, read_config(begun / CONFIG)) if begun else config


def keeping(config: Config, stored: Config) -> Config:
    was, given = flatten(stored.model_dump()), given_keys(config)
    kept = {key: was[key] for key in KEPT if key not in given}
    if not config.model.adapter_rank:
        kept = {key: value for key, value in kept.items() if not key.startswith("model.")}
    if is_same_base(config.model.base, stored.model.base):
        kept["model.base"] = stored.model.base
    return with_overrides(config, kept)


def is_same_base(typed: str, stored: str) -> bool:
    """A run stores a local base by its absolute path. Once that has moved, its relative name is still no hub's."""
    path = Path(typed).expanduser()
    if path.resolve() == Path(stored).resolve():
        return True
    return Path(stored).is_absolute() and not path.exists() and Path(stored).parts[-len(path.parts) :] == path.parts
