"""Launches, bytes moved and round trips, counted on the double. docs/gpu.md lists these limits.

Bytes are given in fields: the size of one array over the lattice, for the whole batch.
"""

from functools import partial

import numpy as np
import pytest

from fieldfit_kernels.axis import Axis
from fieldfit_kernels.binning import bin_points
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.optimize import newton
from fieldfit_kernels.optimize.line_search import MAX_TRIALS
from fieldfit_kernels.priors import MaternPrior
from fieldfit_kernels.solve import Method, solve

MATRIX_LATTICE = Lattice((Axis(64),), (Axis(64),))
FFT_LATTICE = Lattice((Axis(8),), (Axis(600),))


def build_problem(double, lattice, batch_size=8, rows=300):
    xp, rng = double.module("cupy"), np.random.default_rng(0)
    x = rng.random(rows)
    y = rng.beta(2 + 3 * x, 3)
    counts = bin_points(lattice, [xp.asarray(x), xp.asarray(y)], xp.ones(rows))
    ones = xp.ones(batch_size)
    prior = MaternPrior(xp.full((batch_size, 2), 0.3), 2 * ones, 1.5 * ones, 0 * ones)
    return lattice, counts * ones[:, None, None], prior.variances(lattice)


def measure_cost(double, counts, operation):
    """Return launches, fields moved, round trips and uploads, once the tables are cached."""
    operation()
    with double.count_costs() as cost:
        operation()
    return np.array([cost.launches, cost.bytes / counts.nbytes, cost.round_trips, cost.uploads])


def assert_within_limits(actual, limits):
    assert (actual > 0)[:2].all() and (actual <= limits).all(), actual.round(1)


@pytest.mark.parametrize(
    ("lattice", "limits"), [(FFT_LATTICE, (7, 21, 0, 0)), (MATRIX_LATTICE, (7, 20, 0, 0))]
)
def test_hessian_product_cost(double, lattice, limits):
    objective = SoftmaxObjective.from_counts(*build_problem(double, lattice))
    hessian = objective.compute_curvature(objective.evaluate(0 * objective.scale))
    assert_within_limits(
        measure_cost(double, objective.counts, lambda: hessian.matvec(objective.scale)), limits
    )


def measure_solve_cost(double, monkeypatch, steps, iterations, **method):
    """Measure a solve that is limited to `steps` Newton steps of `iterations` CG iterations."""
    monkeypatch.setattr(newton, "MAX_CG_ITERATIONS", iterations)
    monkeypatch.setattr(newton, "FORCING_FRACTION", 0)
    problem = build_problem(double, MATRIX_LATTICE)
    method = Method(tolerance=0, max_steps=steps, **method)
    return measure_cost(double, problem[1], lambda: solve(*problem, method))


def test_cg_iteration_cost(double, monkeypatch):
    fewer, more = (measure_solve_cost(double, monkeypatch, 1, iterations) for iterations in (2, 3))
    assert_within_limits(more - fewer, (26, 46, 1, 0))


def test_newton_step_cost(double, monkeypatch):
    fewer, more = (measure_solve_cost(double, monkeypatch, steps, 1) for steps in (2, 3))
    assert_within_limits(more - fewer, (85, 95, 2, 0))


def test_a_larger_batch_takes_no_more_launches_or_round_trips(double):
    costs = []
    for batch_size in (12, 24):
        problem = build_problem(double, Lattice((Axis(16),), (Axis(16),)), batch_size)
        method = Method(preconditioner="prior")
        costs.append(measure_cost(double, problem[1], partial(solve, *problem, method)))
    np.testing.assert_allclose(*costs, rtol=0.01)


@pytest.mark.parametrize("solver", ["lbfgs", "prior", "gradient"])
@pytest.mark.parametrize("parametrization", ["softmax", "log"])
def test_first_order_solvers_take_one_round_trip_per_full_step(double, solver, parametrization):
    problem, round_trips = build_problem(double, Lattice((), (Axis(12), Axis(12))), 1), []
    for steps in (2, 12):
        with double.count_costs() as cost:
            result = solve(*problem, Method(parametrization, solver, tolerance=0, max_steps=steps))
        round_trips.append(cost.round_trips)
    lengths = result.solution.histories[0][3:, 1]
    assert 10 <= round_trips[1] - round_trips[0] <= 10 + MAX_TRIALS * (lengths != 1).sum()
