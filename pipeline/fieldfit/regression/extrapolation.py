"""Widening for rows that are farther from the training rows than those are from each other.

Where rows come in clusters, as the hours of a week's weather do, a row that is left out alone is
predicted from its cluster, and says nothing of the error in another week. Rows in *gaps* do.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from fieldfit.regression.process.prediction import NEIGHBOUR_COUNTS, Prediction
from fieldfit.regression.scale import compute_student_logpdf

THRESHOLD_LEVEL = 0.9
"""Widening starts at this quantile of the isolation of the training rows."""
MAX_SLOPE, SLOPE_DEVIATION = 3.0, 0.5
"""The limit of the slope, and the deviation of its prior, which decides if no gap is isolated."""


@dataclass(frozen=True)
class Extrapolation:
    """A term of the log scale that is linear in the isolation, from `threshold` up to `limit`."""

    threshold: float
    limit: float
    slope: float

    def predict(self, isolation: np.ndarray) -> np.ndarray:
        """Return the term for each row."""
        return np.asarray(
            self.slope * (isolation.clip(self.threshold, self.limit) - self.threshold)
        )


def measure_isolation(prediction: Prediction) -> np.ndarray:
    """Return the log ratio of each row's predictive deviation to that of its nearest neighbours."""
    nearest = prediction.neighbour_deviations[:, : NEIGHBOUR_COUNTS[0]]
    return np.asarray(np.log(prediction.deviation) - np.log(nearest).mean(axis=1))


def fit_extrapolation(
    training_isolation: np.ndarray,
    isolation: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    degrees: float,
) -> Extrapolation:
    """Fit the standardised `residuals` of rows in gaps, which have this `isolation`."""
    threshold = float(np.quantile(training_isolation, THRESHOLD_LEVEL))
    limit = max(threshold, float(isolation.max()))

    def compute_energy(slope: float) -> float:
        terms = Extrapolation(threshold, limit, slope).predict(isolation)
        log_densities = compute_student_logpdf(residuals * np.exp(-terms), degrees) - terms
        return float((slope / SLOPE_DEVIATION) ** 2 / 2 - weights @ log_densities)

    result = optimize.minimize_scalar(
        compute_energy, bounds=(0, MAX_SLOPE), options={"xatol": 1e-3}
    )
    return Extrapolation(threshold, limit, float(result.x))
