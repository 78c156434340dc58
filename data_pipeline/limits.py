"""Bounds on what is read, far above real use. docs/data.md lists them."""

MAX_LINE_CHARACTERS = 1_000_000
MAX_FILE_BYTES = 2 * 2**30  # Also after decompression.
MAX_COMPRESSION_RATIO = 500  # Text reaches about 4. Checked above RATIO_FREE_BYTES.
RATIO_FREE_BYTES = 64 * 2**20
MAX_JSON_DEPTH = 100
MAX_ARCHIVE_FILES = 100_000


def most_unpacked(packed_bytes: int) -> int:
    return min(MAX_FILE_BYTES, max(RATIO_FREE_BYTES, packed_bytes * MAX_COMPRESSION_RATIO))
