"""One mapping as a GGUF file for llama.cpp and Ollama, with a Modelfile and a card beside it."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import gguf
import numpy as np
from jaxtyping import Float

from data_pipeline.errors import UserError
from data_pipeline.storage import explaining_failure, replacing
from mpdl_jax.inference.export.card import model_card
from mpdl_jax.inference.export.gguf_vocabulary import Vocabulary
from mpdl_jax.inference.export.merged import Merged, merge
from mpdl_jax.inference.export.modelfile import modelfile
from mpdl_jax.method.mappings import Mapping
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained.checkpoint_names import HEAD
from mpdl_jax.models.pretrained.licence import licence_of
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import samples

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
USAGE = """```bash
llama-server --model {file}
ollama create my-character --file {modelfile} && ollama run my-character
```"""


def export_gguf(run: RunFolder, path: Path, mapping: Mapping, step: int | str | None, bits: int) -> list[Path]:
    """Returns the three files. A second export into one folder gets a Modelfile with its own name."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a new file, such as {path / 'character.gguf'}.")
    if path.suffix.lower() != ".gguf":
        example = path.with_suffix(".gguf") if path.suffix or path.exists() else path / "character.gguf"
        raise UserError(f"A GGUF file's name ends with .gguf. Name one such as {example}.")
    if '"' in path.name or not path.name.isprintable():
        plain = path.with_name("".join(letter for letter in path.name if letter != '"' and letter.isprintable()))
        raise UserError(f"A Modelfile cannot name a file with a double quote or a control character. Name it {plain}.")
    card = path.with_name(f"{path.stem}.md")
    for taken in filter(Path.exists, (path, card)):
        raise _taken(taken)
    vocabulary, model = Vocabulary.of(run), merge(run, mapping, step)
    sizes, licence = model.sizes, licence_of(run.config.model.base)
    if obstacle := sizes.gguf_obstacle():
        raise UserError(f"{obstacle}. Export with --format transformers.")
    with explaining_failure(path), ExitStack() as undo:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            _write(scratch, model, vocabulary, licence, bits)
            # Creating a file is the one test that no export beside this one can also pass.
            _create(undo, card)
            recipe = _create(undo, path.with_name("Modelfile"), path.with_name(f"{path.stem}.Modelfile"))
            recipe.write_text(modelfile(model, path.name), encoding="utf-8")
            usage = USAGE.format(file=_argument(path.name), modelfile=_argument(recipe.name))
            card.write_text(model_card(model, "gguf", usage, licence), encoding="utf-8")
        undo.pop_all()
    return [path, recipe, card]


def _create(undo: ExitStack, *choices: Path) -> Path:
    """The first of them that does not exist."""
    for path in choices:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        undo.callback(path.unlink)
        return path
    raise _taken(choices[-1])


def _taken(path: Path) -> UserError:
    return UserError(f"{path} exists, so it is left alone. Name a new file, such as character.gguf.")


def _argument(name: str) -> str:
    return shlex.quote(f"./{name}" if name.startswith("-") else name)


def _write(path: Path, model: Merged, vocabulary: Vocabulary, licence: str | None, bits: int) -> None:
    writer = gguf.GGUFWriter(path, model.sizes.model_type)
    _describe(writer, model, model_card(model, "gguf", "", licence), licence, bits)
    _write_sizes(writer, model.sizes)
    vocabulary.write(writer, model)
    for name, tensor in model.sizes.gguf_tensors(_tensors(model)):
        kind = _storage_type(name, tensor, bits)
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor, np.float32), kind), raw_dtype=kind)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _describe(writer: gguf.GGUFWriter, model: Merged, card: str, licence: str | None, bits: int) -> None:
    config, decoding = model.shown, model.decoding
    writer.add_name(f"{config.name} {config.data.styles[bool(model.mapping.style)]}")
    writer.add_description(card)
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, config.model.base)
    if licence:
        writer.add_license(licence)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if bits == 16 else gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_sampling_top_k(decoding.top_k if samples(decoding) else 1)
    writer.add_sampling_top_p(decoding.top_p)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_temp(decoding.temperature)


def _write_sizes(writer: gguf.GGUFWriter, sizes: Architecture) -> None:
    writer.add_block_count(sizes.layers)
    writer.add_context_length(sizes.positions)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner_width)
    writer.add_head_count(sizes.heads)
    sizes.write_gguf_sizes(writer)


def _tensors(model: Merged) -> Iterator[tuple[str, Float[np.ndarray, "*shape"]]]:
    """Under llama.cpp's names, and with every matrix as [outputs, inputs]."""
    sizes = model.sizes
    names = gguf.get_tensor_name_map(ARCHITECTURES[sizes.model_type], sizes.layers)
    for ours, tensor in model.tensors:
        name = names.get_name(ours if ours == HEAD else sizes.tensor_prefix + ours, (".weight", ".bias"))
        assert name, ours
        yield name, tensor.T if sizes.transposed and name.startswith("blk.") else tensor


def _storage_type(name: str, tensor: Float[np.ndarray, "*shape"], bits: int) -> Type:
    """llama.cpp adds vectors and positions only in float32, and quantizes a row in whole blocks."""
    if tensor.ndim == 1 or name.startswith("position_embd"):
        return Type.F32
    return Type.Q8_0 if bits == 8 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[Type.Q8_0][0] == 0 else Type.F16
