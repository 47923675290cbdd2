"""Operations on padded batches agree with NumPy's on each member alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldfit.observations import compute_marginal
from fieldfit.observations.padding import Selection, compute_running_maximum, search_sorted
from fieldfit_kernels.backend import to_host

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
BATCHES = given(seed=st.integers(0, 10**6), shape=st.tuples(st.integers(1, 4), st.integers(1, 40)))


@settings(max_examples=20)
@BATCHES
def test_selection_packs_the_masked_entries(xp, seed, shape):
    rng = np.random.default_rng(seed)
    values, mask = rng.normal(size=shape), rng.random(shape) < rng.choice([0, 0.1, 0.9])
    selection = Selection.from_mask(xp.asarray(mask))
    packed = to_host(selection.take(xp.asarray(values)))
    for member, is_entry in enumerate(to_host(selection.is_entry)):
        expected = list(values[member, mask[member]])
        padding_count = len(is_entry) - len(expected)
        assert list(is_entry) == [True] * len(expected) + [False] * padding_count
        padding = expected[-1] if expected else values[member, 0]
        assert list(packed[member]) == expected + [padding] * padding_count


@settings(max_examples=20)
@BATCHES
def test_search_and_running_maximum_match_numpy(xp, seed, shape):
    rng = np.random.default_rng(seed)
    values, queries = rng.choice([-np.inf, -1e150, 0, 1e-300, 1, 2, np.inf], (2, *shape))
    running_maximum = to_host(compute_running_maximum(xp.asarray(values)))
    np.testing.assert_array_equal(running_maximum, np.maximum.accumulate(values, axis=1))
    values.sort(axis=1)
    for side in ("left", "right"):
        expected = [np.searchsorted(*pair, side) for pair in zip(values, queries, strict=True)]
        actual = search_sorted(xp.asarray(values), xp.asarray(queries), side)
        np.testing.assert_array_equal(to_host(actual), expected)


@settings(max_examples=30)
@BATCHES
def test_quantiles_interpolate_the_midpoints_of_the_cdf(xp, seed, shape):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape).round(rng.choice([0, 9]))
    weights = rng.exponential(size=shape) ** rng.integers(2) * (rng.random(shape) < 0.7)
    weights[:, -1] = 1
    levels = np.hstack([rng.random((shape[0], 5)), np.tile([0, 1], (shape[0], 1))])
    marginal = compute_marginal(xp.asarray(values), xp.asarray(weights))
    for member, actual in enumerate(to_host(marginal.compute_quantiles(levels))):
        row, weight = values[member], weights[member]
        knots = sorted(set(row[weight > 0]))
        cdf = [(weight[row < v].sum() + weight[row <= v].sum()) / 2 / weight.sum() for v in knots]
        np.testing.assert_allclose(actual, np.interp(levels[member], cdf, knots), atol=1e-9)


def test_merging_keeps_small_weights_beside_large_ones(xp):
    values = xp.asarray([[1.0, 1, 2, 2, 3], [5, 4, 4, 4, 4]])
    weights = xp.asarray([[1e15, 1e15, 1e-15, 2e-15, 1], [1e-20, 1, 1, 1, 1]])
    masses = to_host(compute_marginal(values, weights).masses)
    np.testing.assert_allclose(masses, [[2e15, 3e-15, 1], [4, 1e-20, 0]], rtol=1e-9)
