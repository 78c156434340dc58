"""Feeds the readers damaged files under a memory cap. Anything but a result or a quick UserError is a finding.

python -m tests.faults.fuzz corpora|checkpoints SECONDS
"""

import contextlib
import gzip
import itertools
import random
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.files import stream_lines
from data_pipeline.readers import read_files
from data_pipeline.records import FIELDS
from mpdl_jax import load_config
from mpdl_jax.evaluation.comparison.systems import read_replies
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.settings.loading import to_yaml
from tests.data.saved import SAVED
from tests.model.checkpoint_files import FILES, take_tensors, write
from tests.tiny import write_tiny_model

MEMORY_CAP, SLOW_SECONDS = 8 * 2**30, 5
PIECES = [*(bytes([byte]) for byte in b"\0\t\n\r\"',;|[]{}:\\ 0\x80\xff"), b"\xff" * 8, b"\xff\xff\xff\x7f"]
PIECES += [b"null", b"[]", b"{}", b"1e999", b"&#0;", b"\\ud800", b" EOS ", b"sep="]
PIECES += [b'"messages":', b"\xef\xbb\xbf", b"!!python/name:os.system "]


def mutate(content, rng, keep_length=False):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4, 10])):
        # A checkpoint's structure is near its ends; the rest is numbers.
        place = rng.choice([1, 1, -1]) * rng.randrange(min(len(content), 6000) + 1) % (len(content) + 1)
        piece = rng.choice([rng.choice(PIECES), rng.randbytes(1), bytes(content[rng.randrange(place + 1) :][:30]), b""])
        if keep_length:
            content[place : place + len(piece)] = piece
        else:
            content[place : place + rng.choice([0, 0, 1, 8, 10**6])] = piece * rng.choice([1] * 20 + [3, 3000])
    return bytes(content)


def corpus_cases(folder, rng):
    seeds = {name: content if isinstance(content, bytes) else content.encode() for name, content in SAVED.items()}
    seeds["chat.jsonl"] = (
        b'{"messages": [{"role": "user", "content": [{"text": "a"}]}, {"role": "gpt", "content": "b"}]}\n'
    )
    seeds["test.tsv"], seeds["dialogpt.tsv"] = b"0\ta\tb\n1\ta\tc\n", b"0.0 hi EOS 1.0 hello\t1.0 bye\n"
    seeds["predictions.jsonl"] = b'{"post": "a", "resp_style0": ["b"], "pred_style0": ["c"]}\n'
    seeds["config.yaml"] = to_yaml(load_config("sample")).encode()

    def stream(path):
        with path.open("rb") as file:
            return list(stream_lines(file, "input"))

    while True:
        name = rng.choice(list(seeds))
        path, content = folder / name, mutate(seeds[name], rng)
        path.write_bytes(gzip.compress(content) if rng.random() < 0.05 else content)
        special = {"predictions.jsonl": read_replies, "config.yaml": load_config}
        yield (
            path,
            special.get(name)
            or rng.choice([stream, *(lambda path, kind=kind: read_files([str(path)], kind) for kind in FIELDS)]),
        )


def checkpoint_cases(folder, rng):
    paths = []
    for layout in FILES:
        model = write_tiny_model(folder / layout, layers=1, width=4)
        paths += [write(model, layout, take_tensors(model))] * 4 + [model / "config.json"]
    while True:
        path = rng.choice(paths)
        original = path.read_bytes()
        path.write_bytes(mutate(original, rng, keep_length=rng.random() < 0.7))
        yield path, lambda path: load_base_model(str(path.parent))
        path.write_bytes(original)


def findings(cases):
    for path, read in cases:
        began = time.process_time()
        try:
            with contextlib.suppress(UserError):
                read(path)
            assert time.process_time() - began < SLOW_SECONDS, "slow"
        except Exception:
            yield f"{path.name} {path.read_bytes()[:300]!r}\n{traceback.format_exc(-2)}"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    with tempfile.TemporaryDirectory() as scratch:
        endless = {"corpora": corpus_cases, "checkpoints": checkpoint_cases}[sys.argv[1]](
            Path(scratch), random.Random()
        )
        end, counter, seen = time.monotonic() + float(sys.argv[2]), itertools.count(), set()
        for finding in findings(itertools.takewhile(lambda _: next(counter) >= 0 and time.monotonic() < end, endless)):
            if (kind := tuple(line for line in finding.splitlines() if "File" in line)) not in seen:
                seen.add(kind)
                print(finding, flush=True)
    print(f"{next(counter):,} files, {len(seen)} findings")
    sys.exit(bool(seen))
