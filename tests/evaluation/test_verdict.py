"""What the report opens with."""

import json
import re
import shlex

import pytest
from matplotlib.axes import Axes

import mpdl_jax
from mpdl_jax.evaluation.predictions import Row
from mpdl_jax.evaluation.report import verdict as rules
from mpdl_jax.evaluation.report.headline import headline, next_step
from mpdl_jax.runs.folder import METRICS
from mpdl_jax.settings.loading import with_overrides
from tests.toy import write_rows

SENSE, STYLE, PROMPT, TRAINING = range(4)
VARIED = [Row(str(n), ([], []), ([], [f"reply {n}"])) for n in range(9)]


def verdict(*given):
    return rules.verdict(*given, mpdl_jax.load_config("shakespeare_chat", teacher="none", steps=92, freeze_steps=40))


def answers(run):
    return re.findall(r"<h3>[^<]*\? <strong>(.*)\.</strong>", (run / "report.html").read_text())


def scores(relevance=73, **generation):
    """Made up, each within 2 points."""
    own = {"relevance": relevance, "svm": 91, "copy_rate": 0}
    return {
        "s1": own,
        "intervals": {"s1": {name: [value - 2, value + 2] for name, value in own.items()}},
        "floors": {"s1": {"random_line": {"relevance": 33, "svm": 79}}},
        "step": 92,
        "generation": generation,
    }


def test_a_good_an_untrained_and_a_collapsed_run_are_told_apart(toy, toy_run, tmp_path):
    assert answers(toy_run)[STYLE] == "Yes" and answers(toy_run)[SENSE] == "Not measured"
    assert "they are better than a random line" in (toy_run / "report.html").read_text()

    def trained(name, changes):
        run = mpdl_jax.train(with_overrides(toy, changes | {"machine.out": str(tmp_path / name)}))
        mpdl_jax.evaluate(run, {"evaluation.max_rewrites": 0})
        return answers(run)

    untrained = trained("untrained", {"training.steps": 0})
    assert (untrained[STYLE], untrained[TRAINING]) == ("No", "It is untrained")
    parrot = write_rows(tmp_path / "parrot.tsv", [(f"what {n}", "I see the red dog") for n in range(40)])
    collapsed = trained("collapsed", {"training.steps": 150, "data.dialogue": parrot, "generation.strength": 0.0})
    assert (collapsed[SENSE], collapsed[TRAINING]) == ("No", "It collapsed")


def test_scores_are_read_by_their_intervals():
    ours, baseline = scores(rerank=4), scores(81, rerank=4, prompted=True)
    assert [finding.answer for finding in verdict(ours, VARIED, [], baseline)[:3]] == ["Many do", "Yes", "No"]
    assert headline(verdict(ours, VARIED, [], baseline)) == (
        "Many of the replies make sense, they have the style, but a prompt does better."
    )
    assert next_step(verdict(ours, VARIED, [], baseline)).command == "mpdl chat ."
    swapped = baseline | {"generation": {}}
    assert [verdict(swapped, VARIED, [], other)[PROMPT].answer for other in (ours, baseline)] == [
        "Yes",
        "They are level",
    ]
    assert "no even match" in verdict(swapped, VARIED, [], ours)[PROMPT].reason
    for relevance, answer in ((50, "Only some"), (34, "No")):
        assert verdict(scores(relevance), VARIED, [], None)[SENSE].answer == answer


@pytest.mark.parametrize(
    ("losses", "step", "answer"),
    [
        ({92: 3.0}, 92, "Cannot tell"),
        ({46: 3.0, 92: 2.5}, 92, "It was still improving"),
        ({46: 3.0, 90: 2.5, 92: 2.5}, 92, "It was still improving"),
        ({46: 3.0, 70: 2.5, 92: 2.51}, 92, "Yes, it has levelled off"),
        ({46: 2.0, 70: 2.6, 92: 2.5}, 92, "It overfitted"),
        ({46: 3.0, 70: 2.0, 92: 2.5}, 70, "It overfitted"),
        ({40: 2.0, 92: 2.5}, 92, "Cannot tell"),  # The freeze ends at 40.
        ({20: 3.0, 40: 2.0}, 40, "It has not begun on the style"),
    ],
)
def test_the_held_out_loss_says_how_training_went(losses, step, answer):
    log = [{"step": 1, "loss": 9.0}, *({"step": at, "validation_dia": loss} for at, loss in losses.items())]
    assert verdict(scores() | {"step": step}, VARIED, log, None)[TRAINING].answer == answer


def test_the_losses_that_it_names_are_those_that_it_plots(run_copy, mpdl, monkeypatch):
    rows = [json.loads(line) for line in (run_copy / METRICS).read_text().splitlines()]
    rows[9] |= {"validation_dia": 4.5, "validation_tra": 4.25}
    (run_copy / METRICS).write_text("".join(json.dumps(row) + "\n" for row in rows))
    plot, drawn = Axes.plot, {}

    def noting(axes, x, y, *more, **options):
        drawn[axes.get_ylabel()] = {(f"{loss:.2f}", str(step)) for step, loss in zip(x, y, strict=True)}
        return plot(axes, x, y, *more, **options)

    monkeypatch.setattr(Axes, "plot", noting)
    mpdl("report", run_copy)
    named = set(re.findall(r"([\d.]+) at step (\d+)", (run_copy / "report.html").read_text()))
    assert len(named) == 2 and named <= drawn["held-out loss"]


def test_its_command_runs_as_pasted_in_the_runs_folder(toy, mpdl, tmp_path, monkeypatch):
    changes = {
        "training.steps": 0,
        "method.freeze_steps": 1,
        "evaluation.max_rewrites": 0,
        "evaluation.max_contexts": 4,
    }
    run = mpdl_jax.train(with_overrides(toy, changes | {"machine.out": str(tmp_path / "my run")}))
    mpdl_jax.evaluate(run)
    program, *arguments = shlex.split(re.search(r'id="next">(.*)<', (run / "report.html").read_text())[1])
    monkeypatch.chdir(run)
    mpdl(*arguments)
    assert program == "mpdl" and json.loads((run / "scores.json").read_text())["step"] == 2


def test_the_report_finds_a_prompted_base_among_the_kept_results(run_copy, mpdl):
    assert answers(run_copy)[PROMPT] == "Not measured"
    mpdl("evaluate", run_copy, "--set", "seed=1", "--set", "evaluation.max_rewrites=0")
    (path,) = run_copy.glob("results/*/scores.json")
    baseline = json.loads(path.read_text())
    baseline["generation"]["prompted"], baseline["intervals"]["s1"]["svm"] = True, [1, 2]
    path.write_text(json.dumps(baseline))
    mpdl("report", run_copy)
    assert answers(run_copy)[PROMPT] == "Yes"


@pytest.mark.parametrize("width", [1280, 375])
def test_the_report_opens_with_the_verdict_and_fits_the_screen(toy_run, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((toy_run / "report.html").as_uri())
    assert page.locator("h2").all_inner_texts()[:3] == ["How it went", "Replies", "Scores"]
    assert (
        page.locator("#headline").inner_text() == "The sense of the replies was not measured, but they have the style."
    )
    table = page.locator(".more + .scroll").first
    assert page.locator(".more").first.is_visible() == table.evaluate("one => one.scrollWidth > one.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    columns = page.locator("table.numbers").first.locator("th").all_inner_texts()[1:]
    assert page.locator("dt").all_inner_texts()[: len(columns)] == columns
    assert all("is better" in text for text in page.locator("dd").all_inner_texts())
    for image in page.locator("img").all():  # A legend's text is 8.3 points in a figure of 3.6 inches.
        assert image.bounding_box()["width"] / (image.evaluate("image => image.naturalWidth") / 240) * 8.3 / 72 > 9.5


@pytest.mark.parametrize(
    ("leads", "answer"),
    [
        (([1, 9], [-3, 4]), "Yes, it wins in relevance"),
        (([1, 9], [-9, -1]), "In part: it wins in relevance, and the teacher in SVM"),
        (([-2, 9], [-9, -1]), "No, the teacher wins in SVM"),
        (([0, 9], [0, 0]), "Neither wins"),
    ],
)
def test_a_side_wins_only_beyond_chance(leads, answer):
    both = {
        name: {"ours": 50, "teacher": 50, "lead": lead} for name, lead in zip(("relevance", "svm"), leads, strict=True)
    }
    rival = {"teacher": "a model", "contexts": 9, "rerank": 1, "s1": both}
    assert verdict(scores() | {"rival": rival}, VARIED, [], None)[PROMPT].answer == answer
