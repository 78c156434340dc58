"""The options of compile_for.py, and its table."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from data_pipeline.template import Template
from experiments.compiling.analysis import analyse
from experiments.compiling.cards import CARDS
from experiments.compiling.cudnn import cudnn_obstacle
from experiments.compiling.programs import Lowering
from experiments.speed.workload import SIZES
from mpdl_jax.api.configs import configure, settings_of
from mpdl_jax.api.facts import Machine
from mpdl_jax.cli.options import Assignments, Json
from mpdl_jax.entry_point import run_script
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.models.pretrained import load_architecture, load_tokenizer
from mpdl_jax.runs.placement import USABLE_SHARE, DoesNotFit, place, usable_bytes
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import parse_assignments, with_overrides
from mpdl_jax.terminal import out, warn
from mpdl_jax.training.initialization import require_fitting, within_positions
from mpdl_jax.training.kernels import without_unusable_kernels

ADVICE = (
    "Use more cards with --set machine.shard_state=true, or a smaller model.base. If the gradient needs the most, try "
    "--set machine.rematerialize=true, and leave machine.micro_batch_tokens unset. If decoding does, lower the batch."
)
# These need no network. Any other model's config and tokenizer are read.
KNOWN_SIZES = {f"microsoft/DialoGPT-{size}": SIZES[size] for size in ("small", "medium", "large")} | {
    "distilbert/distilgpt2": SIZES["distilgpt2"],
    "meta-llama/Llama-3.1-8B-Instruct": SIZES["llama-8b"],
    "meta-llama/Llama-3.1-70B-Instruct": SIZES["llama-70b"],
}


class WithKnownSizes(Machine):
    def chat_base(self, asked: Config) -> bool:
        return KNOWN_SIZES[asked.model.base].model_type != "gpt2" if _is_known(asked) else super().chat_base(asked)

    def smollm3(self, asked: Config) -> bool:
        return not _is_known(asked) and super().smollm3(asked)


def _is_known(asked: Config) -> bool:
    return "base" in asked.model.model_fields_set and asked.model.base in KNOWN_SIZES


def compile_for(
    card: Annotated[str, Argument(metavar="|".join(CARDS), help="A T4, an A100 of 40 GB, or an H100 of 80 GB.")],
    devices: Annotated[int, Option(min=1, max=1024, help="How many cards share the run.")] = 1,
    preset: Annotated[str, Option(metavar="NAME", help="A preset or a config file.")] = "tcfc_formal",
    assignments: Assignments = None,
    pair_tokens: Annotated[
        int | None,
        Option(min=2, help="In an average pair. By default three quarters of data.max_tokens, and the template's."),
    ] = None,
    hlo: Annotated[Path | None, Option(metavar="DIR", help="Write each program's scheduled text here.")] = None,
    as_json: Json = False,
) -> None:
    """Say whether a run fits a GPU, with which micro-batch, and what bounds it. Needs no GPU, corpora or weights."""
    if card not in CARDS:
        raise UserError(f"There is no card called {card!r}. Choose one of {', '.join(CARDS)}.")
    on_the_card = WithKnownSizes(lambda: False, usable=lambda _: USABLE_SHARE * CARDS[card].memory_limit)
    config = configure(preset, settings_of(parse_assignments(assignments or ())), machine=on_the_card, resumes=False)
    architecture = KNOWN_SIZES.get(config.model.base) or load_architecture(config.model.base)
    known = config.model.base in KNOWN_SIZES
    template = Template.plain(0) if known else load_tokenizer(config.model.base, config.model.system_prompt).template
    require_fitting(config := within_positions(config, architecture, template), architecture, template)
    if hlo:
        hlo.mkdir(parents=True, exist_ok=True)
    mesh = without_unusable_kernels(Devices.of(CARDS[card].devices(devices), config.machine.compute_type), config)
    if mesh.platform.fused_attention and (obstacle := cudnn_obstacle(mesh)):
        warn(f"On the card this run would use cuDNN's attention, but these figures are for plain attention: {obstacle}")
        mesh = mesh.with_plain_attention()
    limit = CARDS[card].memory_limit
    with suppress(DoesNotFit):  # The figures then show by how much.
        mesh, bits = place(config, architecture, mesh, None, True, limit)
        config = with_overrides(config, {"model.weight_bits": bits})
    run = Lowering(config, architecture, template, mesh, usable_bytes(config, mesh, limit))
    figures, texts = analyse(
        run, CARDS[card], pair_tokens or round(0.75 * config.data.max_tokens) + len(template.suffix) - 1
    )
    if hlo:
        for name, text in texts.items():
            write_text(hlo / f"{name}.txt", text)
    out.print(json.dumps(figures, indent=1)) if as_json else _print(figures)


def _print(found: dict[str, Any]) -> None:
    out.print(
        f"The run {'fits' if found['fits'] else 'does not fit'} {found['devices']} × {found['card']}, "
        f"in {found['compute_type']} with {found['attention']} attention. "
        f"Each card needs {found['memory_gib']} GiB, and a run may plan on {found['memory_limit_gib']}."
    )
    if not found["fits"]:
        out.print(ADVICE)
    out.print(
        f"A micro-batch has {found['micro_batch_tokens']} tokens on each card, "
        f"bound by {found['micro_batch_bound_by']}, if a pair has {found['assumed_pair_tokens']} tokens on average."
    )
    ways = {"keeps its base in 8 bits": found["weight_bits"] == 8, "shards its base": found["base_sharded"]}
    if chosen := [way for way, holds in (ways | {"recomputes each block": found["rematerialize"]}).items() if holds]:
        out.print(f"The run {', and '.join(chosen)}.")
    memory = [["the state, at all times", str(found["resident_gib"])]]
    memory += [[f"{name}, while it runs", str(size)] for name, size in found["scratch_gib"].items()]
    print_table(Table("Memory on each card", ["for", "GiB"], memory))
    out.print(f"The token loops of a dual step run at most {found['serial_kernels']:,} kernels one after another.")
    seconds = [[part, f"{value * 1000:.0f}"] for part, value in found["estimated_seconds"].items()]
    print_table(Table("A dual step: estimates, not measurements", ["part", "ms"], seconds))
    out.print(f"By that estimate, its speed is bound by {found['speed_bound_by']}.")


def main() -> None:
    run_script(compile_for, "compile_for.py")
