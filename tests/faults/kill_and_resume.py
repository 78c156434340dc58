"""Kills a run at random moments, and checks that it ends exactly as an uninterrupted one does.

python -m tests.faults.kill_and_resume [KILLS]
"""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import mpdl_jax
from mpdl_jax.runs.saving import UNFINISHED
from tests.toy import assert_same_run, config_file, finish, read_log, start, wait_until, write_toy

STEPS_PER_KILL = 12


def is_saving(run):
    return any((run / "checkpoints").glob(UNFINISHED))


def kill_and_resume(folder, config, kills):
    """Returns how many kills fell where."""
    steps, rng, moments = STEPS_PER_KILL * (kills + 1), random.Random(0), Counter()
    settings = {
        "training.steps": steps,
        "method.freeze_steps": steps // 2,
        "machine.save_every": 5,
        "machine.validate_every": 0,
    }
    command, run = ("train", config_file(folder, config, settings), "--no-eval", "--out"), folder / "killed"
    mpdl_jax.train(mpdl_jax.load_config(command[1], {"machine.out": str(folder / "whole")}))
    for kill in range(kills):
        process = start(*command, run)
        # A random time would nearly always fall in the imports, so wait for a random point of progress first.
        target, in_save = STEPS_PER_KILL * kill + rng.randint(1, STEPS_PER_KILL), kill % 3 == 1
        if kill % 10 == 9:
            time.sleep(rng.uniform(1, 7))
        else:
            wait_until(lambda target=target: len(read_log(run)) >= target, process)
            if in_save:
                wait_until(lambda: is_saving(run), process)
            time.sleep(rng.uniform(0, 0.02))
        process.kill()
        process.communicate()
        stage = "in the dual stage" if len(read_log(run)) > steps // 2 else "in the freeze stage"
        moments["while starting" if kill % 10 == 9 else "in a save" if is_saving(run) else stage] += 1
    finish(start(*command, run))
    assert_same_run(run, folder / "whole")
    assert read_log(run, "pseudo.jsonl") == read_log(folder / "whole", "pseudo.jsonl")
    return moments


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = kill_and_resume(Path(scratch), write_toy(Path(scratch)), int(sys.argv[1]) if sys.argv[1:] else 50)
    print(f"Identical weights, optimizer state, losses and pseudo pairs. Kills: {dict(found)}")
