"""Using a trained run: loading, exporting and serving it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.errors import UserError
from data_pipeline.storage import local_path
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.method.mappings import BACKWARD, FORWARD, REPLY, REWRITE, Mapping
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.terminal import err, printable

if TYPE_CHECKING:
    from mpdl_jax.inference.model import Model
    from mpdl_jax.serving.server import Server


def load(run: str | Path, step: int | str | None = None, *, persona: str | None = None) -> Model:
    """Opens a run, to reply and to rewrite with.

    Args:
        run: Its folder.
        step: A kept checkpoint's number, or "best". By default it is the newest.
        persona: On a chat base, a line that is added to the system prompt.
    """
    from mpdl_jax.inference.model import Model

    return Model(RunFolder.open(run).with_persona(persona), step)


def export(
    run: str | Path,
    path: str | Path,
    *,
    style: str = "s1",
    format: str | None = None,
    bits: int | None = None,
    rewrite: bool = False,
    strength: float | None = None,
    step: int | str | None = None,
    persona: str | None = None,
) -> Path:
    """Writes one style as a plain model, and returns its path.

    Args:
        run: The run's folder.
        path: A new folder, or for GGUF a new file.
        style: One of the run's style names, or "s0" or "s1". "a+b" mixes two target styles.
        format: "transformers", "gguf" for llama.cpp and Ollama, or "peft" for only the adapters. By default it is
            GGUF for a path that ends in .gguf, and else transformers.
        bits: 16 or 8, for a GGUF file's weights.
        rewrite: Export the model that rewrites, and not the one that replies.
        strength: How strong the style is. By default it is the run's own.
        step: As for `load`.
        persona: As for `load`.
    """
    path = local_path(path, "PATH")
    format = format or ("gguf" if path.suffix.lower() == ".gguf" else "transformers")
    if format not in ("transformers", "gguf", "peft"):
        raise UserError(f"There is no format {format!r}. Choose transformers, gguf or peft.")
    if bits is not None and (format != "gguf" or bits not in (16, 8)):
        raise UserError("--bits takes 16 or 8, and goes with --format gguf.")
    opened, index = RunFolder.open(run).with_persona(persona).styled(style)
    mix = index * generation_with(opened.config, strength=strength).strength
    mapping = Mapping(BACKWARD if rewrite and not index else FORWARD, REWRITE if rewrite else REPLY, mix)

    from mpdl_jax.inference.export.folder import export_folder
    from mpdl_jax.inference.export.gguf_file import export_gguf

    if format == "gguf":
        _, *beside = export_gguf(opened, path, mapping, step, bits or 16)
        err.print(printable(f"Beside it are {' and '.join(file.name for file in beside)}."))
    else:
        export_folder(opened, path, mapping, step, format)
    return path


def serve(
    runs: str | Path | Sequence[str | Path],
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    api_key: str | None = None,
    context: int | None = None,
    allow_origin: str | Sequence[str] = (),
    step: int | str | None = None,
    wait: bool = True,
) -> Server:
    """Serves a chat page, and an API that OpenAI's clients can use.

    Args:
        runs: A run's folder, or several. Each style of each is a model.
        host: Where to listen. An address that others can reach needs a key.
        port: With 0, a free one is taken.
        api_key: Every request must then bring it. By default it is MPDL_API_KEY, if that is set.
        context: The tokens of all running requests together. By default it follows from the model and the memory.
        allow_origin: The origins, such as "http://localhost:3000", whose pages may call the API.
        step: As for `load`.
        wait: Serve until interrupted. Without it, the server is returned at once, with its `url` and `close()`.
    """
    folders = [RunFolder.open(run) for run in ([runs] if isinstance(runs, str | Path) else runs)]
    from mpdl_jax.serving.server import Server

    origins = [allow_origin] if isinstance(allow_origin, str) else allow_origin
    server = Server.start(folders, host, port, api_key or os.environ.get("MPDL_API_KEY"), step, context, origins)
    if wait:
        server.wait()
    return server
