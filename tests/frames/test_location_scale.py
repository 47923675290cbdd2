"""The regressions behind a location-scale frame, against dense formulas and known truths."""

import numpy as np
import pytest
from scipy import stats

from fieldfit.frames.estimation.local_means import fit_local_means
from fieldfit.frames.estimation.location_scale import fit_location_scale
from fieldfit.frames.estimation.predictors import Predictors
from fieldfit.frames.estimation.ridge import RidgeSolver
from fieldfit.frames.estimation.student_t import fit_student_t
from fieldfit.frames.estimation.wave_basis import WaveBasis
from fieldfit.frames.frame import AxisTransform, Frame, get_cell_centres
from fieldfit.observations import Rows, compute_marginal
from fieldfit_kernels.backend import to_host

CENTRES = get_cell_centres(512)


def create_predictors(x, xp=np):
    x, ones = xp.asarray(x[None]), xp.ones((1, len(x)))
    frame = Frame("box", (AxisTransform(xp.zeros(1), xp.ones(1)),), 1)
    return Predictors.from_frame(frame, Rows((x,), ones, ones), [compute_marginal(x, ones)], 1)


def test_student_t_fit_matches_maximum_likelihood(xp):
    values = [[3], [-50]] + [[2], [0.01]] * np.random.default_rng(0).standard_t(4, (2, 400))
    start = xp.asarray(np.median(values, axis=1)), xp.asarray(values.std(axis=1))
    actual = fit_student_t(xp.asarray(values), xp.ones(values.shape), start, 1e-9)
    _, locations, scales = np.transpose([stats.t.fit(member, fdf=4) for member in values])
    np.testing.assert_allclose((to_host(actual[0]) - locations) / scales, 0, atol=0.01)
    np.testing.assert_allclose(to_host(actual[1]), scales, 0.01)


def test_ridge_predicts_each_row_like_a_dense_fit_without_it(xp):
    rng = np.random.default_rng(0)
    x, weights = rng.choice(CENTRES, 60), rng.uniform(0.5, 2, 60)
    y = np.sin(7 * x) + rng.normal(0, 0.3, 60)
    predictors = create_predictors(x, xp)
    basis = WaveBasis.from_predictors(predictors, 8)
    fit = RidgeSolver(predictors, basis, xp.asarray(weights[None])).fit(xp.asarray(y[None]))

    low, median, high = np.quantile(x, [0.16, 0.5, 0.84], method="hazen")
    waves = np.cos(np.pi * np.outer(0.1 + 0.8 * x, np.arange(7)))
    design = np.column_stack([waves, (x - median) / ((high - low) / 2)])
    penalty = float(fit.penalty[0]) * np.diag([1e-4, *np.arange(1, 7) ** 4, 1e-4])
    expected = []
    for row in range(60):
        weighted = design.T * weights * (np.arange(60) != row)
        expected.append(design[row] @ np.linalg.solve(weighted @ design + penalty, weighted @ y))
    np.testing.assert_allclose(to_host(fit.held_out)[0], expected, atol=1e-5)


def test_local_means_predict_a_row_from_the_others():
    rng = np.random.default_rng(0)
    x, ones = rng.random(3000), np.ones((1, 3000))
    y, predictors = np.sin(400 * x) + rng.normal(0, 0.1, (1, 3000)), create_predictors(x)
    _, before = fit_local_means(predictors, y, y, ones, 64)
    assert np.std(before - np.sin(400 * x)) < 0.15
    y[0, 5] += 1
    change = fit_local_means(predictors, y, y, ones, 64)[1][0] - before[0]
    assert abs(change[5]) < 1e-6 * abs(change).max()


@pytest.mark.parametrize(("frequency", "row_count"), [(5, 1000), (90, 500), (400, 4000)])
def test_regression_recovers_location_and_scale(frequency, row_count):
    rng = np.random.default_rng(0)
    x = rng.random(row_count)
    y = np.sin(frequency * x) + 0.1 * (1 + x) * rng.standard_t(4, row_count)
    (fit,) = fit_location_scale(create_predictors(x), y[None], np.full(1, 1e-3))
    centres = get_cell_centres(fit.table.shape[1])
    location, log_scale = fit.table[0].T
    assert np.std(location - np.sin(frequency * centres)) < np.std(y) / 3
    assert np.median(abs(log_scale - np.log(0.1 * (1 + centres)))) < 0.3
