import csv
import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from data_pipeline import prepared
from data_pipeline.readers import read_files
from mpdl_jax import load_config
from mpdl_jax.evaluation.human.ratings import krippendorff_alpha
from mpdl_jax.evaluation.metrics.published import published_scores
from mpdl_jax.evaluation.predictions import Row, write_predictions
from tests.toy import labelled_rows, write_rows

SCRIPT, FORMULA = "<script>document.title='ran'</script><img src=x>", "=1+1"


def read_csv(path):
    return list(csv.reader(io.StringIO(path.read_text("utf-8-sig"))))


def save_as_a_spreadsheet(path, rows, delimiter, encoding):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding, "replace"))
    return path


def test_the_report_is_whole_in_a_browser_and_text_stays_text(run_copy, tmp_path, mpdl, page):
    test = write_rows(tmp_path / "hostile.tsv", [(0, SCRIPT, FORMULA), (1, SCRIPT, "<b>bold</b>")])
    mpdl("evaluate", run_copy, "--set", f"data.test={test}", "--set", "data.reading.test.markup=keep")
    (run_copy / "report.html").unlink()
    mpdl("report", run_copy)
    alone = (run_copy / "report.html").rename(tmp_path / "alone.html")
    page.goto(alone.as_uri())
    text = page.inner_text("body")
    for expected in (
        SCRIPT,
        FORMULA,
        "<b>bold</b>",
        "echo the context",
        "only in the run's pseudo.jsonl",
        "Table 5",
        "AdamW",
        "top-20 sampling at temperature 0.8",
        "data.test=own file, where the run has own file",
    ):
        assert expected in text
    assert "published" not in text
    assert page.locator("script, b").count() == 0
    assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth > 0)") == [True] * 4
    assert {path.name for path in (run_copy / "figures").glob("*.pdf")} == {
        "held_out.pdf",
        "losses.pdf",
        "weights.pdf",
        "states.pdf",
    }


def test_published_figures_are_shown_only_for_the_papers_data():
    whole, small = (
        SimpleNamespace(test=[prepared.TestRow(0, str(n), "") for n in range(count)]) for count in (978, 20)
    )
    assert published_scores(load_config("tcfc_formal"), whole)["s1"]["mpdl"]["bleu1"] == 16.5
    assert not published_scores(load_config("tcfc_formal"), small)
    assert not published_scores(load_config("sdgc"), whole)


def test_ratings_go_out_blind_and_come_back_from_a_spreadsheet(tmp_path, mpdl):
    for name, reply in (("alpha", FORMULA), ("beta", "café, @home")):
        write_predictions(tmp_path / name, [Row(f"-{n}", ([], ["yes"]), ([], [reply])) for n in range(6)])
    mpdl("rating-sheet", "alpha", "beta", "--out", "sheet.csv", "--contexts", 5)
    header, *rows = read_csv(tmp_path / "sheet.csv")
    assert len(rows) == 15 and "alpha" not in str(rows)
    assert not any(cell.startswith(("=", "-", "+", "@")) for row in rows for cell in row)
    assert [row[2] for row in rows[:3]] * 5 != [row[2] for row in rows]
    assert "may hold someone's work" in mpdl("rating-sheet", "alpha", "--out", "sheet.csv", code=2).err

    def filled(good):
        return [header, *([*row[:3], *[good if FORMULA in row[2] else "0"] * 3] for row in sorted(rows))]

    sheets = [
        save_as_a_spreadsheet(tmp_path / "a.csv", filled("0,5"), ";", "cp1252"),
        save_as_a_spreadsheet(tmp_path / "b.txt", filled("1"), "\t", "utf-16"),
    ]
    results = json.loads(mpdl("ratings", *sheets, "--key", "sheet.key.json", "--json").out)
    assert results["systems"]["alpha"]["style"] == {"mean": 0.75, "variance": 0.0625, "ratings": 10}
    assert results["systems"]["beta"]["fluency"]["mean"] == 0
    assert "0.750" in mpdl("ratings", *sheets, "--key", "sheet.key.json").out
    save_as_a_spreadsheet(tmp_path / "c.csv", filled("4"), ",", "utf-8")
    assert "from 0 to 1" in mpdl("ratings", "c.csv", "--key", "sheet.key.json", code=2).err
    (tmp_path / "sheet.about.json").unlink()  # As beside a sheet of format 1.
    assert "4.00" in mpdl("ratings", "c.csv", "--key", "sheet.key.json", "--scale", "0-4").out


def test_ratings_from_1_to_5_get_instructions_tests_and_tables(run_copy, tmp_path, mpdl):
    run = run_copy.rename(tmp_path / "reference")
    write_rows(tmp_path / "theirs.txt", [("no",)] * len(labelled_rows()))
    mpdl("rating-sheet", run, "theirs.txt", "--out", "sheet.csv", "--scale", "1-5", "--contexts", 12)
    header, *rows = read_csv(tmp_path / "sheet.csv")
    instructions = " ".join(row[header.index("instructions")] for row in rows)
    assert "from 1 to 5" in instructions and "“fancy”" in instructions and "theirs" not in str(rows)
    key = json.loads((tmp_path / "sheet.key.json").read_text())
    assert list(key.values()).count("reference") == 12 == len(rows) / 3

    rng = np.random.default_rng(0)
    for name in ("a.csv", "b.csv"):
        filled = [[*row[:3], 3, rng.integers(1, 3) + 3 * (row[2] != "no"), rng.integers(1, 6), row[6]] for row in rows]
        save_as_a_spreadsheet(tmp_path / name, [header, *filled], ",", "utf-8")
    results = json.loads(mpdl("ratings", "a.csv", "b.csv", "--key", "sheet.key.json", "--json", "--out", "t").out)
    theirs = results["comparison"]["theirs.txt"]
    assert theirs["relevance"]["p"] < 0.01 and theirs["relevance"]["interval"][1] < -2 and theirs["fluency"]["p"] == 1
    assert theirs["style"]["value"] == pytest.approx(results["systems"]["theirs.txt"]["style"]["mean"], abs=1e-3)
    assert theirs["style"]["value_interval"][0] < theirs["style"]["value"] < theirs["style"]["value_interval"][1]
    assert all("fancy" in (tmp_path / f"t.{suffix}").read_text() for suffix in ("md", "tex", "csv"))
    altered = [[row[0], f"{number}", *row[2:]] for number, row in enumerate(filled)]
    save_as_a_spreadsheet(tmp_path / "altered.csv", [header, *altered], ",", "utf-8")
    both = [mpdl("ratings", name, "--key", "sheet.key.json", "--json").out for name in ("b.csv", "altered.csv")]
    assert both[0] == both[1]
    assert "twice" in mpdl("ratings", "a.csv", tmp_path / "a.csv", "--key", "sheet.key.json", code=2).err
    copy = shutil.copy(tmp_path / "a.csv", tmp_path / "c.csv")
    assert "very same ratings" in mpdl("ratings", "a.csv", copy, "--key", "sheet.key.json").err


def test_agreement_equals_nltks():
    from nltk.metrics import AnnotationTask, interval_distance

    ratings = np.random.default_rng(0).random((3, 12)) + np.arange(12) / 6
    ratings[0, :4] = np.nan
    given = [(rater, item, value) for (rater, item), value in np.ndenumerate(ratings) if not np.isnan(value)]
    assert krippendorff_alpha(ratings) == pytest.approx(AnnotationTask(given, interval_distance).alpha())


@pytest.mark.parametrize("name", ["test.tsv", "test.jsonl"])
def test_a_context_sheet_becomes_a_test_file(toy_run, tmp_path, mpdl, name):
    mpdl("context-sheet", toy_run, "--out", "sheet.csv", "--replies", 3)
    header, *rows = read_csv(tmp_path / "sheet.csv")
    assert [len(set(filter(None, row[2:8]))) for row in rows] == [6] * 3
    rows[0][-1], rows[1][-1] = 'what, "pray"?', f"'{FORMULA}"
    save_as_a_spreadsheet(tmp_path / "sheet.csv", [header, *rows], ";", "utf-8-sig")
    assert "1 rows had none" in mpdl("test-set", "sheet.csv", "--out", name).out
    expected = [
        (str(s), context, row[s])
        for row, context in zip(rows, ('what, "pray"?', FORMULA), strict=False)
        for s in (0, 1)
    ]
    assert read_files([str(tmp_path / name)], "test").records == expected
