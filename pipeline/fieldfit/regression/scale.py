"""The scale of the residuals: a Student-t ridge regression that corrects the process's own."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from fieldfit.regression.process.prediction import NEIGHBOUR_COUNTS, Prediction

LOCATION_MODE_COUNT = 10
"""Cosine modes of the location's rank."""
SIZE_FLOOR = 0.2
"""Added to the size of a standardised residual before its logarithm, which 0 would dominate."""
MIN_GROUP_DEVIATION = 0.25
"""A group of features that varies less than this is not magnified to unit variance."""
ITERATION_COUNT, ITERATIONS_PER_DEGREES = 24, 4
"""Steps of Fisher scoring, and how often the degrees of freedom are refitted."""
INTERCEPT_VARIANCE, INITIAL_VARIANCE, INITIAL_DEGREES = 10.0, 0.01, 5.0
DEGREES_RANGE = (1.35, 30.0)
"""The mean exists above 1. The upper limit keeps some probability for outliers."""
MAX_GROUP_VARIANCE = 0.1
"""Where x takes few values, huge coefficients could recover a row's own y from its LOO features."""
MAX_LEVERAGE = 0.5
"""Limits the LOO correction of a row, which is a linear approximation."""


@dataclass(frozen=True, eq=False)
class ScaleModel:
    """ln(scale / predictive deviation) as a linear function of `build_scale_features`."""

    intercept: float
    coefficients: np.ndarray
    feature_ranges: np.ndarray
    """(2, feature): those of the training rows, beyond which nothing is extrapolated."""
    degrees: float
    """Of freedom of the Student-t distribution."""

    def predict(self, groups: list[np.ndarray]) -> np.ndarray:
        """Return the log ratio for each row of the feature `groups`."""
        features = np.hstack(groups).clip(*self.feature_ranges)
        return np.asarray(self.intercept + features @ self.coefficients)


def build_scale_features(
    prediction: Prediction, location_ranks: np.ndarray, offsets: np.ndarray, unit: float
) -> list[np.ndarray]:
    """Return groups of features, each (row, feature), that share a prior variance.

    `offsets` are the neighbours' targets minus the row's mean, over its deviation. `unit` is the
    member's typical deviation.
    """
    log_deviation = np.log(prediction.deviation)[:, None]
    modes = np.arange(1, LOCATION_MODE_COUNT + 1)
    log_noise = np.log(prediction.noise)[:, None] / 2
    return [
        np.hstack([log_deviation - np.log(unit), log_noise - log_deviation]),
        np.cos(np.pi * location_ranks[:, None] * modes) / (1 + (modes / 2) ** 2) ** 0.75,
        _average_neighbours(np.log(prediction.neighbour_deviations)) - log_deviation,
        _average_neighbours(np.log(abs(prediction.neighbour_residuals) + SIZE_FLOOR)),
        np.log(_average_neighbours(abs(offsets)) + SIZE_FLOOR),
    ]


def fit_scale(
    groups: list[np.ndarray], residuals: np.ndarray, weights: np.ndarray
) -> tuple[ScaleModel, np.ndarray]:
    """Fit standardised `residuals`. Also return each row's log ratio as fitted without that row.

    The prior variance of each of `groups` maximises the evidence, by MacKay's updates.
    """
    features, sizes = np.hstack(groups), [group.shape[1] for group in groups]
    spreads = [max(np.sqrt(group.var(axis=0).sum()), MIN_GROUP_DEVIATION) for group in groups]
    centres, units = features.mean(axis=0), np.repeat(spreads, sizes)
    design = np.column_stack([np.ones(len(features)), (features - centres) / units])
    group_indices = np.repeat(np.arange(len(groups) + 1), [1, *sizes])
    gram, degrees = design.T * weights @ design, INITIAL_DEGREES
    variances = np.array([INTERCEPT_VARIANCE] + [INITIAL_VARIANCE] * len(groups))
    solution = np.zeros(len(gram))
    solution[0] = np.log(np.median(abs(residuals)) / special.stdtrit(degrees, 0.75))
    for iteration in range(ITERATION_COUNT):
        standardized = residuals * np.exp(-design @ solution)
        if iteration % ITERATIONS_PER_DEGREES == 1:
            degrees = _fit_degrees(standardized, weights)
        scores = weights * (degrees - (degrees + 1) * degrees / (degrees + standardized**2))
        information, prior = 2 * degrees / (degrees + 3), variances[group_indices]
        covariance = np.linalg.inv(information * gram + np.diag(1 / prior))
        solution += covariance @ (scores @ design - solution / prior)
        variances[1:] = estimate_group_variances(solution, covariance, prior, group_indices)[1:]
    spread = (design @ covariance * design).sum(axis=1)
    leverages = np.minimum(information * weights * spread, MAX_LEVERAGE)
    coefficients = solution[1:] / units
    ranges = np.array([features.min(axis=0), features.max(axis=0)])
    model = ScaleModel(float(solution[0] - centres @ coefficients), coefficients, ranges, degrees)
    return model, design @ solution - spread * scores / (1 - leverages)


def estimate_group_variances(
    solution: np.ndarray, covariance: np.ndarray, prior: np.ndarray, group_indices: np.ndarray
) -> np.ndarray:
    """Return MacKay's update of each group's variance, given the posterior under `prior`.

    The constants are a weak hyperprior at a variance of 0.001, for a group that has no data.
    """
    determined_counts = np.bincount(group_indices, 1 - covariance.diagonal() / prior)
    variances = (np.bincount(group_indices, solution**2) + 1e-4) / (determined_counts + 0.1)
    limited: np.ndarray = np.minimum(variances, MAX_GROUP_VARIANCE)
    return limited


def compute_student_logpdf(values: np.ndarray, degrees: float) -> np.ndarray:
    """Return the log density of the standard Student-t distribution."""
    constant = special.betaln(0.5, degrees / 2) + np.log(degrees) / 2
    return np.asarray(-(degrees + 1) * np.log(np.hypot(1, values / degrees**0.5)) - constant)


def _fit_degrees(standardized: np.ndarray, weights: np.ndarray) -> float:
    result = optimize.minimize_scalar(
        lambda log_degrees: -weights @ compute_student_logpdf(standardized, np.exp(log_degrees)),
        bounds=np.log(DEGREES_RANGE),
        options={"xatol": 0.02},
    )
    return float(np.exp(result.x))


def _average_neighbours(values: np.ndarray) -> np.ndarray:
    return np.column_stack([values[:, :count].mean(axis=1) for count in NEIGHBOUR_COUNTS])
