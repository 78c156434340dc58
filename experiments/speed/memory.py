"""The memory that one device needs for each DialoGPT size, from XLA's analysis of the compiled programs.

It compiles for the device at hand and allocates nothing. JAX_NUM_CPU_DEVICES=8 stands in for eight devices.
compile_for.py does the same for a GPU that is not at hand.
"""

from typing import Annotated

import jax
from typer import Option

from data_pipeline.errors import UserError
from data_pipeline.template import Template
from experiments.compiling.programs import Lowering
from experiments.speed.workload import SIZES
from mpdl_jax import load_config
from mpdl_jax.cli.options import Assignments
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import parse_assignments
from mpdl_jax.training.kernels import training_devices
from mpdl_jax.training.memory import scratch_bytes


def device_memory(
    size: Annotated[list[str] | None, Option(help="small, medium or large; by default all.")] = None,
    tokens: Annotated[int, Option(min=1, help="In one device's micro-batch.")] = 3072,
    assignments: Assignments = None,
) -> None:
    """Give the memory that each DialoGPT size needs on the devices at hand."""
    config = load_config("tcfc_formal", parse_assignments(assignments or ()))
    rows = [
        [name, *(f"{part / 2**30:.1f}" for part in _bytes(config, name, tokens))]
        for name in size or ("small", "medium", "large")
    ]
    title = f"GiB on each of {jax.device_count()} devices; b = {config.training.batch_size}, {tokens} tokens at a time"
    print_table(Table(title, ["size", "resident", "gradient scratch", "decoding scratch", "needed"], rows))


def _bytes(config: Config, name: str, tokens: int) -> tuple[int, int, int, int]:
    if name not in SIZES:
        raise UserError(f"--size takes one of {', '.join(SIZES)}.")
    template = Template.plain(0)
    found = Devices.of(jax.devices(), config.machine.compute_type)
    run = Lowering(config, SIZES[name], template, training_devices(found, config, SIZES[name], template))
    gradient = scratch_bytes(run.gradient(max(tokens // run.packer.row_length, 1)).compile())
    loops = dict(run.token_loops()).values() or [(config.method.reply_pass,)]
    decoding = max(scratch_bytes(run.decoding(settings).compile()) for settings in loops)
    resident = run.planner.resident_bytes()
    return resident, gradient, decoding, resident + max(gradient, decoding)
