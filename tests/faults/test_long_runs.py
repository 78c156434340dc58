import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from mpdl_jax.method import Pseudo
from mpdl_jax.runs.health import WINDOW_STEPS, Health
from tests.tiny import write_tiny_model
from tests.toy import CONTEXTS, FULL_SIZE, HANG_SECONDS, config_file, finish, start, wait_until

needs_proc = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory use from /proc")


def megabytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 1e6


@needs_proc
def test_memory_stays_flat_in_training(toy, tmp_path):
    last, most_megabytes = (2100, 40) if FULL_SIZE else (600, 25)
    settings = {
        "model.base": str(write_tiny_model(tmp_path / "base", layers=1, width=8)),
        "training.steps": last + 30,
        "training.batch_size": 1,
        "method.freeze_steps": 50,
        "machine.micro_batch_tokens": 32,
        "machine.save_every": 100,
        "machine.validate_every": 100,
    }
    config, used = config_file(tmp_path, toy, settings), []
    process = start("train", config, "--no-eval", cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        for step in (100, last):
            wait_until((tmp_path / f"runs/toy/checkpoints/{step}").exists, process)
            used.append(megabytes(process))
        process.wait(HANG_SECONDS)
    finally:
        process.kill()
    assert process.returncode == 0
    assert used[1] - used[0] < most_megabytes


@needs_proc
def test_memory_stays_flat_while_generate_streams(toy_run):
    count, most_megabytes = (100_000, 20) if FULL_SIZE else (40_000, 10)  # Keeping the lines would take 50 or 16.
    process, used = start("generate", toy_run, stdin=subprocess.PIPE), []
    lines = (f"{CONTEXTS[number % len(CONTEXTS)]}{' ' * 500}\n" for number in range(count))
    threading.Thread(target=lambda: (process.stdin.writelines(lines), process.stdin.flush()), daemon=True).start()
    for number in range(1, count + 1):
        assert process.stdout.readline()
        if number in (10_000, count - 1000):
            used.append(megabytes(process))
    output, progress = finish(process)
    assert not output and all(line.endswith(" lines") for line in progress.splitlines())
    assert used[1] - used[0] < most_megabytes


@pytest.mark.parametrize(
    ("text", "weight", "expected"),
    [
        (lambda n: n + 1, 0.5, None),
        (lambda n: -1, 0.5, "identical"),
        (lambda n: n, 0.5, "echo"),
        (lambda n: n + 1, 0.01, "near 0"),
        (lambda n: n + 1, 0.999, "near 1"),
    ],
)
def test_collapse_is_warned_of_once(text, weight, expected):
    health, warnings = Health({"x"}), []
    for step in range(3 * WINDOW_STEPS):
        sources = [np.array([8 * step + row]) for row in range(8)]
        texts = [np.array([text(source[0])]) for source in sources]
        warnings += health.warnings(step, {"x": Pseudo(sources, texts, texts, np.ones(8, bool), np.full(8, weight))})
    assert [expected in warning for warning in warnings] == [True] * bool(expected)
