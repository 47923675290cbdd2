"""The Gaussian process against dense formulas that are written from its definition."""

import numpy as np
import pytest
from scipy import special, stats

from fieldfit.regression.classifier import SoftmaxLoss
from fieldfit.regression.process import partition
from fieldfit.regression.process.covariance import Covariance
from fieldfit.regression.process.encoding import FeatureEncoder, Features
from fieldfit.regression.process.gradient import compute_gradient
from fieldfit.regression.process.hyperparameters import Hyperparameters, build_priors
from fieldfit.regression.process.prediction import solve_process
from fieldfit.regression.warp import Warp, WarpedStudentLoss
from fieldfit_kernels.backend import to_host

NUMERIC_COUNT = 2


def make_problem(row_count, kind="student"):
    rng = np.random.default_rng(0)
    predictors = np.column_stack([rng.normal(size=(row_count, 2)), rng.integers(3, size=row_count)])
    y = np.exp(0.5 * predictors[:, 0] + 0.3 * predictors[:, 2] + rng.normal(0, 0.3, row_count))
    weights = rng.uniform(0.5, 1.5, row_count)
    if kind == "student":
        loss = WarpedStudentLoss(Warp.from_values(y), y, weights)
    else:
        loss = SoftmaxLoss(np.digitize(y, [1, 2]), weights, np.array([0.3, 0.5, 0.2]))
    encoder = FeatureEncoder.from_predictors(predictors, NUMERIC_COUNT)
    features = encoder.encode(predictors)
    priors = build_priors(features, loss.prior)
    values = {k: p.mean + rng.normal(0, 0.2, p.mean.shape) for k, p in priors.items()}
    values["log_rates"][1] = 3.1  # a steep column
    return Covariance(Hyperparameters(**values), encoder.indicator_columns), features, loss


def build_dense_covariance(parameters, features):
    """Return the latent covariance and the noise variances."""
    p, indicators = parameters, features.indicators.astype(float)
    share, scales = special.expit(p.rank_logits), np.exp(p.log_scales)
    numeric = ((1 - share) * features.linear + share * features.ranked) * scales[:2]
    numeric += np.hstack([features.whitened, indicators]) @ p.metric
    points = np.hstack([numeric, indicators * scales[2]])
    r = np.sqrt(5) * np.linalg.norm(points[:, None] - points, axis=-1)
    smooth = np.exp(p.log_smooth_variance) * (1 + r + r**2 / 3) * np.exp(-r)
    blended = (features.linear + features.ranked) / 2 * np.exp(p.log_rates)
    matches = features.codes[:, None] == features.codes
    e = np.concatenate([np.exp(-abs(blended[:, None] - blended)), matches], axis=-1)
    w = special.expit(p.weight_logits)
    product = np.exp(p.log_product_variance) * (1 - w + w * e).prod(axis=-1)
    basis = np.hstack([features.modes, indicators])
    amplitude = np.exp(basis @ p.amplitude_coefficients)
    correlation = smooth + product + e @ np.exp(p.log_additive_variances)
    noise = np.exp(p.log_noise + basis @ p.noise_coefficients) + 1e-5
    return correlation * np.outer(amplitude, amplitude) + 1, noise


def predict_densely(covariance, noise, targets, row, others):
    matrix = covariance[np.ix_(others, others)] + np.diag(noise[others])
    weights = np.linalg.solve(matrix, covariance[others, row])
    return weights @ targets[others], covariance[row, row] + noise[row] - weights @ covariance[
        others, row
    ]


def compute_dense_loss(parameters, features, loss):
    rows, own = np.arange(len(loss.weights)), parameters.loss_parameters
    dense, targets = build_dense_covariance(parameters, features), loss.compute_targets(own, rows)
    pairs = [predict_densely(*dense, targets, row, np.delete(rows, row)) for row in rows]
    means, variances = map(np.array, zip(*pairs, strict=True))
    if isinstance(loss, SoftmaxLoss):
        logits = own[1:] + np.exp(own[0]) * means
        return -loss.weights @ special.log_softmax(logits, axis=1)[rows, loss.classes]
    scores = stats.t.logpdf(targets[:, 0], 1 + np.exp(own[-1]), means[:, 0], np.sqrt(variances))
    return -loss.weights @ (scores + np.log(loss.build_warp(own).forward(loss.y)[1]))


@pytest.mark.parametrize("kind", ["student", "softmax"])
def test_gradient_matches_finite_differences_of_dense_loss(kind, xp):
    covariance, features, loss = make_problem(15, kind)
    on_device = Features(*map(xp.asarray, features))
    actual = compute_gradient(covariance, on_device, loss, np.arange(15)).to_vector()
    vector, replace = covariance.parameters.to_vector(), covariance.parameters.replace_values
    expected = [
        np.diff([compute_dense_loss(replace(vector + s * step), features, loss) for s in (-1, 1)])[
            0
        ]
        / 2e-5
        for step in 1e-5 * np.eye(len(vector))
    ]
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)


def test_training_predictions_match_refits_without_the_rows(xp):
    covariance, features, loss = make_problem(20)
    rows, targets = np.arange(20), np.log(loss.y)[:, None]
    points = covariance.embed(Features(*map(xp.asarray, features)))
    _, (_, prediction), _ = solve_process(covariance, points, targets, loss.weights, rows >= 0)
    latent, noise = build_dense_covariance(covariance.parameters, features)
    noise /= loss.weights
    for row in rows:
        mean, _ = predict_densely(latent, noise, targets, row, np.delete(rows, row))
        np.testing.assert_allclose(prediction.mean[row], mean, atol=1e-3)
        nearest = prediction.neighbours[row, 0]
        mean, variance = predict_densely(
            latent, noise, targets, nearest, np.delete(rows, [row, nearest])
        )
        expected = (targets[nearest] - mean) / np.sqrt(variance)
        np.testing.assert_allclose(prediction.neighbour_residuals[row, 0], expected, atol=2e-3)
    np.testing.assert_allclose(prediction.noise, to_host(points.noise))


def test_gap_prediction_matches_refit_without_the_gap(monkeypatch, xp):
    monkeypatch.setattr("fieldfit.regression.process.prediction.GAP_COUNT", 1)
    covariance, features, loss = make_problem(40)
    points, targets = (
        covariance.embed(Features(*map(xp.asarray, features))),
        np.log(loss.y)[:, None],
    )
    *_, (gap, prediction) = solve_process(
        covariance, points, targets, np.ones(40), np.ones(40, bool)
    )
    dense, others = (
        build_dense_covariance(covariance.parameters, features),
        np.delete(np.arange(40), gap),
    )
    assert len(gap) == 5 and not np.isin(prediction.neighbours, gap).any()
    expected = [predict_densely(*dense, targets, row, others)[0] for row in gap]
    np.testing.assert_allclose(prediction.mean, expected, atol=1e-3)


def test_new_rows_match_dense_prediction():
    covariance, features, loss = make_problem(40)
    points, targets, fitted = covariance.embed(features), np.log(loss.y)[:, None], np.arange(30)
    training, queries = points.select_rows(fitted), points.select_rows(slice(30, None))
    process, *_ = solve_process(covariance, training, targets[:30], np.ones(30), fitted >= 0)
    dense = build_dense_covariance(covariance.parameters, features)
    pairs = [predict_densely(*dense, targets, row, fitted) for row in range(30, 40)]
    means, variances = map(np.array, zip(*pairs, strict=True))
    prediction = process.predict(training, np.ones(30), queries)
    np.testing.assert_allclose(prediction.mean, means, atol=1e-3)
    np.testing.assert_allclose(prediction.deviation**2, variances, rtol=0.15)
    shares, _ = process.sample_errors(training, np.ones(30), queries, np.ones((30, 1)))
    np.testing.assert_allclose(shares, 1 - dense[1][30:] / variances, atol=1e-3)


@pytest.mark.parametrize("has_ties", [False, True])
def test_partition_routes_rows_to_their_leaf_and_keeps_accuracy(has_ties, monkeypatch, xp):
    covariance, features, loss = make_problem(600)
    if has_ties:  # 400 equal rows, which exceed a support
        features = features.select_rows(np.where(np.arange(600) % 3, 0, np.arange(600)))
    points, rows = covariance.embed(Features(*map(xp.asarray, features))), np.arange(600)
    arguments = covariance, points, np.log(loss.y)[:, None], np.ones(600), rows >= 0
    exact = solve_process(*arguments)[1].prediction
    monkeypatch.setattr(partition, "SUPPORT_SIZE", 240)
    monkeypatch.setattr(partition, "MAX_LEAF_SIZE", 120)
    tree, leaves, supports = partition.build_partition(covariance, points)
    assert len(leaves) > 2 and sorted(np.concatenate(leaves)) == list(rows)
    assert all(len(set(support)) == 240 for support in supports)
    found = tree.find_leaves(covariance, points, points)
    assert all((found[own] == leaf).all() for leaf, own in enumerate(leaves))
    assert np.std(solve_process(*arguments)[1].prediction.mean - exact.mean) < 0.1  # σ is 0.3
