"""Every parametrisation, solver and constraint scheme, against SciPy's constrained optimiser."""

import itertools
import re
import warnings
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

import dense
import fieldfit as ff
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import get_device_namespace, to_host
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.constrained.pointwise import ConstrainedHessian, PointwiseObjective
from fieldfit_kernels.observation import Observation
from fieldfit_kernels.optimize.minimize import SolverStatus
from fieldfit_kernels.parametrizations import POINTWISE
from fieldfit_kernels.priors import Laplacian
from fieldfit_kernels.solve import Method, solve

DENSITIES = {  # P and P′
    "log": (np.exp, np.exp),
    "sqrt": (np.square, lambda field: 2 * field),
    "direct": (lambda field: field, np.ones_like),
}
SOLVERS = ["newton", "lbfgs", "prior", "gradient"]
SCHEMES = ["eliminate", "multiplier"]
COMBINATIONS = [
    *itertools.product(["softmax"], SOLVERS, SCHEMES[:1]),
    *itertools.product(DENSITIES, SOLVERS, SCHEMES),
]
COEFFICIENTS, WEIGHTS = (0.3, 0.9, 0.1), (0.04, 0.01)
COUNTS = np.array(
    [
        [0, 0, 3, 14, 6, 0.02, 0, 0, 0],
        [0, 0, 0, 9, 17, 2, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 5, 21, 4, 0, 0],
        [0.5, 0, 0, 0, 0, 7, 12, 0, 0],
    ]
)
PRIOR = dense.build_laplacian_prior(COUNTS.shape, ["reflect"] * 2, COEFFICIENTS, WEIGHTS)


def minimize_with_slsqp(name, counts, y_ndim, edges, prior, exposure=1.0):
    """Return the field without padding, and its energy. Padding along x is normalised too."""
    density_function, derivative = DENSITIES[name]
    paddings = [dense.count_padding(*axis) for axis in zip(counts.shape, edges, strict=True)]
    y_size, x_ndim = np.prod(counts.shape[-y_ndim:]), counts.ndim - y_ndim
    is_interior = np.pad(np.ones(counts.shape), [(p, p) for p in paddings])
    by_x = (int(np.prod(is_interior.shape[:x_ndim])), -1)
    quadrature_weights = is_interior.reshape(by_x).max(axis=0) / y_size
    padded_counts, padded_exposure = (
        np.pad(a * np.ones(counts.shape), [(p, p) for p in paddings]).reshape(by_x)
        for a in (counts, exposure)
    )
    totals = padded_counts.sum(axis=1, keepdims=True) * (np.ndim(exposure) > 0)

    def energy(flat):
        field = flat.reshape(by_x)
        density = np.where(padded_counts > 0, density_function(field), 1)
        observed = (density_function(field) * padded_exposure * quadrature_weights).sum(
            axis=1, keepdims=True
        ) + (totals == 0)
        value = np.sum(totals * np.log(observed)) - np.sum(padded_counts * np.log(density))
        cell_gradient = (
            totals * padded_exposure * quadrature_weights / observed - padded_counts / density
        ) * derivative(field)
        return value + flat @ prior @ flat / 2, cell_gradient.ravel() + prior @ flat

    lower_bounds = np.where(
        padded_counts > 0, 1e-9, np.where((name == "direct") & (quadrature_weights > 0), 0, -np.inf)
    )
    result = optimize.minimize(
        energy,
        np.full(padded_counts.size, float(name != "log")),
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(lower_bounds.ravel()) if name in ("sqrt", "direct") else None,
        constraints={
            "type": "eq",
            "fun": lambda flat: density_function(flat.reshape(by_x)) @ quadrature_weights - 1,
            "jac": lambda flat: (
                np.eye(len(padded_counts)).repeat(len(quadrature_weights), 1)
                * (derivative(flat.reshape(by_x)) * quadrature_weights).ravel()
            ),
        },
        options={"ftol": 1e-11, "maxiter": 1000},
    )
    return result.x[is_interior.ravel() > 0].reshape(counts.shape), result.fun


@cache
def compute_reference(name):
    if name == "softmax":
        return dense.solve_softmax(COUNTS, 1, ["reflect"] * 2, PRIOR)[:2]
    return minimize_with_slsqp(name, COUNTS, 1, ["reflect"] * 2, PRIOR)


def fit_counts(**method):
    x, y = ((np.arange(cells) + 0.5) / cells for cells in COUNTS.shape)
    return ff.fit(
        {"x": x[:, None], "y": y, "n": COUNTS},
        x="x",
        y="y",
        counts="n",
        bounds={"x": (0, 1), "y": (0, 1)},
        grid=dict(zip("xy", COUNTS.shape, strict=True)),
        prior=ff.Laplacian(COEFFICIENTS, dict(zip("xy", WEIGHTS, strict=True))),
        frame="box",
        boundary="reflect",
        resolution=0,
        device="cpu",
        **method,
    )


def compute_density(name, field):
    if name == "softmax":
        return np.exp(field) / np.exp(field).mean(axis=1, keepdims=True)
    return DENSITIES[name][0](field)


def build_problem(counts, x_ndim, edges, coefficients, weights):
    """Return the arguments of `solve`, for a batch of counts."""
    axes = tuple(map(Axis, counts.shape[1:], edges, strict=True))
    lattice = Lattice(axes[:x_ndim], axes[x_ndim:])
    prior = Laplacian(*(np.tile(values, (len(counts), 1)) for values in (coefficients, weights)))
    return lattice, counts, prior.variances(lattice)


def test_reference_direct_field_has_active_bounds():
    assert (compute_reference("direct")[0] < 1e-8).sum() >= 8


@pytest.mark.parametrize(("name", "solver", "scheme"), COMBINATIONS)
def test_every_combination_reaches_the_constrained_minimum(name, solver, scheme):
    result = fit_counts(parametrization=name, solver=solver, constraint=scheme)
    field = result.field.values
    density = compute_density(name, field)
    logs = np.log(density[COUNTS > 0])
    energy = field.ravel() @ PRIOR @ field.ravel() / 2 - COUNTS[COUNTS > 0] @ logs
    assert result.converged
    assert energy == pytest.approx(compute_reference(name)[1], abs=1e-3)
    assert result.energy == pytest.approx(energy, abs=1e-8)
    np.testing.assert_allclose(density.mean(axis=1), 1, atol=1e-10)
    assert density.min() >= 0
    history = result.history
    assert history.sizes["step"] == result.steps + 1
    assert history.energy[-1] == result.energy and history.residual[-1] <= 1e-4


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["softmax", *DENSITIES])
def test_the_eliminated_equation_holds_and_gives_the_multiplier(name, scheme):
    result = fit_counts(parametrization=name, constraint=scheme, tolerance=1e-10)
    field = result.field.values
    density = compute_density(name, field)
    ratio = {"sqrt": field / 2, "direct": field}.get(name, 1)
    residual = (COUNTS - ratio * (PRIOR @ field.ravel()).reshape(field.shape)) * COUNTS.size
    assert result.converged
    np.testing.assert_allclose(residual, density * residual.mean(axis=1, keepdims=True), atol=1e-2)
    np.testing.assert_allclose(result.multiplier, residual.mean(axis=1), atol=1e-2)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", ["softmax", "direct"])
def test_step_limit_warns_and_marks_fit_unconverged(name, solver):
    with pytest.warns(ff.ConvergenceWarning, match="max_steps"):
        result = fit_counts(parametrization=name, solver=solver, max_steps=2)
    assert not result.converged and result.steps == 2
    assert result.energy > compute_reference(name)[1] + 1e-4


@pytest.mark.parametrize("name", DENSITIES)
@pytest.mark.parametrize(
    ("shape", "x_ndim", "edges"),
    [
        ((11,), 0, ["free"]),
        ((3, 5), 1, ["free", "free"]),
        ((4, 7), 1, ["zero", "zero"]),
        ((4, 7), 1, ["periodic", "reflect"]),
        ((4, 5), 0, ["zero", "periodic"]),
        ((3, 2, 5), 2, ["reflect", "periodic", "reflect"]),
        ((2, 2, 3, 3), 2, ["reflect"] * 4),
    ],
    ids=str,
)
def test_any_axes_and_edges_with_a_free_constant_mode(shape, x_ndim, edges, name):
    rng = np.random.default_rng(len(shape))
    counts = rng.poisson(rng.gamma(0.6, 6, shape)).astype(float)
    coefficients, weights = (0, 0.5, 0.02), rng.uniform(0.02, 0.1, len(shape))
    prior = dense.build_laplacian_prior(shape, edges, coefficients, weights)
    field, energy = minimize_with_slsqp(name, counts, len(shape) - x_ndim, edges, prior)
    problem = build_problem(counts[None], x_ndim, edges, coefficients, weights)
    for scheme in SCHEMES:
        method = Method(name, constraint=scheme, tolerance=1e-8)
        solution = solve(*problem, method).solution
        assert solution.status[0] is SolverStatus.CONVERGED
        assert solution.iterate.energy[0] == pytest.approx(energy, abs=1e-6)
        np.testing.assert_allclose(solution.iterate.field[0], field, atol=2e-3)


@pytest.mark.parametrize("name", DENSITIES)
def test_masked_cells_match_reference_with_exposure(name):
    exposure = np.ones(COUNTS.shape)
    exposure[3, 4] = exposure[2] = 0
    counts = COUNTS * exposure
    field, energy = minimize_with_slsqp(name, counts, 1, ["reflect"] * 2, PRIOR, exposure)
    problem = build_problem(counts[None], 1, ["reflect"] * 2, COEFFICIENTS, WEIGHTS)
    observation = Observation(np.where(exposure, 0, -np.inf)[None])
    result = solve(*problem, Method(name, tolerance=1e-6), observation)
    assert result.solution.iterate.energy[0] == pytest.approx(energy, abs=1e-3)
    np.testing.assert_allclose(result.density[0], compute_density(name, field), atol=0.05)


@pytest.mark.parametrize(
    "method",
    [
        Method("direct"),
        Method("sqrt", constraint="multiplier"),
        Method("log", "lbfgs"),
        Method("softmax", "gradient"),
    ],
    ids=lambda method: f"{method.parametrization} {method.solver}",
)
def test_batch_members_match_separate_solves(xp, method):
    counts = np.stack([COUNTS, 0.01 * COUNTS, np.nan * COUNTS, 0 * COUNTS, COUNTS[:, ::-1] / 3])
    lattice, _, variances = build_problem(counts, 1, ["periodic", "free"], (1, 1), WEIGHTS)
    batched = solve(lattice, xp.asarray(counts), xp.asarray(variances), method).solution
    assert batched.status[2] is SolverStatus.NOT_FINITE
    for member in (0, 1, 3, 4):
        single = solve(lattice, counts[[member]], variances[[member]], method).solution
        assert batched.status[member] is SolverStatus.CONVERGED
        energy = to_host(batched.iterate.energy)[member]
        assert energy == pytest.approx(single.iterate.energy[0], abs=2e-4)


@settings(max_examples=25)
@given(
    name=st.sampled_from(list(DENSITIES)),
    edge=st.sampled_from(["reflect", "periodic", "free"]),
    shape=st.tuples(st.integers(2, 9), st.integers(2, 20)),
    rate=st.sampled_from([0.05, 1, 30]),
    seed=st.integers(0, 99),
)
def test_constraint_schemes_reach_same_normalized_density(name, edge, shape, rate, seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.gamma(0.3, rate, shape)).astype(float)
    problem = build_problem(counts[None], 1, [edge] * 2, COEFFICIENTS, WEIGHTS)
    methods = (Method(name, constraint=scheme, tolerance=1e-5) for scheme in SCHEMES)
    first, second = (solve(*problem, method) for method in methods)
    for result in (first, second):
        assert result.solution.status[0] is SolverStatus.CONVERGED
        assert result.density.min() >= 0
        np.testing.assert_allclose(result.density.mean(axis=-1), 1, atol=1e-10)
    assert first.solution.iterate.energy == pytest.approx(second.solution.iterate.energy, abs=1e-4)


@mock.patch.dict(POINTWISE)
@mock.patch.dict(DENSITIES, softplus=(lambda field: np.log1p(np.exp(field)), special.expit))
def test_documented_parametrization_example_matches_reference():
    page = (Path(__file__).parents[2] / "docs/solvers.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    prior = dense.build_laplacian_prior((8,), ["reflect"], (0.1, 0.01), [1])
    _, energy = minimize_with_slsqp("softplus", example["counts"][0], 1, ["reflect"], prior)
    assert example["fields"].solution.iterate.energy[0] == pytest.approx(energy, abs=1e-4)
    _, energy = minimize_with_slsqp("softplus", COUNTS, 1, ["reflect"] * 2, PRIOR)
    problem = build_problem(COUNTS[None], 1, ["reflect"] * 2, COEFFICIENTS, WEIGHTS)
    for solver, scheme in itertools.product(SOLVERS, SCHEMES):
        solution = solve(*problem, Method("softplus", solver, constraint=scheme)).solution
        assert solution.status[0] is SolverStatus.CONVERGED
        assert solution.iterate.energy[0] == pytest.approx(energy, abs=1e-3)


def test_sweep_marks_run_at_step_limit_unconverged(tmp_path):
    workflow = Path(__file__).parents[2] / "workflows/learning_matrices.yaml"
    text = workflow.read_text().replace("data: ", f"data: {workflow.parent}/")
    (tmp_path / "limited.yaml").write_text(text + "max_steps: 400\n")
    with warnings.catch_warnings(action="ignore"):
        results = ff.run(tmp_path / "limited.yaml", progress=False)
    runs = results.table().set_index("solver")
    assert runs["status"].to_dict() == dict.fromkeys(SOLVERS, "done") | {"gradient": "unconverged"}
    assert np.ptp(runs["energy"].drop("gradient")) < 2e-4


@pytest.mark.parametrize("scheme", SCHEMES)
def test_at_most_one_round_trip_per_trial_or_cg_iteration(double, scheme):
    xp = get_device_namespace("gpu")
    lattice, *arrays = build_problem(COUNTS[None], 1, ["reflect"] * 2, COEFFICIENTS, WEIGHTS)
    arrays = list(map(xp.asarray, arrays))

    def spy_on(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        spy_on(ConstrainedHessian, "matvec") as products,
        spy_on(PointwiseObjective, "project_feasible") as trials,
        double.count_costs() as cost,
    ):
        solve(lattice, *arrays, Method("direct", constraint=scheme))
    block_selection_round_trips = 2
    assert (
        10
        < cost.round_trips
        <= products.call_count + trials.call_count + block_selection_round_trips
    )
