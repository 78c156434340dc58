import copy
import shutil
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import mpdl_jax
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method import paper_algorithm
from mpdl_jax.method.algorithm import supervised_losses
from mpdl_jax.method.mappings import X_TO_S, Towers
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config, Training
from mpdl_jax.settings.loading import to_yaml, with_overrides
from mpdl_jax.training.optimizer import learning_rate
from tests import plain
from tests.model.towers import assert_close
from tests.toy import (
    CONTEXTS,
    FREEZE_STEPS,
    STEPS,
    everyday_replies,
    finish,
    losses,
    read_log,
    start,
    styled,
    write_rows,
)
from tests.training.steps import NEXT, NO_DROPOUT, snapshot, take_step, trained


def test_the_steps_loss_equals_the_plain_formula(toy_run):
    trainer = trained(toy_run, NO_DROPOUT)
    state, embeddings = trainer.learner.state, RunFolder.open(toy_run).embeddings()
    forward, backward = (plain.PlainTower(tower, trainer.tokenizer.end_id) for tower in state.towers)
    d_x, d_y = copy.deepcopy(jax.tree.map(np.array, state.discriminators)).values()
    row, pseudo = take_step(trainer)
    batch = trainer.batch(NEXT)

    def nll(tower, tag, sources, targets, weights=(1,) * 7):
        terms = [weight * tower.nll(s, t, tag, 0.01) for s, t, weight in zip(sources, targets, weights, strict=True)]
        return sum(terms) / sum(len(target) + 1 for target in targets)

    x_made, s_made = pseudo["x"].texts, pseudo["y"].texts
    assert pseudo["x"].usable.all() and pseudo["y"].usable.all()
    assert [m.tolist() for m in pseudo["x"].middles] == [backward.greedy(s, plain.REWRITE_S0, 9) for s in batch.s_sty]
    assert [s.tolist() for s in s_made] == [forward.greedy(m, plain.REWRITE_S1, 9) for m in pseudo["y"].middles]
    w_x = [plain.discriminator_weight(d_x, embeddings, text) for text in x_made]
    w_y = [plain.discriminator_weight(d_y, embeddings, text) for text in s_made]
    expected = {
        "loss_dia": nll(forward, plain.REPLY_S0, batch.x, batch.y) + nll(backward, plain.REPLY_S0, batch.y, batch.x),
        "loss_tra": nll(forward, plain.REWRITE_S1, batch.y_tra, batch.s_tra)
        + nll(backward, plain.REWRITE_S0, batch.s_tra, batch.y_tra),
        "loss_dual_1": nll(forward, plain.REPLY_S1, x_made, batch.s_sty, w_x)
        + nll(backward, plain.REPLY_S0, batch.s_sty, x_made, w_x),
        "loss_dual_2": nll(forward, plain.REPLY_S1, batch.x_fresh, s_made, w_y)
        + nll(backward, plain.REPLY_S0, s_made, batch.x_fresh, w_y),
    }
    expected |= {
        "loss": np.dot([1, 0.9, 0.7, 0.7], list(expected.values())),
        "weight_x": np.mean(w_x),
        "weight_y": np.mean(w_y),
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_the_update_equals_optax_adamw(toy_run):
    trainer = trained(toy_run)
    learner, training = trainer.learner, trainer.learner.config.training
    learner.add_losses(supervised_losses(learner.algorithm, trainer.batch(NEXT), True))
    learner.accumulate(learner.pack_pending(NEXT), NEXT)
    gradients = jax.tree.map(lambda array: np.array(array[0]), Towers(*(totals.gradients for totals in learner.totals)))
    towers, moments = jax.tree.map(np.array, (learner.state.towers, learner.state.optimizer.towers))
    is_tag = jax.tree.map(lambda weight: weight.shape == (4, 32), towers)
    decays = jax.tree.map(lambda weight, tag: weight.ndim > 1 and not tag, towers, is_tag)
    oracle = optax.adamw(
        training.learning_rate * (training.warmup_steps / NEXT) ** 0.5, weight_decay=training.weight_decay, mask=decays
    )
    clipped, _ = optax.clip_by_global_norm(training.clip_norm).update(gradients, None)
    changes, _ = oracle.update(clipped, (moments, *oracle.init(towers)[1:]), towers)
    expected = jax.tree.map(
        lambda w, change, tag: w + change * (training.tag_rate_factor if tag else 1), towers, changes, is_tag
    )
    learner.apply_gradients(NEXT)
    assert_close(learner.state.towers, expected, 1e-6)
    assert not any(array.any() for array in snapshot(learner.totals))


def test_each_discriminator_counts_its_own_steps(toy_run, toy):
    """Adam's first step moves a weight by the rate. Under D_ỹ's count, D_x's would be nearly twice that."""
    trainer = trained(toy_run)
    learner = trainer.learner
    moments = learner.state.optimizer.discriminators
    assert (moments["context"].count, moments["style"].count) == (STEPS - FREEZE_STEPS, STEPS)
    fresh = moments | {"context": jax.tree.map(lambda array: 0 * array, moments["context"])}
    learner.state = learner.state._replace(optimizer=learner.state.optimizer._replace(discriminators=fresh))
    before = snapshot(learner.state.discriminators["context"])
    take_step(trainer)
    moves = [
        np.abs(new - old).max()
        for new, old in zip(snapshot(learner.state.discriminators["context"]), before, strict=True)
    ]
    assert max(moves) == pytest.approx(toy.training.discriminator_rate, rel=0.01)


def test_schedules():
    rates = [learning_rate(Training(learning_rate=1, warmup_steps=100))(step) for step in (50, 100, 400)]
    assert rates == pytest.approx([0.5, 1, 0.5])
    assert learning_rate(Training(learning_rate=1, warmup_steps=10, decay_steps=110))(60) == pytest.approx(0.55)
    assert [paper_algorithm(Config()).terms["dual_1"].weight_at(step) for step in (300, 650, 1000, 8000)] == [
        0,
        0.25,
        0.5,
        0.5,
    ]


def test_the_dual_stage_teaches_what_the_same_run_without_it_does_not_learn(toy_run, run_copy, toy):
    def share_right(run):
        generator = Generator(Weights(RunFolder.open(run)))
        made = generator.batches(
            X_TO_S, generator.encode(CONTEXTS), mpdl_jax.Decoding(), 9, 0, np.arange(len(CONTEXTS))
        ).sentences
        replies = generator.weights.run.tokenizer.decode(made)
        return np.mean([reply in map(styled, everyday_replies(c)) for c, reply in zip(CONTEXTS, replies, strict=True)])

    config = with_overrides(toy, {"method.freeze_steps": STEPS, "machine.out": str(run_copy)})
    shutil.rmtree(run_copy / f"checkpoints/{STEPS}")  # Up to the freeze, the two runs are the same.
    (run_copy / "config.yaml").write_text(to_yaml(config))
    without = mpdl_jax.train(config)
    assert share_right(toy_run) >= 0.9
    assert share_right(without) <= 0.3


def test_the_log_has_each_step_once_and_dual_terms_only_past_the_freeze(toy_run):
    log = read_log(toy_run)
    assert [row["step"] for row in log] == list(range(1, STEPS + 1))
    dual = {"loss_dual_1", "loss_dual_2", "weight_x", "weight_y"}
    assert all(
        row.keys() & dual == (dual if row["step"] > FREEZE_STEPS else set()) and row["seconds"] > 0 for row in log
    )
    assert log[-1]["validation_dia"] < log[0]["loss_dia"] / 2
    assert any(file.stat().st_size > 1000 for file in (toy_run / "tensorboard").iterdir())


def test_pseudo_pairs_change_with_the_weights_and_the_step(toy_run):
    trainer = trained(toy_run)
    learner, batch = trainer.learner, trainer.batch(NEXT)

    def texts(step):
        return [
            text.tolist()
            for made in learner.decode_chains(learner.algorithm.chains, replace(batch, step=step)).values()
            for text in made.texts
        ]

    before = texts(NEXT)
    assert texts(NEXT) == before != texts(NEXT + 1)
    learner.state = learner.state._replace(towers=Towers(*reversed(learner.state.towers)))
    assert texts(NEXT) != before


def test_a_step_whose_pseudo_sentences_are_all_empty_is_finite_and_warns(toy, tmp_path, mpdl):
    from safetensors.numpy import load_file, save_file

    from tests.toy import config_file

    base = shutil.copytree(toy.model.base, tmp_path / "silent")
    tensors = load_file(base / "model.safetensors")
    tensors["wte.weight"][-1], tensors["ln_f.bias"][:] = 1, 1  # The end token outweighs all others.
    save_file(tensors, base / "model.safetensors")
    settings = {"method.reply_pass.min_tokens": 0, "method.rewrite_pass.min_tokens": 0}
    result = mpdl(
        "train",
        config_file(tmp_path, toy, settings),
        "--base-model",
        base,
        "--steps",
        1,
        "--freeze-steps",
        0,
        "--no-eval",
    )
    (row,) = read_log(tmp_path / "runs/toy")
    assert (row["unusable_x"], row["unusable_y"], row["loss_dual_1"], "skipped" in row) == (7, 7, 0, False)
    assert np.isfinite(row["loss"])
    assert "are empty or unfinished" in result.err


def test_eight_pairs_are_learned_exactly(toy, tmp_path):
    pairs = [
        (context, f"{word} it is" + "!" * (number % 3))
        for number, (context, word) in enumerate(
            zip(CONTEXTS[::7], ["yes", "no", "lol", "haha", "aye", "nay", "good", "art"], strict=False)
        )
    ]
    settings = {
        "data.dialogue": write_rows(tmp_path / "eight.tsv", pairs),
        "training.steps": FREEZE_STEPS,
        "machine.out": str(tmp_path / "run"),
    }
    model = mpdl_jax.load(mpdl_jax.train(with_overrides(toy, settings)))
    assert model.reply([context for context, _ in pairs], "s0", decoding=mpdl_jax.Decoding()) == [
        reply for _, reply in pairs
    ]


def test_the_programs_that_users_get_take_the_same_dual_step(run_copy, toy_run, tmp_path, mpdl):
    """The other tests turn XLA's optimisations off, to compile faster. They are held to plain references."""
    plain = shutil.copytree(toy_run, tmp_path / "plain")
    mpdl("train", plain, "--steps", STEPS + 2, "--no-eval")
    as_shipped = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    finish(start("train", run_copy, "--steps", STEPS + 2, "--no-eval", env=as_shipped))
    for found, expected in zip(losses(run_copy)[STEPS:], losses(plain)[STEPS:], strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5) and "loss_dual_1" in found
