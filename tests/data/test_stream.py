"""The examples of each step, on any ranks and from any resume point."""

from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.toy import as_pairs

from manyheads.config.resolved import DataSpec
from manyheads.data import shards
from manyheads.data.examples import Examples
from manyheads.data.loader import stream
from manyheads.data.loader.order import Order
from manyheads.data.loader.prefetch import prefetch
from manyheads.data.manifest import MANIFEST_FILE, Manifest

EXAMPLES = 150
LONGEST = 13
CORPORA = [range(100), range(100, 100), range(100, 147), range(147, 150)]


def write_corpus(folder, per_epoch):
    """Example n is made of the token 4 + n. Blocks and shards are small, so steps cross all their ends."""
    rng = np.random.default_rng(0)
    sides = [[[4 + n] * rng.integers(1, LONGEST) for n in range(EXAMPLES)] for _ in "st"]
    blocks = [
        (start, number, Examples.from_ids(*(side[start : min(start + 11, corpus.stop)] for side in sides)))
        for number, corpus in enumerate(CORPORA)
        for start in corpus[::11]
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BLOCKS", 5)
        written = shards.write_shards(shards.set_aside(blocks, folder / "scratch", 1000), folder)
    Manifest.model_construct(examples=EXAMPLES, shards=written, per_epoch=per_epoch).model_copy(
        update={"made_from": {}, "tokenizer_sha256": "", "dropped": {}, "longest": LONGEST, "kept_apart": []}
        | dict.fromkeys(["vocab_size", "source_tokens", "target_tokens"], 1000)
    ).write(folder / MANIFEST_FILE)
    return folder


@pytest.fixture(scope="module", autouse=True)
def _small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("manyheads.data.loader.order.WINDOW_EXAMPLES", 40)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("stream"), list(map(len, CORPORA)))


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("weighted"), [50, 0, 141, 1])


def whole_steps(folder, seed, position, batch, micro, ranks, short_first=0):
    """Each step's pairs over all ranks, and the position after it, having checked how they were shared."""
    order = Order(folder, seed, DataSpec(short_first=short_first))
    streams = [stream.training_steps(order, position, batch, micro, rank, ranks) for rank in range(ranks)]
    for shares in zip(*streams, strict=True):
        assert len({(len(share.micro_batches), share.target_tokens, share.next_position) for share in shares}) == 1
        real = [part for share in shares for part in share.micro_batches if not part.is_dummy]
        pairs = []
        offsets = np.zeros(2, int)
        for part in sorted(real, key=lambda part: part.source_offset):
            assert [part.source_offset, part.target_offset] == offsets.tolist()
            assert part.examples.lengths.sum(0).max() <= micro
            offsets += part.examples.lengths.sum(0)
            pairs += as_pairs(part.examples)
        assert offsets.max() <= batch
        assert offsets[1] == shares[0].target_tokens
        yield pairs, shares[0].next_position


@given(st.integers(0, 9), st.integers(LONGEST, 1500), st.integers(LONGEST, 300), st.integers(1, 5), st.integers(0, 20))
def test_a_step_has_the_same_pairs_on_any_ranks_and_from_any_resume_point(
    folder, weighted, seed, batch, micro, ranks, stop
):
    for data in (folder, weighted):
        expected = list(islice(whole_steps(data, seed, 0, batch, batch, 1), stop + 4))
        position = expected[stop - 1][1] if stop else 0
        assert list(islice(whole_steps(data, seed, position, batch, micro, ranks), 4)) == expected[stop:]


@settings(max_examples=20)
@given(st.integers(0, 9), st.integers(1, 400), st.integers(1, 3), st.integers(1, 30))
def test_short_examples_come_before_whole_epochs_on_any_ranks_and_from_any_resume_point(
    weighted, seed, short, ranks, stop
):
    expected = list(islice(whole_steps(weighted, seed, 0, 100, 100, 1, short), 50))
    resumed = whole_steps(weighted, seed, expected[stop - 1][1], 100, 40, ranks, short)
    assert list(islice(resumed, 4)) == expected[stop : stop + 4]
    after_them = [pair for pairs, _ in expected for pair in pairs][short:]
    plain = (pair for pairs, _ in whole_steps(weighted, seed, 0, 100, 100, 1) for pair in pairs)
    assert after_them and after_them == list(islice(plain, len(after_them)))


def test_the_short_examples_grow_longer_and_stay_below_the_mean(folder):
    def lengths(short_first):
        pairs = (pair for pairs, _ in whole_steps(folder, 1, 0, 500, 500, 1, short_first) for pair in pairs)
        return np.array([len(source) + len(target) for source, target in islice(pairs, 900)])

    thirds = lengths(900).reshape(3, -1).mean(axis=1).tolist()
    assert thirds[0] + 1 < thirds[1] < thirds[2] - 0.5 < lengths(0).mean() - 2


@settings(max_examples=8)
@given(st.integers(0, 9), st.integers(1, 4))
def test_weighted_corpora_come_by_their_quotas_and_no_example_is_favoured(weighted, seed, ranks):
    steps = whole_steps(weighted, seed, 0, 600, 200, ranks)
    order = list(islice((source[0] - 4 for pairs, _ in steps for source, _ in pairs), 6 * 192))
    assert [sum(n in corpus for n in order[:192]) for corpus in CORPORA] == [50, 0, 141, 1]
    assert np.bincount(order).tolist() == [3] * 100 + [18] * 47 + [2] * 3


@given(st.integers(0, 9), st.integers(40, 1500))
def test_each_example_comes_once_an_epoch_in_a_new_order_and_batches_are_full(folder, seed, batch):
    order = []
    previous = None
    for pairs, _ in whole_steps(folder, seed, 0, batch, batch, 1):
        if previous:
            assert max(sum(len(pair[side]) + 1 for pair in [*previous, pairs[0]]) for side in (0, 1)) > batch
        assert all(set(source) == set(target) for source, target in pairs)
        order += [source[0] - 4 for source, _ in pairs]
        previous = pairs
        if len(order) >= 2 * EXAMPLES:
            break
    first = order[:EXAMPLES]
    second = order[EXAMPLES : 2 * EXAMPLES]
    assert sorted(first) == sorted(second) == list(range(EXAMPLES))
    assert first != second


def test_ranks_get_even_shares(folder):
    steps = [next(stream.training_steps(Order(folder, 1), 0, 900, 900, rank, 3)) for rank in range(3)]
    work = [micro.examples.lengths.sum() for step in steps for micro in step.micro_batches]
    assert len(work) == 3
    assert max(work) - min(work) <= 2 * 2 * LONGEST


def test_prefetching_keeps_the_order_and_raises_in_place():
    items = prefetch(1 / (3 - number) for number in count())
    assert list(islice(items, 3)) == [1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_long_examples_are_dealt_by_their_work_and_not_by_their_tokens():
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.pareto(1, 300) * 100 + 20, 4000).astype(int)
    examples = Examples.from_ids([[5] * (n - 1) for n in lengths], [[5] * (n - 1) for n in lengths])
    runs = [(examples, np.arange(len(examples)))]

    def heaviest(growth):
        shares = stream._shares(runs, examples.lengths, 8192, range(4), 4, growth)
        real = [micro for share in shares for micro in share if not micro.is_dummy]
        in_order = sorted(real, key=lambda micro: micro.source_offset)
        assert np.array_equal(np.concatenate([micro.examples.source.lengths for micro in in_order]), lengths)
        assert max(len(micro.examples.source.tokens) for micro in real) <= 8192
        work = [sum(n + n * n / 1000 for micro in share for n in micro.examples.source.lengths) for share in shares]
        return max(work) / np.mean(work)

    assert heaviest(1 / 1000) < 1.1 < 1.15 < heaviest(0)
