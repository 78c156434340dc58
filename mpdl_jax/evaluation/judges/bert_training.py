"""Loads BERT, packs its texts, and fine-tunes it on two classes. The style and relevance judges share this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from jaxtyping import Array, Float, Int
from rich.progress import track

from data_pipeline.errors import UserError
from data_pipeline.files import checksum
from data_pipeline.packing import Examples, MicroBatch, Packer
from data_pipeline.spec import TAGS
from data_pipeline.storage import read_json
from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokens
from mpdl_jax.evaluation.judges.bert import Bert, standard_names
from mpdl_jax.models.pretrained import read_tensors
from mpdl_jax.models.pretrained.folder import CONFIG, choose_weights, file_names
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.terminal import err, warn

ROW_LENGTH, ROWS = 128, 4  # One update sees about 32 sentences, or 16 pairs.
PLANNED_AT_ONCE = 256
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(), optax.add_decayed_weights(0.01))
Text = str | tuple[str, str]


class Recipe(NamedTuple):
    learning_rate: float
    epochs: int = 1
    trains: Callable[[str], bool] = lambda name: True  # By the name of an array.
    dropout: float = 0.1


class Encoder:
    """Texts -> packed rows of `[CLS] text [SEP]`, and pairs -> `[CLS] first [SEP] second [SEP]`."""

    def __init__(self, folder: Path) -> None:
        if (folder / "tokenizer.json").is_file():
            self._pieces = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            settings = (
                read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").is_file() else {}
            )
            self._pieces = tokenizers.BertWordPieceTokenizer(
                str(folder / "vocab.txt"), lowercase=settings.get("do_lower_case", True)
            )
        self._pieces.no_padding()
        self._pieces.no_truncation()
        self._packer = Packer(ROW_LENGTH, (ROWS,), 1, Template.plain(self._pieces.encode("").ids[-1]))

    def batches(self, texts: Sequence[Text], weights: Sequence[float], noise: int = 0) -> Iterator[MicroBatch]:
        """Each text's targets have its number as their group, and share its weight."""
        encodings = self._pieces.encode_batch(list(texts))
        if long := sum(len(encoding) > ROW_LENGTH for encoding in encodings):
            warn(f"A judge reads only {ROW_LENGTH} word pieces, so it cut {long} long texts.")
        numbers = np.arange(len(encodings))
        for chunk in np.split(numbers, range(PLANNED_AT_ONCE, len(numbers), PLANNED_AT_ONCE)):
            sides = [_sides(encodings[number]) for number in chunk]
            firsts, seconds = [first for first, _ in sides], [second for _, second in sides]
            shares = np.take(weights, chunk) / [len(second) + 1 for second in seconds]
            yield from self._packer.pack([Examples(firsts, seconds, (0.0,) * TAGS, shares, chunk, noise + chunk)])


def _sides(encoding: tokenizers.Encoding) -> tuple[Tokens, Tokens]:
    """Without the first [SEP], which the packer adds. A long pair keeps what is nearest to that."""
    ids, split = np.array(encoding.ids, np.int32), encoding.type_ids.count(0)
    first, second = ids[: split - 1], ids[split:]
    if not len(second):
        return first[: ROW_LENGTH - 1], second
    second = np.append(second[:-1][: max(ROW_LENGTH - split, ROW_LENGTH // 2) - 1], second[-1:])
    return np.append(first[:1], first[1:][-(ROW_LENGTH - 2 - len(second)) :]), second


def load_bert(folder: Path, option: str, head: str | None = None) -> Bert:
    """Its classifier is the checkpoint's layer `head`. Without that, it is the checkpoint's own or a new one."""
    config = read_json(folder / CONFIG)
    if config.get("model_type") != "bert" or config.get("hidden_act", "gelu") != "gelu":
        raise UserError(f"{folder} is not a plain BERT. Give another model as {option}.")
    weight = 0.02 * np.random.default_rng(0).standard_normal((2, config["hidden_size"]), np.float32)
    tensors = {"classifier.weight": weight, "classifier.bias": np.zeros(2, np.float32)}
    tensors |= standard_names(read_tensors(folder))
    try:
        if head:
            tensors |= {f"classifier.{part}": tensors[f"{head}.{part}"] for part in ("weight", "bias")}
        return Bert(config, tensors)
    except KeyError as error:
        raise UserError(f"The BERT in {folder} lacks {error}. Give another model as {option}.") from error


def weights_checksum(folder: Path) -> str:
    return checksum([folder / str(choose_weights(file_names(folder), folder))])


def with_arrays(bert: Bert, arrays: Mapping[str, Any]) -> Bert:
    """A copy, on the device, in which these replace the arrays of the same names."""
    every = [jnp.asarray(arrays.get(name, array)) for name, array in named_arrays(bert).items()]
    return jax.tree.unflatten(jax.tree.structure(bert), every)


def text_logits(bert: Bert, encoder: Encoder, texts: Sequence[Text]) -> Float[np.ndarray, "texts 2"]:
    found = np.zeros((len(texts), 2))
    for batch in encoder.batches(texts, [1.0] * len(texts)):
        real = np.asarray(batch.targets.weights) > 0
        found[np.asarray(batch.targets.groups)[real]] = np.asarray(_logits(bert, batch))[real]
    return found


def fine_tune(
    bert: Bert, encoder: Encoder, texts: Sequence[Text], labels: Int[np.ndarray, " texts"], recipe: Recipe
) -> dict[str, np.ndarray]:
    """Returns the arrays that were trained. The two classes weigh the same."""
    weights, rng = (len(texts) / 2 / np.bincount(labels))[labels], np.random.default_rng(0)
    trained = {name: jnp.array(array) for name, array in named_arrays(bert).items() if recipe.trains(name)}
    rest = with_arrays(bert, dict.fromkeys(trained, 0.0))
    moments = OPTIMIZER.init(trained)
    for epoch in range(recipe.epochs):
        order = rng.permutation(len(texts))
        in_order = [texts[row] for row in order.tolist()]
        batches = list(encoder.batches(in_order, weights[order].tolist(), epoch * len(texts)))
        shuffled = rng.permutation(len(batches))
        for done, number in enumerate(track(shuffled, f"epoch {epoch + 1}", console=err, disable=not err.is_terminal)):
            progress = (epoch + (done + 0.5) / len(batches)) / recipe.epochs
            rate = recipe.learning_rate * min(progress / 0.1, (1 - progress) / 0.9)
            wanted = labels[order[np.asarray(batches[number].targets.groups)]]
            trained, moments = jax.block_until_ready(
                _update(trained, moments, rest, batches[number], wanted, rate, recipe.dropout)
            )
    return jax.device_get(trained)


@partial(jax.jit, static_argnums=2)
def _logits(bert: Bert, batch: MicroBatch, dropout_rate: float = 0.0) -> Float[Array, "slots 2"]:
    places = jnp.asarray(batch.targets.places)
    return bert(batch.rows, places - jnp.ravel(batch.rows.positions)[places], dropout_rate)


@partial(jax.jit, donate_argnums=(0, 1), static_argnums=6)
def _update(
    trained: dict[str, Array],
    moments: optax.OptState,
    rest: Bert,
    batch: MicroBatch,
    labels: Int[Array, " slots"],
    rate: float,
    dropout: float,
) -> tuple[dict[str, Array], optax.OptState]:
    def loss(trained: dict[str, Array]) -> Array:
        logits = _logits(with_arrays(rest, trained), batch, dropout)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, labels) * batch.targets.weights).sum() / 32

    directions, moments = OPTIMIZER.update(jax.grad(loss)(trained), moments, trained)
    return jax.tree.map(lambda weight, direction: weight - rate * direction, trained, directions), moments
