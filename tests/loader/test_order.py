from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.loader.sampling import WeightedSampler, shuffled_windows


def order(ordinals, size, *, file=0, seed=0):
    ordinals = np.asarray(ordinals)
    return shuffled_windows(
        ordinals, np.full_like(ordinals, size), np.full_like(ordinals, file), seed
    ).tolist()


@given(st.integers(1, 3000), st.integers(0, 10**9), st.integers(0, 2**64 - 1))
def test_every_epoch_is_a_permutation(size, epoch, seed):
    assert sorted(order(np.arange(size) + epoch * size, size, seed=seed)) == list(range(size))


def test_seed_epoch_and_file_each_change_the_order():
    ordinals = np.arange(100)
    orders = [
        order(ordinals, 100),
        order(ordinals + 100, 100),
        order(ordinals, 100, seed=1),
        order(ordinals, 100, file=1),
    ]
    assert len({tuple(each) for each in orders}) == 4


def test_the_order_that_saved_states_rely_on():
    assert order(range(10), 10) == [2, 6, 8, 1, 3, 0, 7, 4, 9, 5]
    assert order([0, 2**45], 10**12, seed=7) == [529335161783, 526792974034]


def test_any_window_is_as_likely_to_follow_any_other():
    size, epochs = 7, 21_000
    windows = np.reshape(order(np.arange(size * epochs), size), (epochs, size))
    counts = np.bincount(windows[:, 0] * size + windows[:, 1])
    assert np.count_nonzero(counts) == 42
    assert np.abs(counts[counts > 0] - 500).max() < 100  # The standard deviation is 22.


def test_neighbours_are_scattered_over_a_large_file():
    windows = np.array(order(np.arange(10_000), 10**9)) / 10**9
    assert np.abs(np.histogram(windows, 10, (0, 1))[0] - 1000).max() < 120
    assert abs(np.corrcoef(windows[:-1], windows[1:])[0, 1]) < 0.04


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9))
def test_a_mix_is_exact_in_each_period_and_close_at_every_point(weights):
    total = sum(weights)
    files, ordinals = WeightedSampler([Fraction(weight) for weight in weights]).sample(np.arange(2 * total))
    for file, weight in enumerate(weights):
        assert ordinals[files == file].tolist() == list(range(2 * weight))
        due = np.arange(1, 2 * total + 1) * weight / total
        assert np.abs(np.cumsum(files == file) - due).max() < max((len(weights) - 1).bit_length(), 1)


@given(st.integers(1, 2**39), st.integers(1, 2**39), st.integers(0, 2**52))
def test_a_mix_stays_exact_where_products_overflow(first, second, sample):
    before, after = (n * first // (first + second) for n in (sample, sample + 1))
    files, ordinals = WeightedSampler([Fraction(first), Fraction(second)]).sample(np.array([sample]))
    assert (files[0], ordinals[0]) == ((0, before) if after > before else (1, sample - before))
