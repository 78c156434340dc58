"""A TensorFlow Datasets dataset -> records, without TensorFlow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.readers.objects import read_items
from data_pipeline.records import Corpus

PREFIX = "tfds:"


def read_tfds(source: str, corpus: Corpus) -> None:
    """`tfds:NAME` or `tfds:FOLDER`, then optionally `@SPLIT`."""
    name, _, split = source.removeprefix(PREFIX).partition("@")
    corpus.layout = f"TFDS, split {split or 'train'}"
    try:
        import tensorflow_datasets as tfds

        if Path(name).is_dir():
            examples = tfds.builder_from_directory(name).as_data_source(split=split or "train")
        else:
            examples = tfds.data_source(name, split=split or "train", builder_kwargs={"file_format": "array_record"})
        read_items([(f"example {number}", _plain(example)) for number, example in enumerate(examples, 1)], corpus)
    except UserError:
        raise
    except Exception as error:  # A dataset's builder can raise anything.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise UserError(
            f"Cannot read {source}: {cause}\nName a dataset of the TFDS catalogue, "
            "or a folder in the array_record format."
        ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
