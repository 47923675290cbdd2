"""With everything given, `ff.fit` is the lattice problem of docs/method.md."""

import numpy as np
import pytest
from scipy import optimize, special

import fieldfit as ff

SHAPE, LOW, HIGH = (5, 7), np.array([-2.0, 10.0]), np.array([3.0, 14.0])
COEFFICIENTS, WEIGHTS = (0.4, 0.02, 1e-4), (0.5, 2.0)
SETTINGS = {
    "x": "a",
    "y": "b",
    "bounds": {"a": (LOW[0], HIGH[0]), "b": (LOW[1], HIGH[1])},
    "grid": dict(zip("ab", SHAPE, strict=True)),
    "prior": ff.Laplacian(COEFFICIENTS, dict(zip("ab", WEIGHTS, strict=True))),
    "boundary": "reflect",
    "frame": "box",
    "resolution": 0,
    "tolerance": 1e-10,
}


def build_interpolation_matrix(positions, cells):
    centres = (np.arange(cells) + 0.5) / cells
    return np.array([np.interp(positions, centres, unit) for unit in np.eye(cells)]).T


def build_second_difference(cells):
    differences = np.diff(np.eye(cells), axis=0) * cells
    return differences.T @ differences


@pytest.fixture(scope="module")
def problem():
    unit = np.random.default_rng(0).beta(2, 3, (60, 2))
    counts = build_interpolation_matrix(unit[:, 0], SHAPE[0]).T @ build_interpolation_matrix(
        unit[:, 1], SHAPE[1]
    )
    laplacian = WEIGHTS[0] * np.kron(build_second_difference(SHAPE[0]), np.eye(SHAPE[1]))
    laplacian += WEIGHTS[1] * np.kron(np.eye(SHAPE[0]), build_second_difference(SHAPE[1]))
    prior = sum(c * np.linalg.matrix_power(laplacian, k) for k, c in enumerate(COEFFICIENTS))
    prior /= counts.size

    def energy(field):
        logs = special.log_softmax(field.reshape(SHAPE), axis=1) + np.log(SHAPE[1])
        excess = counts.sum(1, keepdims=True) * np.exp(logs) / SHAPE[1] - counts
        return field @ prior @ field / 2 - (counts * logs).sum(), prior @ field + excess.ravel()

    best = optimize.minimize(energy, np.zeros(counts.size), jac=True, options={"gtol": 1e-9})
    table = dict(zip("ab", (LOW + unit * (HIGH - LOW)).T, strict=True))
    return table, counts, prior, best


def test_field_energy_multiplier_and_evidence(problem, device):
    table, counts, prior, best = problem
    density = ff.fit(table, device=device, **SETTINGS)
    np.testing.assert_allclose(density.field, best.x.reshape(SHAPE), atol=1e-4)
    assert density.energy == pytest.approx(best.fun, abs=1e-7)
    np.testing.assert_allclose(density.multiplier, counts.sum(1) * SHAPE[0])
    np.testing.assert_allclose(density.field["a"], np.arange(-1.5, 3))

    hessian = np.zeros(prior.shape)
    for row, mass in enumerate(special.softmax(best.x.reshape(SHAPE), axis=1)):
        cells = slice(row * SHAPE[1], (row + 1) * SHAPE[1])
        hessian[cells, cells] = counts[row].sum() * (np.diag(mass) - np.outer(mass, mass))
    determinant = np.linalg.slogdet(np.eye(len(prior)) + np.linalg.solve(prior, hessian))[1]
    expected = -best.fun - determinant / 2 - 60 * np.log(HIGH[1] - LOW[1])
    assert density.log_evidence == pytest.approx(expected, abs=0.1)


def test_density_is_interpolated_linearly(problem):
    table, _, _, best = problem
    unit = np.random.default_rng(1).random((200, 2))
    values = special.softmax(best.x.reshape(SHAPE), axis=1) * SHAPE[1] / (HIGH[1] - LOW[1])
    expected = (
        (build_interpolation_matrix(unit[:, 0], SHAPE[0]) @ values)
        * build_interpolation_matrix(unit[:, 1], SHAPE[1])
    ).sum(1)
    density = ff.fit(table, **SETTINGS)
    np.testing.assert_allclose(density.pdf(LOW + unit * (HIGH - LOW)), expected, rtol=1e-4)
    np.testing.assert_allclose(density.to_xarray()["density"], values, rtol=1e-4)


def test_step_limit_gives_a_convergence_warning(problem):
    with pytest.warns(ff.ConvergenceWarning, match="max_steps"):
        density = ff.fit(problem[0], **SETTINGS, solver="gradient", max_steps=2)
    assert not density.converged
    assert density.steps == 2
    assert density.history["energy"][-1] == density.energy > problem[3].fun
