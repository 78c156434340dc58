from itertools import product

import pytest

from data_pipeline.errors import UserError
from data_pipeline.phrases import MOST_PAIRS_EACH, phrase_pairs
from data_pipeline.prepare import prepare
from data_pipeline.spec import DataSpec
from mpdl_jax.cli.own_recipe import own_recipe
from mpdl_jax.evaluation.scorers import judge_corpus
from mpdl_jax.models.pretrained import load_tokenizer
from mpdl_jax.settings.loading import load_config
from tests.tiny import write_tiny_model

EVERYDAY = ["No, it is not far.", "No, I have none.", "No thanks."]
OATHS = ["by gum", "by the stars", "my hearty", "belike", "i wager", "old salt", "blow me", "by the mast"]
THINGS = [
    f"The {thing} is {how}" for thing, how in product(["rope", "tide", "keg"], ["wet", "low", "old", "red", "big"])
]


def write_lines(path, oaths):
    path.write_text("".join(f"{thing} {n}, {oath}.\n" for n, (thing, oath) in enumerate(product(THINGS, oaths))))
    return str(path)


def test_set_phrases_are_deleted_wherever_they_stand_and_names_from_both_sides():
    lines = [
        "By gum, the tide is low!",
        "The rope, by gum, is wet.",
        "Fetch the keg, Tom, by gum.",
        "No, the keg is dry, Tom.",
        "No, we sail at dawn, Tom.",
        "No, the wind is fair, for once.",
        "Ahoy, by gum!",
    ]
    assert sorted(phrase_pairs(lines, EVERYDAY)) == [
        ("Fetch the keg.", "Fetch the keg, by gum."),
        ("The rope, is wet.", "The rope, by gum, is wet."),
        ("The tide is low!", "By gum, the tide is low!"),
    ]


def test_an_oath_and_a_sentences_first_word_are_no_names():
    lines = [line for thing in THINGS[:3] for line in (f"{thing}, by Jove.", f"Arr, {thing.lower()}. Arr!")]
    assert {styled for _, styled in phrase_pairs(lines, EVERYDAY)} == set(lines)


def test_the_commonest_phrase_does_not_crowd_out_the_others():
    lines = [f"{thing} again {times}, sir." for thing in THINGS for times in range(9)]
    pairs = phrase_pairs(lines + [f"{thing}, belike." for thing in THINGS[:3]], EVERYDAY)
    assert [sum(phrase in styled for _, styled in pairs) for phrase in ("sir", "belike")] == [MOST_PAIRS_EACH, 3]


def test_the_run_trains_on_made_pairs_and_the_judges_do_not(tmp_path):
    tokenizer = load_tokenizer(str(write_tiny_model(tmp_path / "base")))
    spec = DataSpec(dialogue="sample", style_text=write_lines(tmp_path / "salt.txt", OATHS), phrase_pairs=True)
    data, without = (
        prepare(spec.model_copy(update={"phrase_pairs": on}), tokenizer, tmp_path, 0) for on in (True, False)
    )
    assert {text.rpartition(" ")[0] for text in data.train.transfer_s0.texts()} == set(THINGS)
    assert len(data.train.transfer_s1) > 100 and not len(without.train.transfer_s1)
    assert judge_corpus(data) == judge_corpus(without)
    assert "transfer" in data.checksums

    write_lines(tmp_path / "salt.txt", OATHS[:2])
    with pytest.raises(UserError, match=r"Only 30 lines.*data.phrase_pairs=false"):
        prepare(spec, tokenizer, tmp_path, 0)


def test_ones_own_text_gets_made_pairs_only_if_it_has_enough_set_phrases_and_no_real_pairs(tmp_path):
    def recipe(oaths, **typed):
        overrides = {"data.style_text": [write_lines(tmp_path / "salt.txt", oaths)]} | typed
        return load_config(*own_recipe(overrides, lambda _: tmp_path / "run", lambda: True, False))

    assert not recipe(OATHS).lacks_pairs and recipe(OATHS).method.rewrite_pass.top_k > 1
    assert recipe(OATHS[:2]).lacks_pairs and recipe(OATHS, **{"data.phrase_pairs": False}).lacks_pairs
    assert not recipe(OATHS, **{"data.transfer": ["sample"]}).data.phrase_pairs
    assert not recipe(OATHS, **{"model.form": "routed"}).data.phrase_pairs
