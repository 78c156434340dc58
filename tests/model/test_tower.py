import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpdl_jax.models.backbone import Options
from mpdl_jax.models.dropout import Dropout, Rates
from mpdl_jax.models.layers import cast_linears
from tests.model.towers import END, assert_close, examples, loss_and_gradients, micro_batches, small_tower
from tests.plain import REPLY_S1, PlainTower

FORMS = pytest.mark.parametrize("form", ["joint", "routed"])
DROPPING = Options(Rates(0.2, 0.2))


@FORMS
def test_the_loss_equals_a_plain_reference(form):
    tower = small_tower(form)
    expected = sum(e.weight * PlainTower(tower, END).nll(e.source, e.target, REPLY_S1, 0.1) for e in examples())
    assert loss_and_gradients(tower, micro_batches(examples()), smoothing=0.1)[0] == pytest.approx(expected, rel=1e-5)


@FORMS
def test_a_packed_batch_equals_its_examples_one_at_a_time_with_dropout(form):
    tower, alone = small_tower(form), [batch for example in examples() for batch in micro_batches([example])]
    packed = micro_batches(examples())
    assert len(packed) < len(alone)
    assert_close(loss_and_gradients(tower, packed, DROPPING), loss_and_gradients(tower, alone, DROPPING))


def test_a_weight_of_zero_removes_that_pairs_gradient():
    tower, (first, *others) = small_tower(), examples()
    without = loss_and_gradients(tower, micro_batches(others))
    assert_close(loss_and_gradients(tower, micro_batches([first._replace(weight=0.0), *others])), without)
    with pytest.raises(AssertionError):
        assert_close(loss_and_gradients(tower, micro_batches([first, *others])), without)


def test_no_position_depends_on_a_later_one():
    example = examples()[1]._replace(target=np.arange(6, dtype=np.int32))
    (batch,) = micro_batches([example])
    third_only = batch._replace(
        targets=batch.targets._replace(weights=np.float32(np.arange(len(batch.targets.weights)) == 2))
    )
    reached = np.abs(loss_and_gradients(small_tower(), [third_only])[1].backbone.position_embedding[...]).sum(1) > 0
    assert np.flatnonzero(reached).tolist() == list(range(len(example.source) + 3))


def test_rematerialisation_changes_nothing_and_dropout_does():
    tower, batches = small_tower(), micro_batches(examples())
    dropped = loss_and_gradients(tower, batches, DROPPING)
    assert_close(loss_and_gradients(tower, batches, DROPPING._replace(rematerialize=True)), dropped)
    assert dropped[0] != pytest.approx(loss_and_gradients(tower, batches)[0], rel=1e-3)


def test_dropout_has_its_rate_and_independent_masks():
    dropout = Dropout(jnp.arange(400, dtype=jnp.uint32), Rates(0.25))
    first, second = (np.asarray(dropout.at(site).states(jnp.ones((400, 500)))) for site in (0, 1))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(("form", "kind"), [("joint", "bfloat16"), ("routed", "float16")])
def test_a_fully_padded_row_gives_no_nan_in_16_bits(form, kind):
    (batch,) = micro_batches(examples(1))
    assert not batch.rows.segments[1].any()
    found = loss_and_gradients(cast_linears(small_tower(form), kind), [batch])
    assert all(np.isfinite(np.float32(array)).all() for array in jax.tree.leaves(found))
