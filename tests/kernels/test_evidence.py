"""The log determinant against that of the whole matrix, by each of its methods."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import get_device_namespace, to_host
from fieldfit_kernels.binning import bin_points
from fieldfit_kernels.inference import logdet, logdet_block, logdet_lanczos
from fieldfit_kernels.inference.logdet_low_rank import estimate_logdet_low_rank
from fieldfit_kernels.inference.logdet_tiles import estimate_logdet_tiled
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.mode_set import ModeSet
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.priors import MaternPrior
from fieldfit_kernels.solve import Method, solve

EDGES = ["free", "reflect", "zero", "periodic"]


def sample_ridge_counts(lattice, row_count):
    x, y = np.ix_(*(np.linspace(0, 1, cell_count) for cell_count in lattice.shape))
    rate = np.exp(-(((y - 0.3 - 0.4 * x) / 0.15) ** 2))
    return np.random.default_rng(0).poisson(row_count * rate / rate.sum()).astype(float)


def compute_map_hessian(xp, lattice, counts, lengths, amplitude, smoothness):
    """Solve on the host, for a member with each of `lengths`, and move the Hessian to `xp`."""
    ones = np.ones(len(lengths))
    lengths = np.outer(lengths, np.ones(lattice.ndim))
    prior = MaternPrior(lengths, amplitude * ones, smoothness * ones, 0 * ones)
    counts, variances = np.stack([counts] * len(ones)), prior.variances(lattice)
    z = solve(lattice, counts, variances, Method(tolerance=0.01)).solution.iterate.z
    objective = SoftmaxObjective.from_counts(lattice, xp.asarray(counts), xp.asarray(variances))
    return objective.compute_curvature(objective.evaluate(xp.asarray(z)))


def assert_matches_dense_logdet(xp, hessian, compute=logdet.compute_log_determinant):
    shape = hessian.lattice.mode_shape
    unit_vectors = xp.eye(math.prod(shape)).reshape(-1, 1, *shape)
    for member, actual in enumerate(compute(hessian)):
        matrix = to_host(select_members(hessian, xp.asarray([member])).matvec(unit_vectors)[0])
        expected = np.linalg.slogdet(matrix.reshape(len(unit_vectors), -1))[1]
        assert actual == pytest.approx(expected, abs=0.2, rel=0.005)


def spy_on(name, monkeypatch):
    calls, function = [], getattr(logdet, name)
    monkeypatch.setattr(logdet, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a small lattice behave like one whose strong modes do not fit in a block."""
    monkeypatch.setattr(logdet_block, "MAX_BLOCK_SIZE", 300)
    monkeypatch.setattr(logdet, "MIN_TIME_FOR_CELLS", np.inf)


@settings(max_examples=25)
@given(
    shape=st.sampled_from([(300,), (20, 24), (40, 12), (7, 6, 8)]),
    x_ndim=st.integers(0, 2),
    edge=st.sampled_from(EDGES),
    length=st.floats(0.08, 1),
    smoothness=st.sampled_from([0.5, 1.5, 2.5, 8]),
    row_count=st.sampled_from([100, 3000, 100_000]),
    cluster_width=st.sampled_from([0.03, 0.1, 0.3]),
)
def test_random_problems_match_dense_logdet(
    shape, x_ndim, edge, length, smoothness, row_count, cluster_width
):
    axes, x_ndim = tuple(Axis(count, edge) for count in shape), min(x_ndim, len(shape) - 1)
    lattice, rng = Lattice(axes[:x_ndim], axes[x_ndim:]), np.random.default_rng(row_count)
    centres = rng.random((len(shape), 4))[:, rng.integers(4, size=row_count)]
    counts = bin_points(lattice, list(rng.normal(centres, cluster_width) % 1), np.ones(row_count))
    hessian = compute_map_hessian(np, lattice, counts, [length], 3.0, smoothness)
    assert_matches_dense_logdet(np, hessian)


@pytest.mark.parametrize("row_count", [1e3, 1e5])
def test_block_and_lanczos_estimates_match_dense_logdet(xp, row_count, small_blocks, monkeypatch):
    block_calls = spy_on("estimate_logdet_from_blocks", monkeypatch)
    lanczos_calls = spy_on("estimate_logdet_lanczos", monkeypatch)
    lattice = Lattice((), (Axis(29), Axis(31)))
    counts = sample_ridge_counts(lattice, row_count)
    priors = [0.08, 0.2, 1.0], 2.0, np.array([2.5, 1.5, 2.5])
    assert_matches_dense_logdet(xp, compute_map_hessian(xp, lattice, counts, *priors))
    assert block_calls
    assert lanczos_calls or row_count < 1e5


def test_member_is_independent_of_its_batch(xp, small_blocks, monkeypatch):
    lanczos_calls = spy_on("estimate_logdet_lanczos", monkeypatch)
    lattice = Lattice((Axis(28, "free"),), (Axis(32, "free"),))
    lengths = [0.12, 0.16, 0.3, 0.33, 0.9, np.nan]
    hessian = compute_map_hessian(xp, lattice, sample_ridge_counts(lattice, 5e3), lengths, 2.0, 3.5)
    with np.errstate(invalid="ignore"):
        batched = logdet.compute_log_determinant(hessian)
    assert lanczos_calls
    singles = [select_members(hessian, xp.asarray([member])) for member in range(5)]
    expected = [logdet.compute_log_determinant(single)[0] for single in singles]
    np.testing.assert_allclose(batched, [*expected, np.nan], rtol=1e-9)


def test_launches_and_round_trips_are_independent_of_batch_size(double, monkeypatch):
    monkeypatch.setattr(logdet_block, "MAX_BLOCK_SIZE", 100)
    monkeypatch.setattr(logdet_lanczos, "MAX_ROUNDS", 2)
    lanczos_calls = spy_on("estimate_logdet_lanczos", monkeypatch)
    xp, lattice = get_device_namespace("gpu"), Lattice((Axis(12, "free"),), (Axis(12, "free"),))
    counts = sample_ridge_counts(lattice, 500)
    hessian = compute_map_hessian(xp, lattice, counts, [0.2, 0.5, 0.9], 2.0, 2.5)
    costs = []
    for copy_count in (1, 2, 6):  # the first fills the caches
        batch = select_members(hessian, xp.asarray(np.tile(np.arange(3), copy_count)))
        with double.count_costs() as cost:
            logdet.compute_log_determinant(batch)
        costs.append((cost.launches, cost.round_trips))
    np.testing.assert_allclose(costs[1], costs[2], rtol=0.01)
    assert lanczos_calls


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_banded_estimate_matches_dense_logdet_and_is_skipped_for_gaps(edge, has_gaps, monkeypatch):
    banded_calls = spy_on("estimate_logdet_banded", monkeypatch)
    lattice = Lattice((Axis(31, edge),), (Axis(19, edge),))
    counts = sample_ridge_counts(lattice, 3e4)
    if has_gaps:
        counts *= (np.arange(31) % 5 == 0)[:, None]
    assert_matches_dense_logdet(np, compute_map_hessian(np, lattice, counts, [0.07], 6.0, 2.5))
    assert bool(banded_calls) != has_gaps


@pytest.mark.parametrize("x_ndim", [0, 1])
def test_cell_matrix_matches_dense_logdet(x_ndim, monkeypatch):
    dense_calls = spy_on("compute_logdet_dense", monkeypatch)
    axes = Axis(21, "free"), Axis(19, "free")
    lattice = Lattice(axes[:x_ndim], axes[x_ndim:])
    counts = sample_ridge_counts(lattice, 1e6) * (np.arange(21) % 4 == 0)[:, None]
    assert_matches_dense_logdet(np, compute_map_hessian(np, lattice, counts, [0.05], 20.0, 1.5))
    assert dense_calls


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize(("shape", "x_ndim"), [((40, 12), 1), ((20, 22), 0), ((7, 6, 8), 2)])
def test_inducing_cells_match_dense_logdet_for_tied_rows(shape, x_ndim, edge):
    axes, rng = tuple(Axis(count, edge) for count in shape), np.random.default_rng(0)
    lattice, points = Lattice(axes[:x_ndim], axes[x_ndim:]), rng.beta(4, 4, (len(shape), 500))
    points[0, :450] = 0.1
    counts = bin_points(lattice, list(points), np.ones(500))

    def compute(hessian):
        return [estimate_logdet_low_rank(logdet_block.RankedHessian.from_hessian(hessian), 1e9, 0)]

    hessian = compute_map_hessian(np, lattice, counts, [0.2], 6.0, 8)
    assert_matches_dense_logdet(np, hessian, compute)


def test_inducing_cells_give_up_under_rough_prior():
    lattice = Lattice((), (Axis(40), Axis(40)))
    hessian = compute_map_hessian(np, lattice, sample_ridge_counts(lattice, 1e5), [0.1], 3.0, 0.5)
    assert (
        estimate_logdet_low_rank(logdet_block.RankedHessian.from_hessian(hessian), 2e7, 0) is None
    )


@pytest.mark.parametrize("x_ndim", [0, 1])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_lower_triangle_matches_hessian_products(x_ndim, dtype):
    axes = Axis(14, "free"), Axis(16, "periodic")
    lattice = Lattice(axes[:x_ndim], axes[x_ndim:])
    hessian = compute_map_hessian(np, lattice, sample_ridge_counts(lattice, 1e3), [0.2], 2.0, 1.5)
    size = math.prod(lattice.mode_shape)
    matrix = hessian.matvec(np.eye(size).reshape(size, 1, *lattice.mode_shape))[0].reshape(size, -1)
    indices = np.random.default_rng(0).permutation(size)[:300]
    (actual,) = hessian.compute_lower_triangle(ModeSet(indices, lattice.mode_shape, np), dtype)
    expected = np.tril(matrix[np.ix_(indices, indices)])
    np.testing.assert_allclose(np.tril(actual), expected, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("smoothness", [0.5, 2.5])
@pytest.mark.parametrize(
    "edges", [("free", "free"), ("zero", "zero"), ("periodic", "reflect"), ("periodic", "periodic")]
)
def test_tiles_match_dense_logdet_for_clumped_map(edges, smoothness):
    shape = (24, 26) if "free" in edges else (35, 36)
    lattice, rng = (
        Lattice((), tuple(map(Axis, shape, edges, strict=True))),
        np.random.default_rng(0),
    )
    centres = rng.random((2, 6))[:, rng.integers(6, size=2000)]
    counts = bin_points(lattice, list(rng.normal(centres, 0.03) % 1), np.ones(2000))
    hessian = compute_map_hessian(np, lattice, counts, [0.12], 4.0, smoothness)
    assert_matches_dense_logdet(np, hessian, lambda h: [estimate_logdet_tiled(h, 300, np.inf)])
