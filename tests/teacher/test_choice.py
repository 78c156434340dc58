"""Which of a teacher's texts are kept."""

import pytest

from mpdl_jax.inference.prompting.requests import Answer
from mpdl_jax.teacher.asides import without_asides
from mpdl_jax.teacher.choice import Chooser
from mpdl_jax.teacher.faults import copyable, fault_of_reply
from mpdl_jax.teacher.lines import marked_lines

GOOD = "Aye, thou shalt find a better master before the spring."
REAL = "I never wasted good money of mine, nor lost it neither."


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (Answer(GOOD), None),
        (Answer(f"“{GOOD}”"), None),
        (Answer(GOOD, "length"), "cut off"),
        (Answer(" "), "empty"),
        (Answer(f"*grins* {GOOD}"), "more than speech"),
        (Answer("As an AI, I have no master to speak of at all."), "speaks as an assistant"),
        (Answer("Aye."), "too short"),
        (Answer("Thou hast lost my job at the old mill today."), "echoes its message"),
        (Answer(f"Why, {REAL}"), "copies the style text"),
    ],
)
def test_a_plain_fault_is_named(answer, why):
    assert fault_of_reply(answer, "I lost my job at the old mill today.", set(copyable([REAL])), 10) == why


def test_the_candidate_with_most_style_that_makes_sense_is_kept_until_its_opening_wears_out():
    scores = {"bold": (0.9, 0.2), "Aye": (0.8, 0.9), "fair": (0.6, 0.95), "faint": (0.1, 1.0)}
    groups = [
        [{"context": "?", "reply": f"{kind}{'' if kind == 'Aye' else n}, {kind}", "kept": False} for kind in scores]
        for n in range(5)
    ]
    checked = []

    def sense(texts):
        checked.extend(text["reply"].split()[-1] for text in texts)
        return [scores[text["reply"].split()[-1]][1] for text in texts]

    chooser = Chooser(lambda replies: [scores[reply.split()[-1]][0] for reply in replies], sense)
    chooser.choose([[{"context": "?", "reply": f"so{n}, fair", "kept": False}] for n in range(3)] + groups)
    assert [text.get("why") for text in groups[0]] == [
        "makes no sense",
        None,
        "another candidate is better",
        "too little style",
    ]
    assert [text["kept"] for text in groups[4]] == [False, False, True, False]
    assert groups[4][1]["why"] == "repeats an opening or a phrase" and "faint" not in checked
    assert groups[0][1]["weight"] == 0.9


@pytest.mark.parametrize(
    ("reply", "left"),
    [
        ("I am sorry for it, my dear.", "I am sorry for it."),
        ("Take heart, dear, for it will pass.", "Take heart, for it will pass."),
        ("It will pass. My dear, 'tis nothing.", "It will pass. 'Tis nothing."),
        ("You, my dear, are kind.", "You, my dear, are kind."),
        ("Bread is dear. Buy eggs, milk, and rice, sir.", "Bread is dear. Buy eggs, milk, and rice, sir."),
    ],
)
def test_an_aside_is_struck_out_only_where_the_sentence_stays_whole(reply, left):
    assert without_asides(reply, "dear".__eq__) == left


def test_a_worn_aside_costs_no_reply():
    texts = [{"context": "?", "reply": f"a{n} b{n} c{n} d{n}, my dear.", "kept": False} for n in range(9)]
    Chooser(lambda replies: [1.0] * len(replies), lambda texts: [1.0] * len(texts)).choose([[one] for one in texts])
    assert all(text["kept"] for text in texts) and sum("dear" in text["reply"] for text in texts) == 3
    assert texts[-1]["written"] == "a8 b8 c8 d8, my dear."


def test_examples_are_whole_marked_lines_without_names():
    lines = ["I think we can go to the store now.", "Prithee tell Rosalind that thou wilt come anon.", "Nay."]
    marked = "Prithee, wilt thou not tarry with me awhile?"
    assert marked_lines([*lines, marked])[0] == marked
