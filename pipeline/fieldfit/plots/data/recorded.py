"""What was recorded, under `censored` or `error`. It comes from the fit's own counts."""

from collections.abc import Sequence

import numpy as np

from fieldfit.distributions.lattice import LatticeDistribution
from fieldfit.distributions.queries import compute_logpdf
from fieldfit.distributions.recorded import blur_distribution
from fieldfit.fitting.result import FitResult

MAX_RECORDED_DOTS = 1500
"""These dots are drawn unasked, so they must leave the density visible."""


def get_counts_by_side(fit: FitResult) -> dict[int, np.ndarray]:
    """Return the counts of the observed rows (0), and of those below (−1) or above (1) a limit."""
    counts, limits = {0: fit.problem.counts}, fit.problem.observation.censored_counts
    if limits is not None:
        counts |= dict(zip((-1, 1), limits.sum(axis=0), strict=True))
    return counts


def sample_recorded_rows(fit: FitResult) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of shape (column, row), each at random within its cell, and their sides."""
    by_side, frame = get_counts_by_side(fit), fit.distribution.continuous.frame
    counts, rng = np.array(list(by_side.values())), np.random.default_rng(0)
    row_count = min(fit.row_count, MAX_RECORDED_DOTS)
    levels = (np.arange(row_count) + 0.5) * (counts.sum() / row_count)
    side_indices, *cells = np.unravel_index(np.searchsorted(counts.cumsum(), levels), counts.shape)
    pairs = zip(cells, counts.shape[1:], strict=True)
    positions = [(cell + rng.random(row_count)) / cell_count for cell, cell_count in pairs]
    x = [frame.transforms[axis].inverse(positions[axis], None) for axis in range(frame.x_ndim)]
    return np.array([*x, *frame.inverse(positions)]), np.array(list(by_side))[side_indices]


def evaluate_recorded_counts(fit: FitResult, mesh: Sequence[np.ndarray]) -> np.ndarray:
    """Return the counts of a `fit` without x, as a density at `mesh`."""
    counts, frame = fit.problem.counts, fit.distribution.continuous.frame
    return _evaluate_density(LatticeDistribution(frame, counts / counts.mean()), mesh)


def evaluate_blurred_fit(fit: FitResult, mesh: Sequence[np.ndarray]) -> np.ndarray:
    """Return the density at `mesh` that a `fit` without x predicts for rows with its errors."""
    observation, continuous = fit.problem.observation, fit.distribution.continuous
    assert observation.blur_widths is not None and observation.group_counts is not None
    totals = observation.group_counts.reshape(len(observation.blur_widths), -1).sum(axis=1)
    if observation.censored_counts is not None:
        totals = totals + observation.censored_counts.sum(axis=(1, 2))
    deviations = observation.blur_widths / continuous.frame.compute_central_slopes()
    densities = [_evaluate_density(blur_distribution(continuous, row), mesh) for row in deviations]
    return np.asarray(np.average(densities, axis=0, weights=totals))


def _evaluate_density(distribution: LatticeDistribution, mesh: Sequence[np.ndarray]) -> np.ndarray:
    log_density = compute_logpdf(distribution, [column.ravel() for column in mesh])
    return np.asarray(np.exp(log_density).reshape(mesh[0].shape))
