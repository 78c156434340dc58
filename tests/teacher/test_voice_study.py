"""The labels and counts of experiments/voices.py."""

import csv
import re
from pathlib import Path

import pytest

from data_pipeline.errors import UserError
from experiments.voice_study.counts import commonest_phrase, count
from experiments.voice_study.replies import MESSAGES
from experiments.voice_study.table import Reply, label, read_table, sheet, write_table
from mpdl_jax.teacher import messages
from tests.toy import ROOT


def filled(path, labels):
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *([*row[:3], *labels(row[2])] for row in rows)])
    return path


def test_labels_find_their_replies_and_are_tested_in_pairs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mpdl_jax.terminal.out.width", 200)
    good = {"ours": range(7), "teacher": range(6, 8)}
    replies = [
        Reply("a book", system, f"-message {n}", f'"{"Good" if n in own else "Bad"}", said {system} {n}', "0.5", "0")
        for system, own in good.items()
        for n in range(9)
    ]
    write_table(table := tmp_path / "voices.tsv", replies)
    with pytest.raises(UserError, match="no labels"):
        count(table)
    sheet(table, blind := tmp_path / "sheet.csv")
    with pytest.raises(UserError, match="line 2: put 1 or 0"):
        label(table, blind)
    label(table, filled(blind, lambda reply: ("1", str(int("Good" in reply)))))
    assert read_table(table) == [row._replace(sense="1", voice=str(int("Good" in row.reply))) for row in replies]
    count(table)
    said = capsys.readouterr().out
    assert re.search(r"ours\W+9\W+7\W+7\W", said) and re.search(r"teacher\W+9\W+2\W+2\W", said)
    assert re.search(r"teacher\W+9\W+6\W+1\W+0.12\W", said)  # 2 × (1 + 7) / 2⁷

    blind.write_text(blind.read_text().replace("Good", "Fine"))
    with pytest.raises(UserError, match="no such reply"):
        label(table, blind)


def test_an_aside_counts_as_a_phrase_once_in_each_reply():
    replies = ["Yes, my dear, go on, my dear.", "It rains, dear.", "Come here, my dear!", "It rains a lot."]
    assert commonest_phrase(replies) == (", dear", 3)


def test_no_message_of_the_study_is_trained_or_tuned_on():
    def fields(path):
        return {field.lower() for field in re.split(r"[\t\n]", path.read_text(encoding="utf-8")) if " " in field}

    seen = [Path(messages.__file__).with_name(name) for name in ("messages.txt", "recall.tsv")]
    seen += [ROOT / "data_pipeline/sample/dialogue.tsv", ROOT / "experiments/everyday_messages.txt"]
    assert len(fields(MESSAGES)) > 100 and not any(fields(MESSAGES) & fields(path) for path in seen)
