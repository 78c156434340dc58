"""The options of ablate.py, and the sweep from plan to table."""

from functools import cache
from typing import Annotated, Any

from typer import Exit, Option

from data_pipeline.buckets import absolute, address_of
from data_pipeline.errors import UserError
from data_pipeline.prepare import find_sources, prepare
from data_pipeline.storage import local_path
from experiments.ablation import studies
from experiments.ablation.cost import cost_table
from experiments.ablation.full_model import CHAT, PAPER, full_model
from experiments.ablation.grid import parse_grid, settings_at
from experiments.ablation.prompts import missing_prompts
from experiments.ablation.rival import rival_replies
from experiments.ablation.runs import Run, plan, rescorings
from experiments.ablation.studies import LORA, NO_EXTENSION, Point, Study, System
from experiments.ablation.sweep import Sweep
from mpdl_jax.api.configs import choose_source
from mpdl_jax.api.extension import load_extension
from mpdl_jax.cli.options import Extend, TrainOptions, with_option_groups
from mpdl_jax.entry_point import run_script
from mpdl_jax.evaluation.metrics.scorer import COLUMNS
from mpdl_jax.evaluation.summary import print_table
from mpdl_jax.inference.prompted import require_chat_base
from mpdl_jax.models.pretrained import load_architecture, load_tokenizer
from mpdl_jax.runs.folder import data_folder
from mpdl_jax.runs.sharing import shown_chat_model
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.settings.recipes import CHARACTER
from mpdl_jax.terminal import err, printable, silenced, warn
from mpdl_jax.training.initialization import fitted

SWITCHES, BASELINES = "Switches, which combine into one variant", "Baselines, a row each"


def _flag(name: str, panel: str, description: str) -> Any:
    return Option(f"--{name}", help=description, rich_help_panel=panel)


@with_option_groups
def ablate(
    options: TrainOptions,
    no_dx: Annotated[bool, _flag("no-dx", SWITCHES, "Pseudo contexts all weigh 1.")] = False,
    no_dy: Annotated[bool, _flag("no-dy", SWITCHES, "Pseudo styled replies all weigh 1.")] = False,
    pred: Annotated[bool, _flag("pred", SWITCHES, "Discriminators are trained first, then frozen.")] = False,
    unpaired: Annotated[bool, _flag("unpaired", SWITCHES, "No transfer pairs.")] = False,
    routed: Annotated[bool, _flag("routed", SWITCHES, "SRJT's encoder-decoder form.")] = False,
    discriminator: Annotated[str, _flag("discriminator", SWITCHES, "ffn, transformer2 or transformer8.")] = "ffn",
    tra_size: Annotated[int | None, _flag("tra-size", SWITCHES, "Use this many transfer pairs.")] = None,
    dia_size: Annotated[int | None, _flag("dia-size", SWITCHES, "Use this many dialogue pairs.")] = None,
    pipeline: Annotated[bool, _flag("pipeline", BASELINES, "Reply, then rewrite.")] = False,
    s2s_bt: Annotated[bool, _flag("s2s-bt", BASELINES, "The pipeline, without transfer pairs.")] = False,
    srjt: Annotated[bool, _flag("srjt", BASELINES, "Zheng et al. 2021.")] = False,
    sfusion: Annotated[bool, _flag("sfusion", BASELINES, "Gao et al. 2019.")] = False,
    prompted: Annotated[bool, _flag("prompted", BASELINES, "The untrained chat base, given examples.")] = False,
    lora: Annotated[bool, _flag("lora", BASELINES, "Plain LoRA on the same data.")] = False,
    rival: Annotated[
        str | None, _flag("rival", BASELINES, "Another chat model, prompted: a name, folder or address.")
    ] = None,
    rival_model: Annotated[str | None, _flag("rival-model", BASELINES, "The model at the rival's address.")] = None,
    no_extension: Annotated[bool, _flag("no-extension", BASELINES, "The full model without --extend.")] = False,
    grids: Annotated[
        list[str] | None,
        Option("--grid", metavar="KEY=A,B,C", help="Try each value, crossed with all else. Repeatable."),
    ] = None,
    choose_by: Annotated[
        str | None, Option(metavar="SCORE", help="The validation score that picks a grid's best.")
    ] = None,
    extend: Extend = None,
    backup: Annotated[str | None, Option(metavar="DIR|ADDRESS", help="Keep a copy of each run in here.")] = None,
    table: Annotated[list[int] | None, Option(metavar="6|8|9|10", help="Rebuild this table of the paper.")] = None,
    figure: Annotated[int | None, Option(metavar="6", help="Rebuild this figure of the paper.")] = None,
    additions: Annotated[
        bool, Option("--additions", help="Leave out the dual stage, each discriminator and each addition in turn.")
    ] = False,
    seeds: Annotated[int, Option(min=1, help="Repeat every run with this many seeds.")] = 1,
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"A preset or a config file; by default {PAPER}, with --prompted or --additions {CHAT}, "
            f"and {CHARACTER} for your own files.",
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and estimate their cost.")] = False,
    task: Annotated[
        str | None, Option(metavar="I/N", help="Train only share I of N, counted from 0, as in a job array.")
    ] = None,
) -> None:
    """Train variants beside the full model, under the same seed and budget. --out names the folder of all runs."""
    if (
        set(table or ()) - {6, 8, 9, 10}
        or figure not in (None, 6)
        or discriminator not in ("ffn", "transformer2", "transformer8")
    ):
        raise UserError(
            "Choose --table 6, 8, 9 or 10, --figure 6, and --discriminator ffn, transformer2 or transformer8."
        )
    if any(size is not None and size < 1 for size in (tra_size, dia_size)):
        raise UserError("--tra-size and --dia-size must be at least 1.")
    switches = {
        "no-dx": no_dx,
        "no-dy": no_dy,
        "pred": pred,
        discriminator: discriminator != "ffn",
        "unpaired": unpaired,
        "routed": routed,
    }
    variant = System(tuple(name for name, given in switches.items() if given), tra_size, dia_size)
    baselines = {"pipeline": pipeline, "s2s-bt": s2s_bt, "srjt": srjt, "sfusion": sfusion, LORA: lora}
    others_asked = prompted or additions or table or figure or seeds > 1 or grids or rival
    baselines[NO_EXTENSION] = no_extension or bool(
        extend and variant == System() and not (others_asked or any(baselines.values()))
    )
    asked = list(dict.fromkeys([System(), variant, *(System((name,)) for name, given in baselines.items() if given)]))
    if len(asked) == 1 and not others_asked:
        raise UserError("Name a variant such as --no-dx, a baseline such as --srjt, or --table 8. See --help.")
    if (no_extension and not extend) or (rival_model and not rival) or (choose_by and not grids):
        raise UserError("--no-extension goes with --extend, --rival-model with --rival, and --choose-by with --grid.")
    if grids and (table or figure or additions or sfusion):
        raise UserError(
            "--grid crosses with switches and baselines, but not with --sfusion or a whole study. Run those apart."
        )
    metrics, points = load_extension(extend).metrics, parse_grid(grids or (), options.overrides)
    if choose_by and choose_by not in (known := [*COLUMNS, *metrics]):
        raise UserError(f"There is no score {choose_by!r}. Give --choose-by one of: {', '.join(known)}.")
    if address_of(options.out or ""):
        raise UserError("A sweep works in a folder on this machine. Give the bucket as --backup.")

    any_routed = routed or srjt or bool({9, 10} & set(table or ()))  # Those tables have an `srjt` row.
    typed, scored = options.overrides, not options.no_eval
    root = local_path(typed.get("machine.out") or "runs", "--out")
    has_own_text = bool(typed.keys() & {"data.style_text", "data.transfer", "data.speaker", "data.styled_dialogue"})
    default = CHARACTER if has_own_text else CHAT if prompted or additions else PAPER
    source = choose_source(preset or default, typed, root)
    if 10 in (table or ()):  # J needs both judges.
        typed |= {"evaluation.bert": True}
    if prompted and has_own_text and source == CHAT:
        typed = {"generation.prompt_s1": ()} | typed  # The preset's prompt asks for Shakespeare.
    config = full_model(source, typed, root, any_routed)
    if (tra_size or figure or 9 in (table or ())) and config.data.clearest_pairs:
        warn("This study varies the number of transfer pairs, so its runs do not keep only the clearest.")
        typed |= {"data.clearest_pairs": None}
        config = full_model(source, typed, root, any_routed)
    find_sources(config.data, data_folder(config))
    tokenizer = load_tokenizer(config.model.base, config.model.system_prompt)
    config = fitted(config, load_architecture(config.model.base), tokenizer)
    if prompted:
        require_chat_base(tokenizer.template, config)
        asked += studies.against_the_prompted_base(config.generation.rerank > 1)
    data = prepare(config.data, tokenizer, data_folder(config), config.seed)
    sizes = {"dialogue": len(data.train.contexts), "transfer": len(data.train.transfer_s0)}
    chosen = [studies.table(number, sizes.__getitem__) for number in table or ()]
    chosen += [studies.figure6(sizes.__getitem__)] if figure else []
    chosen += [studies.additions(config)] if additions else []
    if len(asked) > 1 or not chosen:
        chosen.append(
            Study(
                "+".join(
                    [system.name for system in asked[1:] if studies.NO_RERANK not in system.variants]
                    + ([extend.stem] if extend else [])
                    + ["rival"] * bool(rival)
                    + ["grid"] * bool(grids)
                )
                or "seeds",
                "Against the full model",
                [system._replace(settings=point) for system in asked for point in points],
                styles=("s1", "s0"),
            )
        )

    split, systems = config.evaluation.split, list(dict.fromkeys(one for study in chosen for one in study.systems))

    @cache
    def full_at(point: Point) -> Config:
        if not point:
            return config
        with silenced():
            own = full_model(source, typed | settings_at(point), root, any_routed)
        own = fitted(own, load_architecture(own.model.base), load_tokenizer(own.model.base, own.model.system_prompt))
        return with_overrides(own, {"name": config.name})

    runs = plan(
        full_at, typed, systems, seeds, root, extend and extend.absolute(), backup and absolute(backup, "--backup")
    )
    if dry_run:
        return print_table(cost_table(runs, data, scored))
    sweep = Sweep(config, data, runs, root, metrics)
    sweep.train(_share(runs, task), scored and not grids)
    if scored and grids:  # Only the best get to see the test.
        runs = [run.scored_on("validation") for run in runs]
        sweep.rescore(_share(runs, task))
    if scored and task is None:
        sweep.rescore(again := rescorings(runs, systems, missing_prompts(config, data) if prompted else {}))
        for result in filter(None, (run.current_result() for run in runs)):
            result.make_latest()
        sweep.runs = runs + again
        others = (
            {
                f"prompted {shown_chat_model(rival, rival_model)}": rival_replies(
                    rival, rival_model, config, data, seeds, root
                )
            }
            if rival
            else {}
        )
        for study in chosen:
            sweep.show(*(sweep.tuned(study, choose_by, split) if grids else (study, sweep.runs)), others, sizes)
    if failed := sweep.failed:
        err.print(
            printable(f"These runs failed: {', '.join(map(str, failed))}. The same command tries them again."),
            style="red",
        )
        raise Exit(1)
    return None


def _share(runs: list[Run], task: str | None) -> list[Run]:
    index, _, count = (task or "0/1").partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise UserError(f"--task needs I/N with I from 0 to N - 1, such as 0/4, not {task!r}.")
    return runs[int(index) :: int(count)]


def main() -> None:
    run_script(ablate, "ablate.py")
