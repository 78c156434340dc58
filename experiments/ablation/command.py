"""The options of ablate.py, and the sweep from plan to table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from data_pipeline.errors import UserError
from data_pipeline.prepare import find_sources, prepare
from data_pipeline.prepared import PreparedData
from data_pipeline.storage import local_path
from experiments.ablation import results, studies
from experiments.ablation.cost import cost_table
from experiments.ablation.full_model import CHAT, PAPER, full_model
from experiments.ablation.prompts import missing_prompts
from experiments.ablation.runs import Run, execute, plan, rescorings
from experiments.ablation.studies import Study, System
from mpdl_jax.api.configs import choose_source
from mpdl_jax.cli.options import TrainOptions, with_option_groups
from mpdl_jax.entry_point import run_script
from mpdl_jax.evaluation.comparison.build import compare, system_notices
from mpdl_jax.evaluation.comparison.systems import Replies, read_replies, warnings_about
from mpdl_jax.evaluation.metrics.build import scorer_for_run
from mpdl_jax.evaluation.metrics.published import published_scores
from mpdl_jax.evaluation.summary import print_table
from mpdl_jax.inference.prompted import require_chat_base
from mpdl_jax.models.pretrained import load_architecture, load_tokenizer
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.recipes import CHARACTER
from mpdl_jax.terminal import err, printable, warn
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
    baselines = {"pipeline": pipeline, "s2s-bt": s2s_bt, "srjt": srjt, "sfusion": sfusion}
    asked = list(dict.fromkeys([System(), variant, *(System((name,)) for name, given in baselines.items() if given)]))
    if len(asked) == 1 and not (prompted or additions or table or figure or seeds > 1):
        raise UserError("Name a variant such as --no-dx, a baseline such as --srjt, or --table 8. See --help.")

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
                "+".join(system.name for system in asked[1:] if studies.NO_RERANK not in system.variants) or "seeds",
                "Against the full model",
                asked,
                styles=("s1", "s0"),
            )
        )

    systems = list(dict.fromkeys(system for study in chosen for system in study.systems))
    runs = plan(config, typed, systems, seeds, root)
    if dry_run:
        return print_table(cost_table(runs, data, scored))
    failed = [run for run in _share(runs, task) if not _complete(run, runs, scored)]
    if scored and task is None:
        again = rescorings(runs, systems, missing_prompts(config, data) if prompted else {})
        failed += [run for run in again if run.folder in (each.folder for each in failed) or not _rescore(run)]
        for result in filter(None, (run.current_result() for run in runs)):
            result.make_latest()
        runs += again
        for study in chosen:
            _show(study, config, data, [run for run in runs if run.system in study.systems], failed, root, sizes)
    if failed:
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


def _complete(run: Run, runs: Sequence[Run], scored: bool) -> bool:
    finished = run.is_finished(scored)
    if finished and not run.is_sfusion:
        stored = RunFolder.open(run.folder)
        RunFolder(run.folder, stored.manifest, run.config).data()  # Refuses corpora that have changed since.
    err.print(printable(f"{run.folder}: {'already finished' if finished else run.system.name}"), style="bold")
    if scored and (result := run.current_result()):
        result.make_latest()
    return finished or execute(run, runs, scored)


def _rescore(run: Run) -> bool:
    err.print(printable(f"{run.folder}: {run.system.name}"), style="bold")
    return run.is_finished(True) or execute(run, [], True)


def _show(
    study: Study,
    config: Config,
    data: PreparedData,
    runs: list[Run],
    failed: list[Run],
    root: Path,
    sizes: dict[str, int],
) -> None:
    missing = {run.system for run in failed}
    if System() in missing:
        return warn(f"{study.title}: the full model failed, so there is nothing to compare with.")
    systems = {
        system.name: [_replies(run) for run in runs if run.system == system]
        for system in study.systems
        if system not in missing
    }
    warnings = warnings_about(systems, config.machine.data_dir)
    warnings += [f"{system.name} failed and is left out." for system in study.systems if system in missing]
    for warning in warnings:
        warn(warning)
    notes = [f"The recipe is {config.name}, {config.training.steps} steps of {config.training.batch_size}.", *warnings]
    said = system_notices(systems)  # Scores from before format 3 have no word of an overlap.
    overlaps = map(str, data.overlaps if config.evaluation.split == "test" else ())
    notes += [overlap for overlap in overlaps if not any(overlap in notice for notice in said)]
    scorer = scorer_for_run(RunFolder.open(runs[0].folder), data, config.evaluation)
    comparison = compare(scorer, systems, config.data.styles, notes)
    comparison = results.for_study(study, comparison, bool(published_scores(config, data)))
    comparison.print()
    return results.write_results(root / "tables" / f"{config.name}-{study.name}", study, comparison, sizes)


def _replies(run: Run) -> Replies:
    result = run.current_result() if run.only_scores else None
    return read_replies(result.folder)._replace(wanted=run.config) if result else read_replies(run.folder)


def main() -> None:
    run_script(ablate, "ablate.py")
