import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpdl_jax.decoding.beam import beam_search
from mpdl_jax.decoding.decoder import row_keys
from mpdl_jax.decoding.loop import TokenLoop
from mpdl_jax.decoding.sampling import choose, sample
from mpdl_jax.decoding.text import as_sentences
from mpdl_jax.decoding.top_k import top_k
from mpdl_jax.method.mappings import S_TO_Y, X_TO_S
from mpdl_jax.settings.config import Decoding
from tests.model.towers import END, ON_ACCELERATOR, ON_CPU, decode, sentences, small_tower
from tests.plain import REPLY_S1, PlainTower

MOST, ROWS = 10, 16
SAMPLING = Decoding(top_k=0, temperature=3.0, min_tokens=3, no_repeat_ngram=2)
SOURCES = sentences(np.resize([1, 10, 4, 7, 2], ROWS))


def ending_tower(form="joint"):
    """Some of its texts end early and some do not."""
    tower = small_tower(form, seed=3)
    table = tower.backbone.embedding
    table[...] = table[...].at[END].add(0.6 * table[...][:END].mean(0))
    return tower


def run(tower, sources, decoding, platform=ON_CPU, seed=0):
    (text,) = decode([(tower, X_TO_S, sources, decoding, seed)], platform)
    return [sentence.tolist() for sentence in as_sentences(text)[: len(sources)]]


def repeats(tokens, size):
    grams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return len(grams) - len(set(grams))


@pytest.mark.parametrize("form", ["joint", "routed"])
@pytest.mark.parametrize("platform", [ON_CPU, ON_ACCELERATOR])
def test_cached_decoding_equals_uncached(form, platform):
    tower = ending_tower(form)
    expected = [PlainTower(tower, END).greedy(source, REPLY_S1, MOST) for source in SOURCES]
    assert len({tuple(tokens) for tokens in expected}) > 2
    assert run(tower, SOURCES, Decoding(), platform) == expected


@settings(max_examples=25)
@given(st.lists(st.integers(0, MOST), min_size=1, max_size=ROWS), st.integers(0, 1000))
def test_a_rows_text_depends_on_nothing_but_its_source_and_key(lengths, seed):
    tower, sources = ending_tower(), sentences(lengths, seed)
    together = run(tower, sources, SAMPLING, seed=seed)
    assert together == run(tower, sources, SAMPLING, ON_ACCELERATOR, seed)
    assert together[:1] == run(tower, sources[:1], SAMPLING, seed=seed)
    for source, made in zip(sources, together, strict=True):
        assert 3 <= len(made) <= MOST if len(source) else not made
        assert not repeats(made, 2)


def test_a_short_prompt_gets_the_same_greedy_reply_beside_a_long_one():
    assert run(ending_tower(), SOURCES[:1], Decoding())[0] == run(ending_tower(), SOURCES[1::-1], Decoding())[1]


@pytest.mark.parametrize(
    ("form", "both"),
    [
        ("joint", (Decoding(top_k=5, temperature=3.0), Decoding(min_tokens=2, no_repeat_ngram=3))),
        ("routed", (SAMPLING, Decoding(top_k=0, top_p=0.9, temperature=3.0))),
    ],
)
def test_two_towers_in_one_loop_give_what_each_gives_alone(form, both):
    towers = [ending_tower(form), small_tower(form, seed=4)]
    asked = [(towers[0], X_TO_S, SOURCES, both[0], 0), (towers[1], S_TO_Y, SOURCES[:4:-1], both[1], 1)]
    together, alone = decode(asked, ON_ACCELERATOR), [decode([one], ON_CPU)[0] for one in asked]
    assert not np.array_equal(alone[0].tokens, alone[1].tokens)
    np.testing.assert_equal(*jax.device_get((together, alone)))


@pytest.mark.parametrize(("size", "k"), [(50257, 20), (50257, 1), (50304, 300), (1000, 20), (30, 30)])
def test_top_k_equals_sorting(size, k):
    values = np.random.default_rng(0).standard_normal((4, size), np.float32)
    values[1].sort()  # All in the last blocks.
    values[2] = values[2].round()  # Ties.
    values[3, : size - k] = -np.inf
    best, places = jax.device_get(jax.jit(top_k, static_argnums=(1, 2))(values, k, (128, 8)))
    assert np.array_equal(best, -np.sort(-values)[:, :k])
    assert np.array_equal(np.take_along_axis(values, places, 1), best)
    assert all(len(set(row)) == k for row in places)
    assert np.array_equal(places[:, 0], values.argmax(1))


@pytest.mark.parametrize("counts", [(20,), (20, 1), (20, 5)])
def test_a_cpu_does_not_sort_the_vocabulary_when_groups_want_different_counts(counts):
    groups = [Decoding(top_k=count) for count in counts]
    rows = jnp.zeros((4, 5000)), jnp.zeros((4, 2), jnp.uint32), jnp.zeros(4, int)
    program = jax.jit(lambda *rows: choose(*rows, groups, ON_CPU.top_k_blocks)).lower(*rows).compile().as_text()
    assert " sort(" not in program


def plain_beam_search(tower, source, decoding):
    alive, finished = [(0.0, [])], []
    for step in range(MOST + 1):
        candidates = []
        for total, tokens in alive:
            log_probs = tower.log_probs(source, tokens, REPLY_S1)[-1]
            if step >= decoding.min_tokens:
                finished.append(((total + log_probs[END]) / (step + 1) ** decoding.length_penalty, tokens))
            allowed = [
                t
                for t in range(END)
                if not (decoding.no_repeat_ngram and repeats([*tokens, t], decoding.no_repeat_ngram))
            ]
            candidates += [(total + log_probs[token], [*tokens, token]) for token in allowed]
        alive = sorted(candidates, reverse=True)[: decoding.beams]
    total, tokens = alive[0]
    return tokens[:MOST] if total / (MOST + 1) ** decoding.length_penalty > max(finished)[0] else max(finished)[1]


@pytest.mark.parametrize(
    ("decoding", "platform"),
    [
        (Decoding(beams=3, length_penalty=0.5), ON_CPU),
        (Decoding(beams=2, length_penalty=2.2, min_tokens=4, no_repeat_ngram=2), ON_ACCELERATOR),
    ],
)
def test_beam_search_equals_a_plain_search(decoding, platform):
    tower = ending_tower()
    assert run(tower, SOURCES[:5], decoding, platform) == [
        plain_beam_search(PlainTower(tower, END), s, decoding) for s in SOURCES[:5]
    ]


@pytest.mark.parametrize(
    ("decoding", "expected"),
    [
        (Decoding(top_k=0), [0.1, 0.5, 0.15, 0.25]),
        (Decoding(top_k=2), [0, 0.5, 0, 0.25]),
        (Decoding(top_k=0, top_p=0.8), [0, 0.5, 0.15, 0.25]),
        (Decoding(top_k=99, temperature=0.5), [0.01, 0.25, 0.0225, 0.0625]),
        (Decoding(), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_shares(decoding, expected):
    chosen = choose(
        jnp.log(jnp.tile(jnp.array([0.1, 0.5, 0.15, 0.25]), (20_000, 1))),
        row_keys(0, "test", 0, 20_000),
        jnp.zeros(20_000, int),
        [decoding],
    )
    np.testing.assert_allclose(
        np.bincount(chosen, minlength=4) / 20_000, np.divide(expected, sum(expected)), atol=0.012
    )


def test_no_work_is_done_once_every_row_has_ended():
    steps = []

    def advance(tokens, ends, step):
        jax.debug.callback(steps.append, step)
        return jax.nn.one_hot(jnp.where(step >= ends, 1, 0), 2), ends

    text = sample(
        advance, jnp.array([1, 3]), jnp.zeros((2, 2), jnp.uint32), jnp.ones(2, bool), [Decoding()], TokenLoop(1, 40)
    )
    assert text.lengths.tolist() == [1, 3]
    assert len(steps) == 4


@pytest.mark.parametrize(("soft", "least", "length"), [(0, 0, 12), (1, 0, 3), (3, 0, 3), (4, 0, 6), (1, 7, 9)])
def test_past_the_soft_limit_a_text_ends_with_its_sentence(soft, least, length):
    def advance(tokens, cache, step):
        return jax.nn.one_hot(jnp.where(step % 3 == 2, 2, 0)[None].repeat(2), 3), cache

    settings = [Decoding(soft_max_tokens=soft, min_tokens=least), Decoding()]
    loop = TokenLoop(1, 12, sentence_ends=(2,))
    text = sample(advance, (), jnp.zeros((2, 2), jnp.uint32), jnp.ones(2, bool), settings, loop)
    assert text.lengths.tolist() == [length, 12] and text.finished.tolist() == [soft > 0, False]


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(beams=2), Decoding(min_tokens=2)])
def test_any_of_several_tokens_ends_a_turn(decoding):
    def advance(tokens, cache, step):
        return jnp.where(step >= 1, jnp.array([[0.0, -9, 9, -9]]), jnp.array([[9.0, -9, -9, 0]])), cache

    loop, wanted = TokenLoop(1, 4, other_ends=(2,)), jnp.ones(1, bool)
    if decoding.beams > 1:
        text = beam_search(lambda *inputs: (advance(*inputs)[0].repeat(2, 0), ()), (), wanted, decoding, loop)
    else:
        text = sample(advance, (), jnp.zeros((1, 2), jnp.uint32), wanted, [decoding], loop)
    assert as_sentences(text)[0].tolist() == [0] * max(decoding.min_tokens, 1) and text.finished.all()
