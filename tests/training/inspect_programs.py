"""Prints, for the toy run on this process's devices, the collectives in each compiled program."""

import json
import sys
from pathlib import Path

import jax

from experiments.compiling.hlo import Program
from experiments.compiling.programs import Lowering
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.process import use_compilation_cache
from tests.training.steps import trained


def lowered_programs(learner):
    run = Lowering(
        learner.config, RunFolder.open(Path(sys.argv[1])).architecture, learner.decoder.template, learner.devices
    )
    return {
        "decode": run.decoding((learner.config.method.reply_pass,)),
        "accumulate": run.gradient(2),
        **dict(run.update()),
    }


def collectives(text):
    """How many there are at the top and inside loops, and how many numbers are reduced."""
    program = Program(text)
    everywhere = [one for one in program.within() if one.is_collective]
    top = sum(one.is_collective for one in program.computations[program.entry])
    reduced = sum(one.size for one in everywhere if one.operation.startswith("all-reduce"))
    return {"top": top, "nested": len(everywhere) - top, "reduced": reduced}


if __name__ == "__main__":
    use_compilation_cache()
    report = {}
    for sharded in (False, True):
        trainer = trained(Path(sys.argv[1]), {"machine.shard_state": sharded})
        programs, state = lowered_programs(trainer.learner), trainer.learner.state
        report[str(sharded)] = {
            name: collectives(lowered.compile().as_text()) for name, lowered in programs.items()
        } | {
            "weights": sum(array.size for array in jax.tree.leaves(state.towers)),
            "style_weights": sum(array.size for array in jax.tree.leaves(state.discriminators["style"])),
            "share_on_one_device": sum(a.addressable_data(0).size for a in jax.tree.leaves(state))
            / sum(a.size for a in jax.tree.leaves(state)),
        }
    print(json.dumps(report))
