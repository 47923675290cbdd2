"""Binning, interpolation and coarsening against loops over points and cells, on every device."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldfit_kernels import binning
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.binning import bin_points, coarsen, interpolate, search_sorted, sum_by_index
from fieldfit_kernels.lattice import Lattice

AXES = st.lists(
    st.builds(Axis, st.integers(2, 7), st.sampled_from(["reflect", "periodic", "free"])),
    min_size=1,
    max_size=4,
)
POSITIONS = st.one_of(st.floats(0, 1), st.sampled_from([0, 0.25, 0.5, 1]))


def compute_linear_weights(axis, position):
    """Each centre's weight falls linearly to zero one cell away."""
    centres = (np.arange(axis.cell_count) + 0.5) / axis.cell_count
    if axis.edge == "periodic":
        distance = abs((position - centres + 0.5) % 1 - 0.5)
    else:
        distance = abs(min(max(position, centres[0]), centres[-1]) - centres)
    return np.maximum(0, 1 - distance * axis.cell_count)


def compute_overlap_fractions(cell_count, low, high):
    """The fraction of an interval in each cell, on an axis that repeats."""
    fractions = np.zeros(cell_count)
    for cell in range(-2 * cell_count, 3 * cell_count):
        fractions[cell % cell_count] += max(
            0, min(high, (cell + 1) / cell_count) - max(low, cell / cell_count)
        )
    return fractions / (high - low)


def to_device(xp, coordinates):
    return [
        tuple(map(xp.asarray, c)) if isinstance(c, tuple) else xp.asarray(c) for c in coordinates
    ]


@settings(max_examples=60)
@given(AXES, st.data())
def test_counts_match_sum_over_points(xp, axes, data):
    weights = np.array(data.draw(st.lists(st.floats(0.01, 100), min_size=1, max_size=4)))
    position_arrays = st.lists(POSITIONS, min_size=len(weights), max_size=len(weights)).map(
        np.array
    )
    coordinates, fractions = [], []
    for axis in axes:
        position = data.draw(position_arrays).astype(float)
        if data.draw(st.booleans()):
            width = data.draw(position_arrays).clip(0.02, 1)
            low = position - width / 2 if axis.edge == "periodic" else position * (1 - width)
            coordinates.append((low, low + width))
            fractions.append(
                [
                    compute_overlap_fractions(axis.cell_count, *ends)
                    for ends in zip(low, low + width, strict=True)
                ]
            )
        else:
            coordinates.append(position)
            fractions.append([compute_linear_weights(axis, p) for p in position])
    expected = sum(
        reduce(np.multiply.outer, point) for point in zip(weights, *fractions, strict=True)
    )
    counts = bin_points(Lattice((), tuple(axes)), to_device(xp, coordinates), xp.asarray(weights))
    np.testing.assert_allclose(to_host(counts), expected, atol=1e-9, strict=True)
    assert to_host(counts).min() >= 0


@pytest.mark.parametrize("edge", ["reflect", "periodic"])
def test_zero_width_interval_keeps_its_weight(xp, edge):
    ends = xp.asarray([0.0, 0.3, 0.9, 1.0])
    counts = bin_points(Lattice((), (Axis(4, edge),)), [(ends, ends)], xp.asarray([1.0, 2, 4, 8]))
    expected = [9, 2, 0, 4] if edge == "periodic" else [1, 2, 0, 12]
    np.testing.assert_allclose(to_host(counts), expected, atol=1e-9)


@pytest.mark.parametrize("row_count", [0, 3])
def test_zero_weights_give_zero_counts(xp, row_count):
    position, lattice = xp.full(row_count, 0.5), Lattice((Axis(3),), (Axis(4),))
    counts = bin_points(lattice, [position, (position, position)], xp.zeros(row_count))
    np.testing.assert_array_equal(to_host(counts), np.zeros((3, 4)))


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_gpu_counts_do_not_depend_on_row_order(gpu, scale):
    rng = np.random.default_rng(0)
    x, low, weights = rng.random((3, 40_000)) * [[1], [0.5], [scale]]
    lattice, results = Lattice((Axis(9, "periodic"),), (Axis(50),)), []
    for order in (np.arange(len(x)), rng.permutation(len(x))):
        coordinates = to_device(gpu, [x[order], (low[order], low[order] + 0.1)])
        results.append(to_host(bin_points(lattice, coordinates, gpu.asarray(weights[order]))))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(
        results[0], bin_points(lattice, [x, (low, low + 0.1)], weights), 1e-9
    )
    assert not results[0][:, 31:].any()


@settings(max_examples=30)
@given(AXES, st.sampled_from([(), (2,), (2, 3)]), st.data())
def test_interpolation_matches_dense_weights(xp, axes, trailing_shape, data):
    values = np.random.default_rng(0).standard_normal(
        [axis.cell_count for axis in axes] + [*trailing_shape]
    )
    points = data.draw(st.lists(st.tuples(*[POSITIONS] * len(axes)), min_size=1, max_size=4))
    fractions = [
        reduce(np.multiply.outer, map(compute_linear_weights, axes, point, strict=True))
        for point in points
    ]
    expected = np.array([np.tensordot(fraction, values, len(axes)) for fraction in fractions])
    actual = interpolate(axes, xp.asarray(values), list(xp.asarray(points, float).T))
    np.testing.assert_allclose(to_host(actual), expected, atol=1e-12, strict=True)


def test_chunking_does_not_change_results(monkeypatch):
    monkeypatch.setattr(binning, "HOST_CHUNK_SIZE", 7)
    axis, (position, weights) = Axis(5), np.random.default_rng(0).random((2, 30))
    fractions, values = (
        np.array([compute_linear_weights(axis, p) for p in position]),
        np.arange(5.0) ** 2,
    )
    np.testing.assert_allclose(
        bin_points(Lattice((), (axis,)), [position], weights), weights @ fractions
    )
    np.testing.assert_allclose(
        interpolate([axis], values, [position]), fractions @ values, atol=1e-12
    )


@settings(max_examples=40)
@given(
    st.lists(
        st.lists(st.integers(2, 12), min_size=2, max_size=2).map(sorted), min_size=1, max_size=3
    )
)
def test_coarsening_matches_overlap_matrix(xp, sizes):
    coarse, fine = zip(*sizes, strict=True)
    counts = np.random.default_rng(0).poisson(1, (2, *fine)).astype(float)
    matrices = [
        [
            compute_overlap_fractions(coarse_count, n / fine_count, (n + 1) / fine_count)
            for n in range(fine_count)
        ]
        for coarse_count, fine_count in sizes
    ]
    expected = (counts.reshape(2, -1) @ reduce(np.kron, matrices)).reshape(2, *coarse)
    actual = to_host(coarsen(xp.asarray(counts), coarse))
    np.testing.assert_allclose(actual, expected, atol=1e-11, strict=True)
    assert actual.min() >= 0


def test_small_weight_keeps_precision_beside_large_weight(xp):
    weights = [1, np.pi * 1e-15]
    counts = bin_points(Lattice((), (Axis(2),)), [xp.asarray([0.1, 0.9])], xp.asarray(weights))
    np.testing.assert_allclose(to_host(counts), weights, rtol=1e-10)


@pytest.mark.parametrize("chunk_size", [4, 20])
@pytest.mark.parametrize("edge", ["reflect", "periodic"])
def test_batch_bins_each_member_at_its_own_scale(xp, edge, chunk_size, monkeypatch):
    monkeypatch.setattr(binning, "HOST_CHUNK_SIZE", chunk_size)
    x, low, weights = np.random.default_rng(0).random((3, 3, 9))
    low, scales, axis = 0.7 * low, np.array([1e-30, 1, 1e30]), Axis(4, edge)
    coordinates = to_device(xp, [x, (low, low + 0.3)])
    lattice = Lattice((axis,), (Axis(5, edge),))
    actual = to_host(bin_points(lattice, coordinates, xp.asarray(weights * scales[:, None])))
    for member in range(3):
        expected = sum(
            weight
            * np.outer(
                compute_linear_weights(axis, position),
                compute_overlap_fractions(5, start, start + 0.3),
            )
            for weight, position, start in zip(weights[member], x[member], low[member], strict=True)
        )
        np.testing.assert_allclose(actual[member] / scales[member], expected, atol=1e-12)


@pytest.mark.parametrize("position_member_count", [1, 3])
def test_batch_interpolates_each_members_table(xp, position_member_count):
    rng, axes = np.random.default_rng(0), [Axis(4, "periodic"), Axis(3)]
    values, positions = rng.random((3, 4, 3, 2)), rng.random((2, position_member_count, 5))
    first, second = (
        np.array(
            [[compute_linear_weights(axis, position) for position in member] for member in along]
        )
        for axis, along in zip(axes, positions, strict=True)
    )
    expected = np.einsum("mpi,mpj,mijc->mpc", first, second, values)
    actual = interpolate(axes, xp.asarray(values), list(xp.asarray(positions)))
    np.testing.assert_allclose(to_host(actual), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("entry_count", [0, 1, 4, 7])
def test_search_sorted_matches_numpy_for_each_member(xp, entry_count):
    rng = np.random.default_rng(0)
    ascending = np.sort(rng.integers(0, 6, (3, entry_count))).astype(float)
    values = rng.integers(-1, 7, (3, 2, 5)).astype(float)
    expected = [np.searchsorted(*pair) for pair in zip(ascending, values, strict=True)]
    actual = search_sorted(xp.asarray(ascending), xp.asarray(values))
    np.testing.assert_array_equal(to_host(actual), expected)


@pytest.mark.parametrize("size", [1, 4, 7])
def test_sum_by_index_matches_bincount_for_each_member(xp, size):
    rng = np.random.default_rng(0)
    indices, weights = rng.integers(0, size, (3, 20)), rng.normal(size=(3, 20))
    expected = [np.bincount(*pair, size) for pair in zip(indices, weights, strict=True)]
    actual = sum_by_index(xp.asarray(indices), xp.asarray(weights), size)
    np.testing.assert_allclose(to_host(actual), expected, atol=1e-12)
