import re
from collections import Counter
from itertools import product

import numpy as np
import pytest

from data_pipeline.errors import UserError
from data_pipeline.phrases import Use, find_uses, with_phrases
from data_pipeline.prepare import prepare
from data_pipeline.spec import DataSpec
from mpdl_jax import load_config
from mpdl_jax.evaluation.metrics.build import judge_corpus
from mpdl_jax.models.pretrained import load_tokenizer
from mpdl_jax.settings.variants import variant_settings
from tests.tiny import write_tiny_model

EVERYDAY = ("no", "it", "is", "far") * 1000 + ("sir",)
OATHS = ["by gum", "by the stars", "my hearty", "belike", "i wager", "old salt", "blow me", "by the mast"]
THINGS = [
    f"They say that the {thing} is {how}"
    for thing, how in product(["rope", "tide"], ["wet", "low", "old", "red", "big"])
]


def write_lines(path, oaths, form="{}, {}.\n"):
    path.write_text("".join(form.format(thing, oath) for thing, oath in product(THINGS, oaths)))
    return str(path)


def test_a_set_phrase_recurs_beside_different_words_is_rare_elsewhere_and_calls_nobody():
    clauses = ["by gum", "by Jove", "sir", "no", "Tom", "good Tom", "yo-ho, and a cask"]
    lines = [f"{thing}, {clause}." for thing in THINGS[:3] for clause in clauses]
    lines += ["By gum, is it far?", "It is far, for once.", "By gum!"]
    assert set(find_uses(lines, EVERYDAY * 10)) == {
        Use("by gum", False, False, 1),
        Use("By gum", True, True, 1),
        Use("by Jove", False, False, 1),
        Use("sir", False, False, 1 / 11),
        Use("yo-ho", False, False, 1),
    }


def test_a_usual_name_is_known_even_if_it_only_opens_lines():
    lines = [f"{opener}, {verb} it." for opener in ("Tom", "Arr", "Mark") for verb in ("haul", "stow", "mark")]
    assert {use.phrase for use in find_uses(lines, EVERYDAY * 10, ["tom", "mark"]) if use.opens} == {"Arr", "Mark"}


@pytest.mark.parametrize("reply", ['He said "go."', "At 5 p.m.", "Well…", "So, ", "Good 🙂"])
def test_no_phrase_follows_an_ending_that_it_would_break(reply):
    assert list(with_phrases([reply], [Use("mate", False, False, 1)], np.random.default_rng(0))) == [reply.strip()]


def test_each_sentence_gets_a_phrase_of_its_kind_and_no_reply_gets_one_twice():
    uses = [Use("Aye", True, False, 1), Use("cap'n", False, True, 1)]
    replies = ["It is late. Go home!", "I saw Anna.", "Anna left. Did she ring?", "TV is dull.", "Dr. Lee is in."]
    assert list(with_phrases(replies, uses, np.random.default_rng(0))) == [
        "Aye, it is late. Go home!",
        "Aye, I saw Anna.",
        "Aye, Anna left. Did she ring, cap'n?",
        "Aye, TV is dull.",
        "Aye, Dr. Lee is in.",
    ]


def test_rarer_phrases_are_drawn_more_often():
    uses = [Use("belike", False, False, 1), Use("sir", False, False, 0.1)]
    drawn = Counter(with_phrases(["So it is."] * 1100, uses, np.random.default_rng(0)))
    assert drawn == pytest.approx({"So it is, belike.": 1000, "So it is, sir.": 100}, abs=30)


def test_the_run_trains_on_made_pairs_and_neither_the_judges_nor_validation_see_them(tmp_path):
    tokenizer = load_tokenizer(str(write_tiny_model(tmp_path / "base")))
    text = write_lines(tmp_path / "salt.txt", OATHS)
    spec = DataSpec(dialogue="sample", style_text=text, phrase_pairs=True, max_tokens=200)
    data, without = (
        prepare(spec.model_copy(update={"phrase_pairs": on}), tokenizer, tmp_path, 0) for on in (True, False)
    )
    train, (contexts, styled) = data.train, data.train.styled_pairs
    stripped = [re.sub(f", ({'|'.join(OATHS)})", "", text) for text in styled.texts()]
    assert contexts.texts() == train.contexts.texts()
    assert stripped == train.replies.texts() == train.transfer_s0.texts()
    assert stripped != styled.texts() == train.transfer_s1.texts()
    assert not (len(without.train.transfer_s1) or without.train.styled_pairs or len(data.validation.transfer_s1))
    assert judge_corpus(data) == judge_corpus(without)
    assert data.checksums.keys() - without.checksums.keys() == {"transfer", "made_replies"}

    write_lines(tmp_path / "salt.txt", OATHS, "RAT: How is it?\nMOLE: {}, {}.\n")
    spoken = prepare(spec.model_copy(update={"speaker": "Mole"}), tokenizer, tmp_path, 0)
    assert set(spoken.train.styled_pairs[0].texts()) == {"How is it?"} and len(spoken.train.transfer_s1)
    assert not any("may just repeat" in warning for warning in spoken.warnings)

    (tmp_path / "two.txt").write_text("RAT: How is it?\nMOLE: Wet.\nRAT: And now?\nMOLE: Dry.\n")
    few = prepare(
        DataSpec(dialogue="sample", style_text=str(tmp_path / "two.txt"), speaker="Mole"), tokenizer, tmp_path, 0
    )
    assert "Mole has only 2 replies" in few.warnings[-1]

    write_lines(tmp_path / "salt.txt", OATHS[:2])
    with pytest.raises(UserError, match=r"has 2 set phrases.*data.phrase_pairs=false"):
        prepare(spec, tokenizer, tmp_path, 0)


def test_made_pairs_are_asked_for_and_unpaired_variants_make_none(tmp_path):
    typed = {"data.style_text": [write_lines(tmp_path / "salt.txt", OATHS)], "teacher.name": "none"}
    assert load_config("character", typed).lacks_pairs
    typed["data.phrase_pairs"] = True
    config = load_config("character", typed)
    assert config.data.makes_pairs and variant_settings("unpaired", config)["data.phrase_pairs"] is False
