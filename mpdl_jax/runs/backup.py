"""A copy of a run on slow, lasting storage, such as Google Drive. It keeps only the newest checkpoint."""

import shutil
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.storage import replacing
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import EMBEDDINGS, MANIFEST, RunFolder, read_manifest
from mpdl_jax.runs.lock import check_folder
from mpdl_jax.terminal import err, printable, warn


def restore(backup: Path, folder: Path) -> None:
    """Brings the run back if it is gone from `folder`, and refuses a backup that holds something else."""
    check_folder(backup, option="--backup")
    if backup.resolve() == folder.resolve():
        raise UserError("--backup names the run folder itself. Choose another folder.")
    if not (steps := Checkpoints(backup / "checkpoints").steps()):
        return
    local = Checkpoints(folder / "checkpoints").steps()
    if not folder.exists():
        err.print(printable(f"Copying the run back from {backup}."))
        scratch = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.copytree(backup, scratch).rename(folder)
    elif not local or local[-1] < steps[-1] or _experiment(folder) != _experiment(backup):
        raise UserError(f"{backup} holds another run than {folder}, or a later step. Move one of the two away.")


def back_up(folder: Path, backup: Path) -> None:
    """A failure is a warning: the run itself is safe."""
    source, target = Checkpoints(folder / "checkpoints"), Checkpoints(backup / "checkpoints")
    try:
        backup.mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.glob("[!.]*"), key=lambda path: path.name != MANIFEST):
            if path.is_file() and not (path.name == EMBEDDINGS and target.steps()):
                with replacing(backup / path.name) as scratch:
                    shutil.copyfile(path, scratch)
        if (step := source.steps()[-1]) not in target.steps():
            shutil.rmtree(target.folder / "partial", ignore_errors=True)
            shutil.copytree(source.folder / str(step), target.folder / "partial").rename(target.folder / str(step))
            target.prune(keep=1)
    except OSError as error:
        warn(f"Cannot copy the run to {backup} ({str(error)[:200]}). Its last copy there is untouched.")


def _experiment(folder: Path) -> object:
    config = RunFolder.open(folder).config
    manifest, model = read_manifest(folder), config.model.model_dump(include={"form", "adapter_rank", "system_prompt"})
    return manifest.checksums, manifest.algorithm, config.seed, config.method, model
