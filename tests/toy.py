"""A made-up language that a tiny model learns in seconds, and ways to run the commands on it."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.settings.config import Config, Decoding
from mpdl_jax.settings.loading import to_yaml, with_overrides
from mpdl_jax.training.state import checkpoint_items, state_layout
from tests.tiny import write_tiny_model

ROOT = Path(__file__).parent.parent
NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}  # Under a limit on file size, Python would leave cut-off .pyc files.
HANG_SECONDS = 1200  # Only to end a hang. A slow machine must not reach it.
FULL_SIZE = bool(os.environ.get("MPDL_FULL_SIZE"))  # The long versions of some checks.
STEPS, FREEZE_STEPS = 500, 350
ANSWERS = {"cat": "dog", "dog": "bird", "bird": "fish", "fish": "cat"}
STYLED = {"I": "thou", "the": "thy", "cat": "sun", "dog": "moon", "bird": "rain", "fish": "tree"}
COLOURS = ("red", "blue", "green", "gold")
VERBS = ("like", "see", "have")
CONTEXTS = [" ".join(words) for words in itertools.product(("what", "where", "how", "do you know"), COLOURS, ANSWERS)]
CHAT, CHAT_STEPS, GREEDY = ["where cat", "I see the dog", CONTEXTS[5]], 320, Decoding()
SHORT = {"training.steps": 4, "method.freeze_steps": 2, "machine.validate_every": 0, "evaluation.max_rewrites": 0}
SHORT |= {"generation.max_tokens": 9}  # After so few steps, no reply ends.


def everyday_replies(context):
    *_, colour, animal = context.split()
    return [f"I {verb} the {colour} {ANSWERS[animal]}" for verb in VERBS]


def styled(text):
    return " ".join(STYLED.get(word, word) for word in text.split())


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return str(path)


def dialogue_rows():
    return [(context, reply) for context in CONTEXTS for reply in everyday_replies(context)]


def transfer_rows():
    return [(reply, styled(reply)) for reply in dict.fromkeys(reply for _, reply in dialogue_rows())]


def labelled_rows():
    firsts = [(context, everyday_replies(context)[0]) for context in CONTEXTS[::3]]
    return [row for context, reply in firsts for row in ((0, context, reply), (1, context, styled(reply)))]


def write_toy(folder):
    """Returns the config. The batch size divides among neither 2 nor 4 devices."""
    settings = {
        "name": "toy",
        "model.base": str(write_tiny_model(folder / "base")),
        "data.dialogue": write_rows(folder / "dialogue.tsv", dialogue_rows()),
        "data.transfer": write_rows(folder / "transfer.tsv", transfer_rows()),
        "data.test": write_rows(folder / "test.tsv", labelled_rows()),
        "data.styles": ["plain", "fancy"],
        "data.max_tokens": 9,
        "method.freeze_steps": FREEZE_STEPS,
        "method.dual_ramp_steps": 0,
        "method.dual_weight": 0.7,
        "method.transfer_weight": 0.9,
        "training.steps": STEPS,
        "training.batch_size": 7,
        "training.learning_rate": 0.006,
        "training.warmup_steps": 50,
        "training.tag_rate_factor": 2,
        "training.discriminator_rate": 1e-4,
        "training.label_smoothing": 0.01,
        "evaluation.bert": False,
        "evaluation.relevance": False,
        "machine.micro_batch_tokens": 64,
        "machine.save_every": FREEZE_STEPS,
    }
    return with_overrides(Config(), settings)


def config_file(folder, config, overrides=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "given.yaml").write_text(to_yaml(with_overrides(config, overrides or {})))
    return folder / "given.yaml"


def start(*arguments, env=None, program=("-m", "mpdl_jax"), **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, *map(str, (*program, *arguments))], env=environment, **pipes)


def finish(process, code=0, timeout=HANG_SECONDS, stdin=None):
    """Returns standard output and standard error."""
    try:
        output, errors = process.communicate(stdin, timeout)
    finally:
        process.kill()
    assert process.returncode == code, errors[-3000:]
    return output, errors


def wait_until(condition, process):
    deadline, polled = time.monotonic() + HANG_SECONDS, time.thread_time()
    while not condition():
        assert process.poll() is None, process.communicate()[1][-3000:]
        assert time.monotonic() < deadline
        time.sleep(max(0.002, 10 * (time.thread_time() - polled)))  # Leaves the core to the process.
        polled = time.thread_time()


def read_log(run, name="metrics.jsonl"):
    text = (run / name).read_text() if (run / name).is_file() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def losses(run):
    return [
        {key: value for key, value in row.items() if key != "seconds" and "validation" not in key}
        for row in read_log(run)
    ]


def stored_arrays(path, discriminators=None):
    run, checkpoints = RunFolder.open(path), Checkpoints.of(path)
    layout = checkpoint_items(
        state_layout(
            run.config, run.architecture, run.tokenizer.template, Devices.of(jax.devices()[:1]), discriminators
        )
    )
    step = checkpoints.steps()[-1]
    restored = {
        item: checkpoints.restore(step, item, tree)
        for item, tree in layout.items()
        if (checkpoints.folder / str(step) / item).exists()
    }
    return {name: np.asarray(array) for name, array in named_arrays(restored).items()}


def assert_same_run(first, second, discriminators=None):
    assert losses(first) == losses(second)
    np.testing.assert_equal(stored_arrays(first, discriminators), stored_arrays(second, discriminators))
