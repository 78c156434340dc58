"""From a model's name to a folder on this machine."""

import re
from contextlib import suppress
from pathlib import Path

from data_pipeline.errors import UserError
from mpdl_jax.models.pretrained.advice import refuse_a_trainers_folder, refuse_an_adapter
from mpdl_jax.models.pretrained.folder import (
    CONFIG,
    INDEX_SUFFIX,
    OPTIONAL_FILES,
    WEIGHT_FILES,
    choose_tokenizer,
    choose_weights,
    file_names,
    shard_names,
)

_SHORT_NAMES = {"distilgpt2": "distilbert/distilgpt2"} | {
    name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_TIMEOUT_SECONDS = 10


def locate_model(name: str, *, weights: bool = True, option: str = "--base-model", revision: str | None = None) -> Path:
    """A folder with the model's config, tokenizer and, if `weights`, one set of weights.

    `name` is a folder or a hub name. A complete cached copy is used without touching the network.
    Errors tell the user to change `option`.
    """
    folder = _local_folder(name, option)
    if folder is None:
        repository = _SHORT_NAMES.get(name, name)
        folder = _cached(repository, revision)
        if folder is None or _missing(folder, weights):
            folder = _download(repository, revision, weights, option)
    if missing := _missing(folder, weights):
        raise UserError(f"The model {name} has no {missing}. Add it, or give another model as {option}.")
    return folder


def has_weights(name: str) -> bool:
    """Whether they are on this machine."""
    folder = _local_folder(name, "--base-model") or _cached(_SHORT_NAMES.get(name, name), None)
    return folder is not None and not _missing(folder, weights=True)


def complete_cache(name: str) -> None:
    """A cached copy may lack the files that a model need not have. This fetches them, if the hub can be reached."""
    if _local_folder(name, "--base-model") is None:
        with suppress(UserError):
            _download(_SHORT_NAMES.get(name, name), None, False, "--base-model")


def locate_config(name: str, revision: str | None = None) -> Path:
    """Whether or not the model has a tokenizer that we can read."""
    option, repository = "--base-model", _SHORT_NAMES.get(name, name)
    folder = (
        _local_folder(name, option) or _cached(repository, revision) or _download(repository, revision, False, option)
    )
    if CONFIG not in file_names(folder):
        raise UserError(f"The model {name} has no {CONFIG}. Add it, or give another model as {option}.")
    return folder / CONFIG


def _local_folder(name: str, option: str) -> Path | None:
    """None for a hub name."""
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            if CONFIG not in (names := file_names(path)):
                refuse_an_adapter(name, names, option)
            refuse_a_trainers_folder(path, option)
            return path
        if path.is_file():
            raise UserError(f"{name} is a file. Give {option} the folder that holds it and {CONFIG}.")
    except (OSError, RuntimeError):  # Too long a name, or an unknown ~user.
        pass
    if len(name) > 96 or not _HUB_NAME.fullmatch(name) or re.search(r"--|\.\.|[.-](/|$)|\.git$", name):
        raise UserError(f"There is no folder {name!r}. Give {option} a model folder or a Hugging Face name.")
    return None


def _missing(folder: Path, weights: bool) -> str | None:
    names = file_names(folder)
    if CONFIG not in names:
        return CONFIG
    if not choose_tokenizer(names):
        return "tokenizer (tokenizer.json, or vocab.json and merges.txt)"
    if not weights:
        return None
    chosen = choose_weights(names, folder)
    if chosen is None:
        return f"weights file ({', '.join(WEIGHT_FILES)} or *.pkl)"
    shards = shard_names(folder / chosen) if chosen.endswith(INDEX_SUFFIX) else []
    return next((shard for shard in shards if shard not in names), None)


def _cached(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, CONFIG, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _download(repository: str, revision: str | None, weights: bool, option: str) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    try:
        # Unlike a download, this call has a time limit and no retries, so a dead hub is noticed quickly.
        listing = model_info(repository, revision=revision, timeout=_HUB_TIMEOUT_SECONDS).siblings or []
        names = {file.rfilename for file in listing if "/" not in file.rfilename}
        if CONFIG not in names:
            refuse_an_adapter(repository, names, option)
            raise UserError(f"The model {repository} has no {CONFIG}. Give another model as {option}.")
        chosen = choose_weights(names, repository) if weights else None
        # Optional files come first, so that a download that was cut off never looks complete.
        for file in [CONFIG, *OPTIONAL_FILES, *choose_tokenizer(names), chosen]:
            if file in names:
                folder = Path(hf_hub_download(repository, file, revision=revision)).parent
        if chosen and chosen.endswith(INDEX_SUFFIX):
            for shard in shard_names(folder / chosen):
                hf_hub_download(repository, shard, revision=revision)
    except UserError:
        raise
    except Exception as error:  # The HTTP library, and so its errors, changes with huggingface_hub's version.
        raise UserError(
            f"Cannot get the model {repository}: {_cause(error)}.\n"
            f"Give {option} a folder that holds the model, or another name. If this machine has no internet, first run "
            "`mpdl prepare` with the same options on one that has, and share its Hugging Face cache (HF_HOME)."
        ) from error
    return folder


def _cause(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, GatedRepoError):
        return "it is gated; accept its terms on Hugging Face and run `hf auth login`"
    if status in (401, 404):  # The hub answers 401 for a name that does not exist.
        return "there is no such folder, and no public model of that name on Hugging Face"
    if status:
        return f"Hugging Face refused it (HTTP {status})"
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror} at {error.filename}"
    detail = str(error).partition("\n")[0][:120] or type(error).__name__
    return f"the download from Hugging Face failed ({detail})"
