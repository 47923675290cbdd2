"""Newton on lattices large enough to be solved from coarse to fine."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.fft
from threadpoolctl import threadpool_info, threadpool_limits

import fieldfit as ff
from fieldfit_kernels.arrays import threads
from fieldfit_kernels.arrays.threads import MIN_THREADED_SIZE, configure_threads
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.binning import bin_points
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.optimize import multigrid
from fieldfit_kernels.optimize.minimize import SolverStatus
from fieldfit_kernels.optimize.multigrid import find_truncated_problem
from fieldfit_kernels.priors import MaternPrior
from fieldfit_kernels.solve import Method, solve


def sample_ridge(rows, width=0.06):
    rng = np.random.default_rng(0)
    x = rng.beta(2, 2, rows)
    return {"x": x, "y": rng.normal(0.5 + 0.2 * np.sin(6 * x), width).clip(0, 1)}


def fit_ridge(rows, cells, **settings):
    return ff.fit(
        sample_ridge(rows),
        x="x",
        y="y",
        bounds={"x": (0, 1), "y": (0, 1)},
        grid=cells,
        prior=ff.Laplacian((0.3, 0.9, 0.9, 0.3), {"x": 0.04, "y": 0.005}),
        frame="box",
        boundary="reflect",
        resolution=0,
        device="cpu",
        **settings,
    )


@pytest.mark.parametrize(
    ("edge", "smoothness", "width", "is_truncated"),
    [
        ("reflect", 3.5, 0.06, True),
        ("periodic", 3.5, 0.06, True),
        ("free", 3.5, 0.06, True),
        ("zero", 3.5, 0.06, True),
        ("free", 0.5, 0.06, False),
        ("reflect", 1.5, 0.001, True),
    ],
)
def test_multigrid_start_reaches_same_energy_as_flat_start(edge, smoothness, width, is_truncated):
    lattice = Lattice((Axis(90, edge),), (Axis(121, edge),))
    counts = bin_points(lattice, list(sample_ridge(3000, width).values()), np.ones(3000))[None]
    prior = MaternPrior(np.full((1, 2), 0.4), np.full(1, 3.0), np.full(1, smoothness), np.zeros(1))
    variances = prior.variances(lattice)
    assert (
        find_truncated_problem(SoftmaxObjective.from_counts(lattice, counts, variances)) is not None
    ) == is_truncated
    actual = solve(lattice, counts, variances, Method()).solution
    reference_method = Method(preconditioner="prior", tolerance=1e-7)
    expected = solve(lattice, counts, variances, reference_method, start=0 * variances).solution
    assert actual.status[0] is expected.status[0] is SolverStatus.CONVERGED
    assert actual.iterate.energy == pytest.approx(expected.iterate.energy, abs=1e-4)


@pytest.mark.parametrize("factor", [1, -3, np.nan])
def test_neighbour_does_not_change_the_minimum(factor):
    lattice = Lattice((Axis(96, "free"),), (Axis(120, "free"),))
    counts = bin_points(lattice, list(sample_ridge(3000).values()), np.ones(3000))[None]
    prior = MaternPrior(np.full((1, 2), 0.4), np.full(1, 3.0), np.full(1, 3.5), np.zeros(1))
    problem = lattice, counts, prior.variances(lattice), Method()
    expected = solve(*problem)
    neighbour = factor * expected.objective.scale * expected.solution.iterate.z
    actual = solve(*problem, neighbour=neighbour).solution
    assert actual.status[0] is SolverStatus.CONVERGED
    assert actual.iterate.energy == pytest.approx(expected.solution.iterate.energy, abs=1e-4)


def test_warm_start_without_weak_modes_reaches_same_energy(xp, monkeypatch):
    lattice = Lattice((Axis(30, "free"),), (Axis(40, "periodic"),))
    counts = bin_points(lattice, list(sample_ridge(1000).values()), np.ones(1000))[None]
    prior = MaternPrior(np.full((1, 2), 0.5), np.full(1, 3.0), np.full(1, 6.0), np.zeros(1))
    variances = prior.variances(lattice)
    expected = solve(lattice, counts, variances, Method(tolerance=1e-8)).solution
    monkeypatch.setattr(multigrid, "MIN_MODES_TO_DROP", 0)
    counts, variances = xp.asarray(counts), xp.asarray(variances)
    assert multigrid.drop_weak_modes(SoftmaxObjective.from_counts(lattice, counts, variances))
    actual = solve(lattice, counts, variances, Method(), start=0 * variances).solution
    assert actual.status[0] is SolverStatus.CONVERGED
    assert to_host(actual.iterate.energy) == pytest.approx(expected.iterate.energy, abs=1e-4)


@pytest.mark.parametrize("name", ["log", "sqrt", "direct"])
def test_newton_converges_under_every_parametrisation(name):
    first, second = (
        fit_ridge(10_000, 256, parametrization=name, constraint=scheme)
        for scheme in ("eliminate", "multiplier")
    )
    assert first.converged and second.converged
    assert first.energy == pytest.approx(second.energy, abs=3e-4)


def test_peak_memory_is_under_thirty_fields():
    tracemalloc.start()
    try:
        density = fit_ridge(100_000, 2048)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert density.converged
    assert peak < 30 * density.field.nbytes


@pytest.mark.parametrize("thread_limit", [1, 2])
def test_configure_threads_respects_and_restores_blas_limit(thread_limit):
    def get_blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def get_configured_threads(cells):
        with configure_threads(0), configure_threads(cells):
            return scipy.fft.get_workers(), get_blas_threads()

    with threadpool_limits(thread_limit):
        assert get_configured_threads(100) == (1, {1})
        assert get_configured_threads(MIN_THREADED_SIZE) == (thread_limit, {1})
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(get_configured_threads, [100, MIN_THREADED_SIZE] * 4))
        assert get_blas_threads() == {thread_limit}


@pytest.mark.parametrize("shape", [(40, 50), (3, 1100), (7, 6, 9), (5, 4, 6, 7)])
def test_threaded_solve_matches_serial_solve(monkeypatch, shape):
    monkeypatch.setattr(threads, "MIN_THREADED_SIZE", 16)
    axes = tuple(Axis(cells, "free") for cells in shape)
    lattice, ones = Lattice(axes[: len(shape) // 2], axes[len(shape) // 2 :]), np.ones(1)
    counts = np.random.default_rng(0).poisson(2, (1, *shape)).astype(float)
    variances = MaternPrior(np.full((1, len(shape)), 0.3), ones, ones, 0 * ones).variances(lattice)
    densities, names = [], set()
    for thread_limit in (1, 3):
        threading.setprofile(lambda *_: names.add(threading.current_thread().name))
        with threadpool_limits(thread_limit):
            densities.append(solve(lattice, counts, variances, Method(tolerance=1e-10)).density)
        threading.setprofile(None)
        assert bool(names) == (thread_limit > 1)
    np.testing.assert_allclose(*densities, rtol=1e-5)
