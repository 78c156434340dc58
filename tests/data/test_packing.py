import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline.batches import draw
from data_pipeline.packing import Examples, Packer, row_length
from data_pipeline.template import Template

END = 999
PLAIN, CHAT = Template.plain(END), Template(prefix=(900, 901), suffix=(END, 902, 903), end_id=END)


def examples_of(lengths, tags=1):
    return [
        Examples([np.arange(source)], [100 + np.arange(target)], (1, 0, n % tags, 0), 1.0 + n, n)
        for n, (source, target) in enumerate(lengths)
    ]


@given(st.data(), st.integers(2, 50), st.sets(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 4))
def test_every_example_is_packed_once_and_whole(data, most, sizes, devices):
    examples = examples_of(data.draw(st.lists(st.tuples(st.integers(0, most), st.integers(0, most)), max_size=40)), 5)
    template = data.draw(st.sampled_from([PLAIN, CHAT]))
    packer, found = Packer(row_length(most, template), tuple(sizes), devices, template), []
    each = [packer.pack(examples, [device]) for device in range(devices)]
    for whole, *parts in zip(packer.pack(examples), *each, strict=True):
        assert len({len(part.rows.tokens) for part in parts} & sizes) == 1
        assert np.array_equal(whole.rows.tokens, np.concatenate([part.rows.tokens for part in parts]))
        np.testing.assert_equal(
            whole.targets, [np.concatenate(a) for a in zip(*(p.targets for p in parts), strict=True)]
        )
        for rows, targets, prefix_tags in parts:
            for number in np.unique(targets.groups[targets.weights > 0]):
                own = (targets.groups == number) & (targets.weights > 0)
                (segment,) = set(rows.segments.ravel()[targets.places[own]])
                inside, example = rows.segments == segment, examples[number]
                assert inside.any(1).sum() == 1
                assert rows.tokens[inside].tolist() == [*example.sources[0], *template.suffix, *example.targets[0]]
                assert rows.positions[inside].tolist() == list(range(inside.sum()))
                assert rows.tokens.ravel()[targets.places[own]].tolist() == [template.suffix[-1], *example.targets[0]]
                assert targets.tokens[own].tolist() == [*example.targets[0], END]
                assert prefix_tags is None if template == PLAIN else list(example.tag) in prefix_tags.tolist()
                found.append(number)
    assert sorted(found) == list(range(len(examples)))


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).integers(3, 25, (200, 2))
    rows = sum(len(batch.rows.tokens) for batch in Packer(96, (5, 10, 12), 1, PLAIN).pack(examples_of(lengths)))
    assert (lengths.sum() + len(lengths)) / (96 * rows) > 0.9


def test_batches_depend_only_on_seed_and_step_and_cover_every_row():
    drawn = np.concatenate([draw(10, 4, 0, "a", step) for step in range(1, 6)])
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert draw(10, 4, 0, "a", 3).tolist() == drawn[8:12].tolist() != draw(10, 4, 1, "a", 3).tolist()
