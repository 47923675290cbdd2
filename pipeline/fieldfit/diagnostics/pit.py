"""The probability integral transform (PIT) of rows, which is uniform under their distribution.

A row on an atom or a rounding step, or a censored one, spans an interval of PIT values, and is
spread over it (Czado, Gneiting and Held, 2009). A row with an error meets the blurred distribution.
"""

from dataclasses import replace

import numpy as np

from fieldfit.distributions.base import RowDistribution
from fieldfit.distributions.queries import compute_cdf, compute_logpdf, draw_samples
from fieldfit.distributions.recorded import iter_recorded_distributions
from fieldfit.observations import Rows
from fieldfit.regression.distribution import RegressionDistribution

MAX_EXPANDED_ROWS = 100_000
"""Counts are expanded to about this many rows at most, which bounds the time for an image."""
MIN_INTERVAL_WIDTH = 1e-12
"""The width given to the PIT of an exact value, so that one formula serves all rows."""
WRAP_TOLERANCE = 1e-9
"""A periodic CDF that falls by more than this rounding error has wrapped around."""


def compute_pit_histogram(
    distribution: RowDistribution,
    rows: Rows,
    bin_count: int,
    is_categorical: bool = False,
    log_exposure: np.ndarray | None = None,
) -> tuple[np.ndarray, float]:
    """Return the share of `rows` in each of `bin_count` equal bins, and their effective count."""
    rows = rows if distribution.y_ndim == 1 else _expand_counts(rows)
    lower, upper = np.empty((2, len(rows)))
    for indices, recorded in iter_recorded_distributions(distribution, rows, log_exposure):
        if isinstance(recorded, RegressionDistribution) and is_categorical:
            lower[indices], upper[indices] = _rank_categories(recorded, rows[indices])
        elif recorded.y_ndim == 1:
            lower[indices], upper[indices] = _compute_cdf_intervals(recorded, rows[indices])
        else:
            ranks = _rank_densities(recorded, rows[indices], bin_count - 1)
            lower[indices], upper[indices] = ranks / bin_count, (ranks + 1) / bin_count
    lower = lower.clip(0, 1 - MIN_INTERVAL_WIDTH)
    width = np.maximum(upper - lower, MIN_INTERVAL_WIDTH)
    cumulative = [
        rows.weights @ (((edge - lower) / width).clip(0, 1) + (upper - 1).clip(0, edge) / width)
        for edge in np.linspace(0, 1, bin_count + 1)
    ]
    effective_count = rows.weights.sum() ** 2 / (rows.weights**2 / rows.counts).sum()
    return np.diff(cumulative) / cumulative[-1], float(effective_count)


def _compute_cdf_intervals(
    distribution: RowDistribution, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """Return the CDF at both ends of each row's recording step. A wrapped end is above 1."""
    *x, y = rows.values
    half_step = distribution.recording_steps[-1] / 2
    upper = compute_cdf(distribution, [*x, y + half_step])
    lower = compute_cdf(distribution, [*x, y - half_step]) if half_step else upper
    if distribution.is_periodic[-1]:
        upper = upper + (upper < lower - WRAP_TOLERANCE)
    if rows.sides is not None:
        limit = (lower + upper) / 2
        lower = np.select([rows.sides < 0, rows.sides > 0], [0, limit], lower)
        upper = np.select([rows.sides < 0, rows.sides > 0], [limit, 1], upper)
    return lower, upper


def _rank_categories(
    distribution: RegressionDistribution, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of the categories more probable than each row's, and at least as."""
    *x, y = rows.values
    shares = distribution.compute_class_shares(x)
    own = (shares * (y[:, None] == distribution.response.atom_values)).sum(axis=1, keepdims=True)
    return (shares * (shares > own)).sum(axis=1), (shares * (shares >= own)).sum(axis=1)


def _expand_counts(rows: Rows) -> Rows:
    """Repeat `rows` by their counts, so that each observation gets its own random rank."""
    repeats = np.ceil(rows.counts * min(1, MAX_EXPANDED_ROWS / rows.counts.sum())).astype(int)
    repeated = rows.replace_weights(rows.weights / repeats)[np.arange(len(rows)).repeat(repeats)]
    return replace(repeated, counts=repeated.counts.clip(max=1))


def _rank_densities(distribution: RowDistribution, rows: Rows, sample_count: int) -> np.ndarray:
    """Count how many of `sample_count` samples at each row's x have a higher density than it."""
    rng, row_count = np.random.default_rng(0), len(rows)
    x = list(rows.values[: distribution.x_ndim])
    jittered = [
        values + step * rng.uniform(-0.5, 0.5, row_count)
        for values, step in zip(rows.values, distribution.recording_steps, strict=True)
    ]
    log_density = compute_logpdf(distribution, x + jittered[len(x) :])
    ranks, tie_breakers = np.zeros(row_count), rng.random(row_count)
    for _ in range(sample_count):
        samples = draw_samples(distribution, x, 1 if x else row_count, rng).reshape(row_count, -1)
        excess = compute_logpdf(distribution, [*x, *samples.T]) - log_density
        ranks += np.where(excess == 0, rng.random(row_count) > tie_breakers, excess > 0)
    return ranks
