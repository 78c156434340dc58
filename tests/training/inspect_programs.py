"""Prints, for the toy run on this process's devices, the collectives in each compiled program."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np

from experiments.compiling.programs import Lowering
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.process import use_compilation_cache
from tests.training.steps import trained


def lowered_programs(engine):
    run = Lowering(engine.config, RunFolder.open(Path(sys.argv[1])).architecture, engine.devices)
    return {
        "decode": run.decoding((engine.config.method.reply_pass,)),
        "accumulate": run.gradient(2),
        **dict(run.update()),
    }


def collectives(text):
    """Their kinds, inside loops and outside, and how many numbers are reduced."""
    found, reduced, place = Counter(), 0, "nested"
    for line in text.splitlines():
        if line.endswith("{"):
            place = "top" if line.startswith("ENTRY") else "nested"
        if match := re.search(
            r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(", line
        ):
            found[place] += 1
            shapes = re.findall(r"f32\[([\d,]*)\]", match[1]) if match[2] == "all-reduce" else []
            reduced += sum(int(np.prod([int(size) for size in shape.split(",") if size])) for shape in shapes)
    return {"top": found["top"], "nested": found["nested"], "reduced": reduced}


if __name__ == "__main__":
    use_compilation_cache()
    report = {}
    for sharded in (False, True):
        algorithm = trained(Path(sys.argv[1]), {"machine.shard_state": sharded})
        programs, state = lowered_programs(algorithm.engine), algorithm.engine.state
        report[str(sharded)] = {
            name: collectives(lowered.compile().as_text()) for name, lowered in programs.items()
        } | {
            "weights": sum(array.size for array in jax.tree.leaves((state.towers, state.discriminators))),
            "share_on_one_device": sum(a.addressable_data(0).size for a in jax.tree.leaves(state))
            / sum(a.size for a in jax.tree.leaves(state)),
        }
    print(json.dumps(report))
