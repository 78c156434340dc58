"""Fine-tunes BERT to tell the two styles apart."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from jaxtyping import Array, Float, Int
from rich.progress import track

from data_pipeline.errors import UserError
from data_pipeline.files import checksum
from data_pipeline.packing import TAGS, Examples, MicroBatch, Packer
from data_pipeline.storage import read_json
from data_pipeline.template import Template
from mpdl_jax.evaluation.bert import Bert, standard_names
from mpdl_jax.evaluation.judges import ByStyle, Judge, JudgeCorpus, at_most, cached, examined
from mpdl_jax.models.pretrained import locate_model, read_tensors
from mpdl_jax.models.pretrained.folder import CONFIG, choose_weights, file_names
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.settings.config import Evaluation
from mpdl_jax.terminal import err, warn

OPTION = "--set evaluation.bert_model"
ROW_LENGTH, ROWS = 128, 4  # One update sees about 32 sentences.
PLANNED_AT_ONCE = 256
LEARNING_RATE, DROPOUT = 3e-5, 0.1
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(), optax.add_decayed_weights(0.01))


class Encoder:
    """Texts -> packed rows of `[CLS] text [SEP]`."""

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
        self._packer = Packer(ROW_LENGTH, (ROWS,), 1, Template.plain(self._pieces.encode("").ids[-1]))

    def batches(self, texts: Sequence[str], weights: Sequence[float], noise: int = 0) -> Iterator[MicroBatch]:
        """Each text has one target, whose group is the text's number."""
        pieces = [np.array(encoding.ids[:-1], np.int32) for encoding in self._pieces.encode_batch(list(texts))]
        if long := sum(len(ids) >= ROW_LENGTH for ids in pieces):
            warn(f"The BERT judge reads only the first {ROW_LENGTH} word pieces of {long} long texts.")
        numbers = np.arange(len(pieces))
        for chunk in np.split(numbers, range(PLANNED_AT_ONCE, len(pieces), PLANNED_AT_ONCE)):
            sources, empty = [pieces[n][: ROW_LENGTH - 1] for n in chunk], [np.empty(0, np.int32)] * len(chunk)
            values = np.take(weights, chunk), chunk, noise + chunk
            yield from self._packer.pack([Examples(sources, empty, (0.0,) * TAGS, *values)])


def load_bert(folder: Path) -> Bert:
    """With a new classifier, unless the checkpoint has one."""
    config = read_json(folder / CONFIG)
    if config.get("model_type") != "bert" or config.get("hidden_act", "gelu") != "gelu":
        raise UserError(f"{folder} is not a plain BERT. Give another model as {OPTION}.")
    weight = 0.02 * np.random.default_rng(0).standard_normal((2, config["hidden_size"]), np.float32)
    try:
        return Bert(
            config,
            {"classifier.weight": weight, "classifier.bias": np.zeros(2, np.float32)}
            | standard_names(read_tensors(folder)),
        )
    except KeyError as error:
        raise UserError(f"The BERT in {folder} lacks {error}. Give another model as {OPTION}.") from error


def bert_judge(corpus: JudgeCorpus, settings: Evaluation) -> Judge:
    folder = locate_model(settings.bert_model, option=OPTION)
    encoder, pretrained, available = Encoder(folder), load_bert(folder), sum(map(len, corpus.train))
    if (most := settings.bert_max_sentences) and most < available:
        corpus = corpus._replace(
            train=(at_most(corpus.train[0], -(-most // 2)), at_most(corpus.train[1], -(-most // 2)))
        )
    key = [
        "bert",
        corpus.train,
        settings.bert_epochs,
        checksum([folder / str(choose_weights(file_names(folder), folder))]),
    ]
    tuned = cached(key, lambda: named_arrays(_fine_tune(pretrained, encoder, corpus.train, settings.bert_epochs)))
    bert = jax.tree.unflatten(
        jax.tree.structure(pretrained), [jnp.asarray(tuned[name]) for name in named_arrays(pretrained)]
    )
    classify = lambda texts: text_logits(bert, encoder, texts).argmax(1) == 1  # noqa: E731
    reduced = sum(map(len, corpus.train)) < available or settings.bert_epochs < Evaluation().bert_epochs
    return examined(classify, corpus, model=settings.bert_model, epochs=settings.bert_epochs, reduced=reduced)


def text_logits(bert: Bert, encoder: Encoder, texts: Sequence[str]) -> Float[np.ndarray, "texts 2"]:
    found = np.zeros((len(texts), 2))
    for batch in encoder.batches(texts, [1.0] * len(texts)):
        real = np.asarray(batch.targets.weights) > 0
        found[np.asarray(batch.targets.groups)[real]] = np.asarray(_logits(bert, batch))[real]
    return found


def _fine_tune(bert: Bert, encoder: Encoder, sides: ByStyle, epochs: int) -> Bert:
    texts, labels = [*sides[0], *sides[1]], np.repeat([0, 1], [len(side) for side in sides])
    weights, rng = (len(texts) / 2 / np.bincount(labels))[labels], np.random.default_rng(0)
    err.print(f"Fine-tuning the BERT judge ({len(texts):,} sentences, epochs: {epochs}). It is kept for this corpus.")
    bert = jax.tree.map(jnp.array, bert)
    moments = OPTIMIZER.init(bert)
    for epoch in range(epochs):
        order = rng.permutation(len(texts))
        batches = list(encoder.batches([texts[row] for row in order], weights[order].tolist(), epoch * len(texts)))
        shuffled = rng.permutation(len(batches))
        for done, number in enumerate(track(shuffled, f"epoch {epoch + 1}", console=err, disable=not err.is_terminal)):
            progress = (epoch + (done + 0.5) / len(batches)) / epochs
            rate = LEARNING_RATE * min(progress / 0.1, (1 - progress) / 0.9)
            wanted = labels[order[batches[number].targets.groups]]
            bert, moments = jax.block_until_ready(_update(bert, moments, batches[number], wanted, rate))
    return jax.device_get(bert)


@partial(jax.jit, static_argnums=2)
def _logits(bert: Bert, batch: MicroBatch, dropout_rate: float = 0.0) -> Float[Array, "slots 2"]:
    ends = jnp.asarray(batch.targets.places)
    return bert(batch.rows, ends - jnp.ravel(batch.rows.positions)[ends], dropout_rate)


@partial(jax.jit, donate_argnums=(0, 1))
def _update(
    bert: Bert, moments: optax.OptState, batch: MicroBatch, labels: Int[Array, " slots"], rate: float
) -> tuple[Bert, optax.OptState]:
    def loss(bert: Bert) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(_logits(bert, batch, DROPOUT), labels)
        return (losses * batch.targets.weights).sum() / 32

    directions, moments = OPTIMIZER.update(jax.grad(loss)(bert), moments, bert)
    return jax.tree.map(lambda weight, direction: weight - rate * direction, bert, directions), moments
