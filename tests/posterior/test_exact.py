"""The draws against numerical integration, on three cells with five rows."""

from itertools import islice

import numpy as np
import pytest
from scipy import fft, special

import dense
import fieldfit as ff
from fieldfit.fitting.hyperparameters import AMPLITUDE
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.inference.hmc import sample_posterior
from fieldfit_kernels.inference.laplace import build_posterior_model, select_block_modes
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.solve import Method, solve

CENTRES = np.array([1, 3, 5]) / 6
COUNTS = np.array([4.0, 1.0, 0.0])
LATTICE = {"bounds": {"y": (0, 1)}, "grid": 3, "frame": "box", "boundary": "reflect"}
CONTRASTS = np.array([[1, 0, -1], [1, -2, 1]]) / np.sqrt([[2], [6]])


def fit_three_cells(prior, counts=COUNTS, **settings):
    table = {"y": CENTRES, "n": counts}
    return ff.fit(table, y="y", counts="n", prior=prior, resolution=0, **LATTICE, **settings)


def build_quadrature(covariance, count=121):
    """Return the nodes of a rule for a Gaussian field, with the weights of the rule."""
    white = np.stack(np.meshgrid(*[np.linspace(-6, 6, count)] * 2), axis=-1).reshape(-1, 2)
    weights = np.exp(-(white**2).sum(axis=1) / 2)
    root = np.linalg.cholesky(CONTRASTS @ covariance @ CONTRASTS.T)
    return white @ root.T @ CONTRASTS, weights / weights.sum()


def integrate_posterior(covariance, counts=COUNTS, count=121):
    """Return P at nodes, and their posterior weights, which add up to the evidence."""
    fields, weights = build_quadrature(covariance, count)
    is_observed = ~np.isnan(counts)
    likelihood = np.exp(special.log_softmax(fields[:, is_observed], axis=1) @ counts[is_observed])
    return 3 * special.softmax(fields, axis=1), weights * likelihood


def build_matern_covariance(amplitude):
    return np.linalg.inv(dense.build_matern_prior((3,), ["reflect"], [0.2], amplitude, 1.5))


def test_predictive_matches_quadrature_where_map_and_laplace_differ():
    coefficients = (0.02, 0.01)
    precision = dense.build_laplacian_prior((3,), ["reflect"], coefficients, [1])
    values, weights = integrate_posterior(np.linalg.inv(precision), count=601)
    exact = np.average(values, axis=0, weights=weights)

    field = dense.solve_softmax(COUNTS, 1, ["reflect"], precision)[0]
    mass = special.softmax(field)
    changes, rule = build_quadrature(
        np.linalg.inv(precision + 5 * (np.diag(mass) - np.outer(mass, mass)))
    )
    laplace = rule @ (3 * special.softmax(field + changes, axis=1))
    assert 3 * mass[2] < 0.7 * exact[2] and laplace[2] > 2 * exact[2]

    posterior = fit_three_cells(ff.Laplacian(coefficients)).posterior(32_000)
    np.testing.assert_allclose(posterior.pdf(CENTRES), exact, rtol=0.04)
    for limits, level in zip(posterior.band(CENTRES), (0.05, 0.95), strict=True):
        below = np.average(values < limits, axis=0, weights=weights)
        np.testing.assert_allclose(below, level, atol=0.007)


def test_a_masked_cell_is_unknown_rather_than_empty():
    counts = np.array([4.0, np.nan, 1.0])
    values, weights = integrate_posterior(build_matern_covariance(2), counts)
    posterior = fit_three_cells(
        ff.Matern(length=0.2, amplitude=2, smoothness=1.5), counts
    ).posterior(8000)
    exact = np.average(values, axis=0, weights=weights)
    np.testing.assert_allclose(posterior.pdf(CENTRES), exact, atol=0.04)


def test_free_amplitude_is_marginalized():
    median, deviation, minimum, maximum = AMPLITUDE
    logs = np.linspace(np.log(minimum), np.log(maximum), 30)
    parts = [integrate_posterior(build_matern_covariance(np.exp(log))) for log in logs]
    odds = np.exp(-(((logs - np.log(median)) / deviation) ** 2) / 2) * [w.sum() for _, w in parts]
    mean = np.average(logs, weights=odds)
    exact = np.average([np.average(v, axis=0, weights=w) for v, w in parts], axis=0, weights=odds)

    posterior = fit_three_cells(ff.Matern(length=0.2, smoothness=1.5, trend=0)).posterior(8000)
    drawn = np.log(posterior.draws.prior_amplitude.values)
    assert drawn.mean() == pytest.approx(mean, abs=0.1)
    assert drawn.var() == pytest.approx(np.average((logs - mean) ** 2, weights=odds), rel=0.2)
    np.testing.assert_allclose(posterior.pdf(CENTRES), exact, atol=0.04)


def test_chains_weigh_priors_by_their_exact_evidence(xp):
    scales, prior_probabilities = np.array([[0, 0.3, 0.1], [0, 6.0, 6.0]]), np.array([0.3, 0.7])
    modes = np.sqrt(3) * CONTRASTS
    parts = [integrate_posterior((modes.T * scale[1:] ** 2) @ modes) for scale in scales]
    odds = prior_probabilities * [weights.sum() for _, weights in parts]
    exact = np.average([np.average(v, axis=0, weights=w) for v, w in parts], axis=0, weights=odds)

    scales, counts = xp.asarray(scales), xp.asarray(COUNTS[None])
    result = solve(Lattice((), (Axis(3),)), counts, scales[:1] ** 2, Method())
    objective, iterate = result.objective, result.solution.iterate
    blocks, log_priors = select_block_modes(objective, iterate), np.log([prior_probabilities])
    model = build_posterior_model(objective, iterate, blocks, scales[None], xp.asarray(log_priors))
    draws = list(islice(sample_posterior(model, chain_count=400, warm_up_count=15, seed=0), 40))
    priors = np.array([to_host(draw.prior_index) for draw in draws])
    values = 3 * special.softmax([to_host(draw.field[0]) for draw in draws], axis=-1)
    assert priors.mean() == pytest.approx(odds[1] / odds.sum(), abs=0.02)
    np.testing.assert_allclose(values.mean(axis=(0, 1)), exact, atol=0.03)


def test_weak_modes_beyond_the_box_keep_their_variance():
    """With a handful of rows, the roughest modes have their prior variance."""
    lattice, rng = Lattice((), (Axis(512),)), np.random.default_rng(0)
    scales = 0.3 / (1 + np.arange(512.0))[None]
    result = solve(
        lattice, rng.multinomial(20, np.full(512, 1 / 512), 1) * 1.0, scales**2, Method()
    )
    objective, iterate = result.objective, result.solution.iterate
    blocks = select_block_modes(objective, iterate)
    model = build_posterior_model(objective, iterate, blocks, scales[None], np.zeros((1, 1)))
    assert model.objective.lattice.mode_shape[0] < 256

    draws = islice(sample_posterior(model, chain_count=20, warm_up_count=10, seed=0), 20)
    fields = np.concatenate([draw.field[0] for draw in draws])
    whitened = fft.dct(fields, norm="ortho") / np.sqrt(512) / scales
    for modes in (slice(32, 64), slice(64, 128), slice(256, 512)):
        assert whitened[:, modes].std() == pytest.approx(1, abs=0.03)
