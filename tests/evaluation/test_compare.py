import csv
import html
import json
import shutil
import subprocess

import pytest

from mpdl_jax.evaluation.comparison.spelling import unlike
from mpdl_jax.evaluation.predictions import Row, in_style, write_predictions
from tests.toy import CONTEXTS, write_rows

REFERENCES = [
    f'I do not see the {context.split()[-1]} , it\'s "{n}" & more.' for n, context in enumerate(CONTEXTS[:12])
]
TEST = [(style, context, reply) for context, reply in zip(CONTEXTS, REFERENCES, strict=False) for style in (0, 1)]


@pytest.fixture
def compare(mpdl, toy, tmp_path):
    write_rows(tmp_path / "test.tsv", TEST)
    return lambda *more, **how: mpdl("compare", "--test", "test.tsv", "--base-model", toy.model.base, *more, **how)


def lines(path, replies):
    return write_rows(path, [(reply,) for reply in replies])


def test_the_references_score_100_beside_a_run_however_they_are_given(run_copy, tmp_path, mpdl):
    mpdl("evaluate", run_copy, "--test", write_rows(tmp_path / "test.tsv", TEST))
    rows = [Row(context, in_style(style, [reply]), in_style(style, [reply])) for style, context, reply in TEST]
    write_predictions(tmp_path / "as_written.jsonl", rows[::-1])
    write_predictions(tmp_path / "one_style.jsonl", [row._replace(references=([], [])) for row in rows[1::2]])
    lines(tmp_path / "escaped.txt", [html.escape(reply) for *_, reply in TEST])
    result = mpdl("compare", "one_style.jsonl", run_copy, "as_written.jsonl", "escaped.txt", "--json", "--out", "t")
    found, own = json.loads(result.out), json.loads((run_copy / "scores.json").read_text())
    assert list(found["s0"]) == ["run", "as_written.jsonl", "escaped.txt"] and len(found["s1"]) == 4
    for style, systems in found.items():
        assert {name: figures["value"] for name, figures in systems.pop("run").items()} == own[style]
        assert {system[score]["value"] for system in systems.values() for score in ("bleu1", "sacrebleu")} == {100}
    assert "escaped.txt is not written like the references: 24 of 24 predictions have HTML escapes" in result.err
    assert "as_written.jsonl is not" not in result.err and "data.test=" in result.err
    table = json.loads((tmp_path / "t.json").read_text())
    assert table["floors"]["s1"]["echo the context"] == own["floors"]["s1"]["echo"]
    assert table["made_from"]["run"][0]["checkpoint"] == own["checkpoint"]
    assert "no replies in plain from one" in (tmp_path / "t.md").read_text()


def test_llama_factorys_predictions_are_read_in_the_tests_order(compare, tmp_path):
    rows = [{"prompt": f"user\n{context}\nassistant\n", "predict": reply, "label": "x"} for _, context, reply in TEST]
    for name, own in (("right.jsonl", rows), ("turned.jsonl", rows[::-1])):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in own))
    other = lines(tmp_path / "other.txt", ["Cat."] * len(TEST))
    assert json.loads(compare("right.jsonl", other, "--json").out)["s1"]["right.jsonl"]["bleu1"]["value"] == 100
    assert "Keep the order" in compare("turned.jsonl", other, code=2).err


def test_lines_that_do_not_fit_the_test_are_refused(compare, mpdl, tmp_path):
    half, short = lines(tmp_path / "half.txt", REFERENCES), lines(tmp_path / "short.txt", REFERENCES[1:])
    assert "--style" in compare(half, half, code=2).err
    assert list(json.loads(compare(half, half, "--style", "s1", "--json").out)) == ["s1"]
    assert "has 11 lines" in compare(half, short, "--style", "s1", code=2).err
    assert "has columns" in compare(half, "test.tsv", "--style", "s1", code=2).err
    assert "--test FILE" in mpdl("compare", half, half, code=2).err
    write_predictions(tmp_path / "other.jsonl", [Row(c, ([], ["no"]), ([], [r])) for _, c, r in TEST[::2]])
    assert "other references" in compare(half, "other.jsonl", "--style", "s1", code=2).err


def test_lines_that_fit_the_test_in_two_ways_need_their_style(compare, tmp_path):
    rows = sorted([*TEST, *TEST[1::2]])  # As many rows in S1 as there are contexts in both styles.
    write_rows(tmp_path / "test.tsv", rows)
    fancy = lines(tmp_path / "fancy.txt", [reply for style, _, reply in rows if style])
    assert "--style" in compare(fancy, fancy, code=2).err
    found = json.loads(compare(fancy, fancy, "--style", "s1", "--json").out)
    assert list(found) == ["s1"] and {system["bleu1"]["value"] for system in found["s1"].values()} == {100}


def test_seeds_from_other_corpora_are_named(toy_run, run_copy, mpdl):
    scores = json.loads((run_copy / "scores.json").read_text())
    assert {"dialogue", "transfer", "base_model"} <= scores["inputs"].keys()
    scores["inputs"]["dialogue"] = "another"
    (run_copy / "scores.json").write_text(json.dumps(scores))
    assert "also differ in their dialogue" in mpdl("compare", "--system", f"Ours={toy_run},{run_copy}").err


def test_a_rating_sheet_says_when_a_system_lacks_contexts(toy_run, tmp_path, mpdl):
    (tmp_path / "part.jsonl").write_text("".join((toy_run / "replies.jsonl").read_text().splitlines(True)[:5]))
    assert "Only 5 of" in mpdl("rating-sheet", toy_run, "part.jsonl", "--out", "sheet.csv").err
    assert "part.jsonl lacks" in (tmp_path / "sheet.about.json").read_text()
    assert "Name a new file" in mpdl("rating-sheet", toy_run, "--out", ".", code=2).err


@pytest.mark.parametrize(
    ("rewrite", "named"),
    [
        (str.lower, "no capital"),
        (lambda text: text.replace(".", " ."), "spaces before"),
        (lambda text: text.replace("'", "’"), "curly"),
        (lambda text: text.replace("'", "â€™"), "encoding"),
        (lambda text: f"{text}<|endoftext|>", "tokenizer's marks"),
        (lambda text: f'"{text}"', "quotation marks"),
        (lambda text: text.replace("e", "e\u0301"), "accents"),
    ],
)
def test_another_way_of_writing_is_named(rewrite, named):
    references = ["It's late.", "No, I can't.", "Yes."]
    assert not unlike(["Why not?", "I won't go."], references)
    assert [named in sentence for sentence in unlike(list(map(rewrite, references)), references)] == [True]


def test_seeds_go_into_one_table_in_every_format(compare, tmp_path):
    def seeds(name, kept):
        replies = [[*(reply for *_, reply in TEST[:count]), *["Cat."] * (len(TEST) - count)] for count in kept]
        return ",".join(lines(tmp_path / f"{name}{n}.txt", each) for n, each in enumerate(replies))

    hostile = r"[a_b] 50% & #1 {\x} ~^|<b>é"
    systems = {"unsteady": seeds("a", (24, 4, 0)), hostile: seeds("b", (24, 18, 16)), "@good": seeds("c", (24, 24, 22))}
    options = [part for name, files in systems.items() for part in ("--system", f"{name}={files}")]
    compare(*options, "--styles", "plain", "fancy", "--out", "paper/table")
    found = json.loads((tmp_path / "paper/table.json").read_text())["s1"][hostile]["bleu1"]
    assert found["difference"] > 30 and found["p"] > 0.2 and found["interval"][0] < 0
    row = list(csv.DictReader((tmp_path / "paper/table.csv").read_text().splitlines()))[1]
    assert (row["system"], row["style"], float(row["BLEU-1 p"])) == (hostile, "fancy", found["p"])
    assert "'@good" in (tmp_path / "paper/table.csv").read_text()
    first = (tmp_path / "paper/table.md").read_text()
    assert f"{found['difference']:+.2f}" in first and "95% from" in first and "±" in first and "<b>" not in first

    result = compare("--system", f"bad={seeds('d', (0, 2, 4))}", *options[2:], "--out", "paper/table")
    (kept,) = (tmp_path / "paper/earlier-tables").iterdir()
    assert (kept / "table.md").read_text() == first and kept.name in result.err
    assert "**" in result.out.split("@good")[1].split("\n")[0] and "very same replies" in result.err
    (tmp_path / "paper/main.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    assert "Choose another --out" in compare(*options, "--out", "paper/main", code=2).err
    assert "one seed twice" in compare("--system", "a=a0.txt,./a0.txt", code=2).err
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex for the last step")
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "main"], cwd=tmp_path / "paper", check=True)
