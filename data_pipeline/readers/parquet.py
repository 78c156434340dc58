"""Parquet, as the Hugging Face hub ships data -> records."""

from pathlib import Path

from data_pipeline import limits
from data_pipeline.errors import UserError
from data_pipeline.readers.objects import read_items
from data_pipeline.readers.unread import count_unread
from data_pipeline.records import Corpus

MAGIC = b"PAR1"


def read_parquet(path: Path, corpus: Corpus) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    corpus.layout, rows, size = "Parquet", [], 0
    try:
        with ParquetFile(path) as file:
            for batch in file.iter_batches(1024):
                if (size := size + batch.nbytes) > limits.MAX_FILE_BYTES:
                    raise UserError(
                        f"{path} unpacks to more than {limits.MAX_FILE_BYTES // 2**30} GiB. Use a part of it."
                    )
                rows += batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is a damaged Parquet file ({str(error)[:200]}). Copy it again.") from error
    read_items(items := [(f"row {number}", row) for number, row in enumerate(rows, 1)], corpus)
    count_unread(items, corpus)
