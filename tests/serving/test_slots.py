from hypothesis import given
from hypothesis import strategies as st

from mpdl_jax.inference.engine.kv_cache import KVSlots

SEQUENCES = st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 1), min_size=1, max_size=6), st.integers(0, 2))


@given(st.lists(SEQUENCES, max_size=40))
def test_a_slot_always_holds_the_token_of_its_users_with_all_before_it(sequences):
    slots, written, running = KVSlots(18), {}, []
    for tag, tokens, kept in sequences:
        while len(running) > kept:
            slots.release(running.pop(0)[0])
        own = []
        slots.share(own, tag, tokens[:-1])
        while len(own) < len(tokens):
            slots.take(own, tag, tokens)
            written[own[-1]] = tag, tokens[: len(own)]
        running.append((own, tag, tokens))
        for own, tag, tokens in running:
            assert [written[slot] for slot in own] == [(tag, tokens[: n + 1]) for n in range(len(tokens))]
        assert slots.free == 18 - len({slot for own, _, _ in running for slot in own})
