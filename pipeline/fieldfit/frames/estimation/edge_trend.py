"""Fits an `Extrapolation`: a straight line through the rows near each end of each x."""

from collections.abc import Sequence

import numpy as np

from fieldfit.frames.extrapolation import Extrapolation
from fieldfit.observations import Marginal, PreparedBatch, compute_median_and_spread
from fieldfit.observations.padding import take_rows
from fieldfit_kernels.arrays.batch import dot
from fieldfit_kernels.backend import TINY, Array, namespace

LINE_FRACTION, CORE_FRACTION, MIN_WINDOW_ROWS = 0.2, 0.03, 10
"""The rows that give the slope are enough to average the noise. The core takes fewer, since a core
wider than the density at the edge would move that density rather than stretch it."""
CLIPPING_LEVELS = (0.02, 0.98)
"""y is clipped to the range of these quantiles, extended by its length each way."""
GROWTH_PER_RANGE = 0.5
"""For each range of x far past an edge, both ends of the core move by this many spreads of y, even
without a trend. It allows for one that bends."""


def fit_extrapolation(
    batch: PreparedBatch, axis: int, is_periodic: Sequence[bool]
) -> Extrapolation:
    """Fit the y on `axis` for all members. `is_periodic` has an entry for each x."""
    rows, marginal = batch.sketch, batch.marginals[axis]
    xp, (median, spread) = namespace(rows.weights), marginal.compute_median_and_spread()
    low, high = marginal.compute_quantiles(CLIPPING_LEVELS).T[..., None]
    y = xp.minimum(xp.maximum(rows.values[axis], 2 * low - high), 2 * high - low) - median[:, None]
    min_spread = spread / xp.maximum(rows.weights.sum(axis=1), 1)
    model = Extrapolation(*xp.zeros((len(Extrapolation._fields), len(batch), len(is_periodic), 2)))
    for x_axis in np.flatnonzero(np.logical_not(is_periodic)).tolist():
        edges = model.edge[:, x_axis] = xp.asarray(batch.ranges[:, x_axis])
        line_thresholds, core_thresholds = (
            _find_window_thresholds(batch.marginals[x_axis], fraction)
            for fraction in (LINE_FRACTION, CORE_FRACTION)
        )
        width = edges[:, 1] - edges[:, 0]
        width = xp.where(width > 0, width, np.inf)
        for side, sign in enumerate((-1, 1)):
            x, entry = rows.values[x_axis], (slice(None), x_axis, side)
            line_weights, core_weights = (
                rows.weights * (sign * (x - thresholds[:, side, None]) >= 0)
                for thresholds in (line_thresholds, core_thresholds)
            )
            distances = sign * (x - edges[:, side, None]) / width[:, None]
            slope, slope_error = _fit_slope(distances, y, line_weights)
            centre, deviation = compute_median_and_spread(
                y - slope[:, None] * distances, core_weights
            )
            model.trend[entry] = slope / width
            model.growth[entry] = xp.hypot(slope_error, GROWTH_PER_RANGE * spread) / width
            model.centre[entry] = median + centre
            model.spread[entry] = xp.maximum(deviation, min_spread)
    return model


def _find_window_thresholds(marginal: Marginal, min_fraction: float) -> Array:
    """Return the inner ends of the two windows, (member, 2). Each has at least two distinct x."""
    xp = namespace(marginal.values)
    fraction = (MIN_WINDOW_ROWS / marginal.masses.sum(axis=1)).clip(min_fraction, 1)
    lower, upper = marginal.compute_quantiles(xp.stack([fraction, 1 - fraction], axis=1)).T
    last = marginal.sizes - 1
    inner = take_rows(marginal.values, xp.stack([xp.minimum(last, 1), xp.maximum(last - 1, 0)], 1))
    return xp.stack([xp.maximum(lower, inner[:, 0]), xp.minimum(upper, inner[:, 1])], axis=1)


def _fit_slope(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Return the least-squares slope and its standard error."""
    xp, total = namespace(x), weights.sum(axis=1)
    x_mean, y_mean = dot(weights, x, 1) / total, dot(weights, y, 1) / total
    x, y = x - x_mean[:, None], y - y_mean[:, None]
    x_squares = dot(weights, x**2, 1)
    x_squares = xp.where(x_squares > TINY, x_squares, np.inf)
    slope = dot(weights * x, y, 1) / x_squares
    deviation = xp.sqrt(dot(weights, (y - slope[:, None] * x) ** 2, 1) / total)
    return slope, deviation / xp.sqrt(x_squares)
