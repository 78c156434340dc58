"""Each test fails if its switch does nothing."""

import jax
import numpy as np
import pytest

from data_pipeline.prepared import Sentences
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method import paper_algorithm
from mpdl_jax.method.batch import draw_batch
from mpdl_jax.method.mappings import FORWARD, REWRITE, S_TO_Y, X_TO_S, Y_TO_S
from mpdl_jax.models.discriminators import Classifier, classify
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.settings.variants import variant_settings
from mpdl_jax.training.initialization import start_new
from tests import plain
from tests.toy import CONTEXTS, FREEZE_STEPS, styled
from tests.training.steps import dual_losses, snapshot, take_step, trained


@pytest.fixture
def variant(toy_run, toy):
    return lambda name, more=None: trained(toy_run, variant_settings(name, toy) | (more or {}))


def with_variants(config, names):
    return with_overrides(config, variant_settings(*names, config))


def changed(before, after):
    return any((one != other).any() for one, other in zip(before, after, strict=True))


@pytest.mark.parametrize(
    ("name", "one", "other"), [("no-dx", "weight_x", "weight_y"), ("no-dy", "weight_y", "weight_x")]
)
def test_without_a_discriminator_its_weight_is_one(variant, name, one, other):
    row, _ = take_step(variant(name))
    assert row[one] == 1
    assert 0 < row[other] < 1


def test_real_replies_are_rewritten_and_paired_with_their_own_contexts(toy_run):
    trainer = trained(toy_run, {"method.real_replies": True})
    batch, made, losses = dual_losses(trainer)
    decode, forward = trainer.tokenizer.decode, losses["dual_2"][0]
    assert forward.mapping == X_TO_S and decode(forward.sources) == decode(batch.x) != decode(batch.x_fresh)
    assert decode(forward.targets) == [styled(reply) for reply in decode(batch.y)]
    assert 0 < made["y"].weights.min() < 1


def test_the_style_discriminator_can_learn_from_the_pairs_alone(toy_run):
    trainer = trained(toy_run)
    batch, made, _ = dual_losses(trainer)

    def sides(on_pairs):
        config = with_overrides(trainer.learner.config, {"method.dy_on_pairs": on_pairs})
        return list(
            map(trainer.tokenizer.decode, paper_algorithm(config).discriminators["style"].examples(batch, made))
        )

    assert set(sides(False)[1]) >= set(trainer.tokenizer.decode(made["y"].usable_texts)) != set()
    positives, negatives = sides(True)
    assert positives == trainer.tokenizer.decode(batch.s_sty + batch.s_tra)
    assert negatives == trainer.tokenizer.decode(batch.y + batch.y_tra)


def test_pseudo_contexts_can_weigh_less_than_pseudo_replies(toy):
    changes = {"method.pseudo_context_weight": 0.25, "method.dual_weight": 0.8, "method.dual_ramp_steps": 0}
    terms = paper_algorithm(with_overrides(toy, changes)).terms
    assert [terms[name].weight_at(FREEZE_STEPS + 1) for name in ("dual_1", "dual_2")] == [0.2, 0.8]


def test_pred_trains_the_discriminators_first_and_then_freezes_them(variant, toy_run):
    trainer, joint = variant("pred", {"method.discriminator_pretrain_steps": 20}), trained(toy_run)
    before = snapshot(trainer.learner.state.discriminators)
    take_step(trainer, FREEZE_STEPS + 1)
    pretrained = snapshot(trainer.learner.state.discriminators)
    take_step(trainer, FREEZE_STEPS + 2)
    take_step(joint)
    assert changed(before, pretrained)
    assert not changed(pretrained, snapshot(trainer.learner.state.discriminators))
    assert changed(before, snapshot(joint.learner.state.discriminators))


@pytest.mark.parametrize(("kind", "layers"), [("ffn", 0), ("transformer2", 2), ("transformer8", 8)])
def test_only_the_transformer_discriminators_see_word_order(kind, layers):
    rng = np.random.default_rng(0)
    discriminator = Classifier(kind, 8, rng)
    discriminator.last.weight = discriminator.second.weight
    discriminator.last.bias = discriminator.second.bias
    tokens, embeddings = np.array([[1, 2, 3, 0], [3, 2, 1, 0], [1, 2, 3, 4]]), rng.normal(size=(5, 8))
    same, reordered, padded = jax.jit(classify)(discriminator, embeddings, tokens, np.full(3, 3)).tolist()
    assert len(discriminator.encoder.blocks if discriminator.encoder else []) == layers
    assert same == pytest.approx(padded, abs=1e-6)
    assert (abs(same - reordered) > 1e-5) == bool(layers)


@pytest.mark.parametrize("name", ["unpaired", "s2s-bt"])
def test_unpaired_never_sees_an_aligned_pair(variant, name):
    trainer = variant(name)
    nothing = Sentences.of([])
    vars(trainer.styles[0].data.train).update(transfer_s0=nothing, transfer_s1=nothing)
    _, pseudo, losses = dual_losses(trainer)
    denoise_s, denoise_y, back_s, back_y = losses["tra"]
    assert [term.mapping for term in (denoise_s, denoise_y, back_s, back_y)] == [Y_TO_S, S_TO_Y] * 2
    for term in (denoise_s, denoise_y):
        pairs = [(source.tolist(), target.tolist()) for source, target in zip(term.sources, term.targets, strict=True)]
        assert all(set(source) <= set(target) for source, target in pairs)
        assert any(source != target for source, target in pairs)
    backward = plain.PlainTower(trainer.learner.state.towers.backward, trainer.tokenizer.end_id)
    assert [y.tolist() for y in back_s.sources] == [backward.greedy(s, plain.REWRITE_S0, 9) for s in back_s.targets]
    assert ("x" in pseudo) == (name == "unpaired")


def test_a_pipeline_has_no_dual_stage_and_rewrites_its_everyday_reply(variant, toy_run, toy):
    row, pseudo = take_step(variant("pipeline"))
    assert not pseudo and "loss_dual_1" not in row
    stored = RunFolder.open(toy_run)
    piped, direct = (
        Generator(Weights(RunFolder(toy_run, stored.manifest, c))) for c in (with_variants(toy, ["pipeline"]), toy)
    )
    expected = direct.rewrite(direct.reply(CONTEXTS, 0, toy.generation, 1).texts, 1, toy.generation, 1).texts
    assert piped.reply(CONTEXTS, 1, toy.generation, 1).texts == expected
    assert direct.reply(CONTEXTS, 1, toy.generation, 1).texts != expected


def test_srjt_trains_only_the_forward_mapping_on_contexts_from_the_inverse_model(variant):
    trainer = variant("srjt", {"model.form": "joint", "method.reply_pass.top_k": 1})
    (batch, _, losses), before = dual_losses(trainer), snapshot(trainer.learner.state.discriminators)
    backward = plain.PlainTower(trainer.learner.state.towers.backward, trainer.tokenizer.end_id)
    (term,) = losses["dual_1"]
    assert (term.mapping, losses["tra"], "dual_2" in losses) == (X_TO_S, [], False)
    assert [x.tolist() for x in term.sources] == [backward.greedy(s, plain.REPLY_S0, 9) for s in batch.s_sty]
    row, _ = take_step(trainer)
    assert row["loss"] == pytest.approx(row["loss_dia"] + 0.5 * row["loss_dual_1"])
    assert not changed(before, snapshot(trainer.learner.state.discriminators))


@pytest.mark.parametrize(("name", "layers"), [("transformer2", 2), ("transformer8", 8)])
def test_transformer_variants_build_their_encoders(toy, tmp_path, name, layers):
    built = start_new(with_variants(toy, [name]), tmp_path).state.discriminators
    assert [len(discriminator.encoder.blocks) for discriminator in built.values()] == [layers, layers]


@pytest.mark.parametrize("name", ["routed", "srjt"])
def test_routed_variants_build_routed_towers(toy, tmp_path, name):
    assert {tower.form for tower in start_new(with_variants(toy, [name]), tmp_path).state.towers} == {"routed"}


def test_denoising_adds_an_everyday_rewrite_to_the_forward_tower(toy, tmp_path):
    config = with_overrides(toy, {"method.denoising_weight": 0.3})
    start = start_new(config, tmp_path)
    *_, term = paper_algorithm(config).terms["tra"].pairs(draw_batch(config, start.data.train, start.tokenizer, 1), {})
    assert (term.mapping, term.weights) == ((FORWARD, REWRITE, 0), 0.3)
