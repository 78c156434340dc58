import io
import subprocess
import sys

import numpy as np
import pytest

import mpdl_jax
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.rerank import best_candidates, candidate_scores
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Generation
from tests.toy import CONTEXTS, STYLED, everyday_replies, finish, start, styled


@pytest.fixture(scope="module")
def model(toy_run):
    return mpdl_jax.load(toy_run)


def test_generate_prints_exactly_one_line_for_each(toy_run, model):
    lines = [CONTEXTS[0], "", "  ", "\x1b[2J<|endoftext|>\u2028!", "cat " * 200, *CONTEXTS * 2]
    output, errors = finish(
        start("generate", toy_run, "--style", "fancy", "--seed", 3, stdin=subprocess.PIPE), stdin="\r\n".join(lines)
    )
    replies = output.split("\n")[:-1]
    assert len(replies) == len(lines)
    assert replies[1:3] == ["", ""]
    assert replies[5:] == model.reply(lines, "s1", seed=3)[5:] != model.reply(lines, "s1", seed=4)[5:]
    assert "Text 5 has" in errors


@pytest.mark.parametrize("options", [["--greedy"], ["--top-k", 2], ["--top-p", 0.5], ["--beam", 3]])
def test_rewrite_goes_both_ways(toy_run, tmp_path, mpdl, options):
    text = "I see the red dog"
    for source, style, expected in ((text, "fancy", styled(text)), (styled(text), "s0", text)):
        (tmp_path / "in.txt").write_text(source)
        assert mpdl("rewrite", toy_run, "--style", style, "--input", "in.txt", *options).out == f"{expected}\n"


def test_inference_reads_only_the_weights_it_needs_from_a_moved_folder(run_copy, model, monkeypatch):
    Checkpoints.of(run_copy).drop_optimizer()
    read, restore = [], Checkpoints.restore
    monkeypatch.setattr(
        Checkpoints, "restore", lambda self, step, item, layout: read.append(item) or restore(self, step, item, layout)
    )
    replies = mpdl_jax.load(run_copy).reply(CONTEXTS)
    assert read == ["forward"]
    assert replies == model.reply(CONTEXTS)


def test_strength_dials_from_one_style_to_the_other(model):
    def share(strength):
        return np.mean(
            [word in STYLED.values() for reply in model.reply(CONTEXTS, strength=strength) for word in reply.split()]
        )

    assert model.reply(CONTEXTS, strength=0) == model.reply(CONTEXTS, "plain")
    assert share(0) < share(0.5) < share(1)


def test_reranking_picks_better_replies(model):
    def right(rerank):
        replies = model.reply(CONTEXTS, decoding=mpdl_jax.Decoding(top_k=20, temperature=1.8), rerank=rerank)
        return np.mean(
            [
                reply.split()[-2:] == styled(everyday_replies(c)[0]).split()[-2:]
                for c, reply in zip(CONTEXTS, replies, strict=True)
            ]
        )

    assert right(8) > right(1) + 0.15


def test_reranking_follows_the_strength(model):
    hot = {"decoding": mpdl_jax.Decoding(top_k=20, temperature=1.8), "rerank": 8}
    assert model.reply(CONTEXTS, strength=0, **hot) == model.reply(CONTEXTS, "plain", **hot)


def test_reranking_without_sampling_is_refused_before_training(mpdl):
    assert "set rerank to 1" in mpdl("train", "shakespeare", "--set", "generation.reply.beams=4", code=2).err


@pytest.mark.parametrize("options", [[], ["--beam", 3]])
def test_a_sentence_beyond_the_training_rows_loses_no_clause(toy_run, tmp_path, mpdl, options):
    (tmp_path / "in.txt").write_text("I see the red dog, I like the blue cat, I have the gold fish")
    said = mpdl("rewrite", toy_run, "--input", "in.txt", *options).out
    assert [word for word in said.split() if word in ("see", "like", "have")] == ["see", "like", "have"]


def test_a_temperature_alone_makes_rewriting_sample(toy_run, tmp_path, mpdl):
    (tmp_path / "in.txt").write_text("I see the red dog\n" * 4)
    assert len(set(mpdl("rewrite", toy_run, "--input", "in.txt", "--temperature", 9).out.splitlines())) > 1


def test_reranking_rewards_neither_echoes_nor_unfinished_replies():
    scores = candidate_scores(
        np.array([0, -5, -5, 0]), np.array([9, -2, 2, 9]), np.array([1, 0, 0, 0]), np.array([True] * 3 + [False])
    )
    assert np.argsort(-scores).tolist() == [2, 1, 0, 3]


def test_the_reranker_can_choose_by_style_alone(toy_run):
    probe = Probe(Weights(RunFolder.open(toy_run)))
    context, unrelated = CONTEXTS[0], CONTEXTS[-1]
    texts = [styled(everyday_replies(unrelated)[0]), everyday_replies(context)[0]]
    replies, contexts = (probe.weights.run.tokenizer.encode(side) for side in (texts, [context] * 2))

    def best(strength, backward):
        settings = Generation(rerank=2, rerank_backward=backward)
        return best_candidates(probe, contexts, replies, np.ones(2, bool), strength, settings).item()

    assert (best(0.5, True), best(0.5, False)) == (1, 0)  # Halfway, style does not count, and a tie takes the first.
    assert (best(0, False), best(1, False)) == (1, 0)


def test_a_30_turn_chat_does_not_decay_and_switches_styles(toy_run, mpdl, monkeypatch):
    typed = [*CONTEXTS[:30], "/style nope", "/strength x", "/style plain", CONTEXTS[0], "cat " * 50, "/quit", "unread"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(typed).encode())))
    result = mpdl("chat", toy_run, "--style", "fancy")
    *fancy, plain, long = result.out.splitlines()
    right = [
        line.removeprefix("fancy: ") in map(styled, everyday_replies(c))
        for c, line in zip(CONTEXTS[:30], fancy, strict=True)
    ]
    assert sum(right[15:]) >= 12
    assert plain.startswith("plain: I ") and long.removeprefix("plain: ")
    assert "no style 'nope'" in result.err and "reads only" not in result.err


@pytest.mark.parametrize(("style", "flags"), [("fancy", []), ("plain", []), ("plain", ["--rewrite"])])
def test_transformers_gives_the_same_greedy_text_from_an_export(toy_run, tmp_path, mpdl, torch, style, flags):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = [styled(everyday_replies(c)[0]) if flags else c for c in CONTEXTS[::9]] + ["Zebras, you say!"]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    mpdl("export", toy_run, "out", "--style", style, *flags)
    tokenizer, oracle = (
        AutoTokenizer.from_pretrained(tmp_path / "out"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
    )
    expected = []
    for text in texts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": "old"}, {"role": "user", "content": text}], return_tensors="pt"
        )
        expected.append(
            tokenizer.decode(
                oracle.generate(**inputs, do_sample=False, min_new_tokens=0)[0, inputs["input_ids"].shape[1] :],
                skip_special_tokens=True,
            )
        )
    assert (
        mpdl(
            "rewrite" if flags else "generate", toy_run, "--style", style, "--greedy", "--input", "in.txt"
        ).out.splitlines()
        == expected
    )
    assert str(toy_run.parent) not in (tmp_path / "out/README.md").read_text()
    assert "left alone" in mpdl("export", toy_run, "out", code=2).err


def test_mistakes_in_using_a_run(toy_run, model, mpdl):
    assert "plain, fancy" in mpdl("generate", toy_run, "--style", "fancey", code=2).err
    assert "Choose one of" in mpdl("generate", toy_run, "--greedy", "--beam", 2, code=2).err
    assert "top_p" in mpdl("generate", toy_run, "--top-p", 7, code=2).err
    assert "missing.txt" in mpdl("generate", toy_run, "--input", "missing.txt", code=2).err
    assert "not a folder" in mpdl("generate", "nowhere", code=2).err
    assert "already written" in mpdl("compare", toy_run, toy_run, "--set", "generation.rerank=8", code=2).err
    with pytest.raises(mpdl_jax.UserError, match="list of strings"):
        model.reply("hello")
