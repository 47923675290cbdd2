"""The base density of an adaptive y axis: a plateau over the rows, and power-law tails.

The plateau is flat in asinh(value / core width), so the axis is linear in the core and logarithmic
further out. It falls away past the bulk of the rows, so that outliers take few cells.
"""

from dataclasses import replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform, LocationScale
from fieldfit.frames.cdf_transform import CdfTransform, align_members
from fieldfit.frames.estimation.knots import create_knot_levels
from fieldfit.frames.estimation.standardization import standardize_marginal
from fieldfit.frames.estimation.tail_shape import add_tail_model, fit_tail_model
from fieldfit.observations import Marginal, Rows, compute_marginal
from fieldfit_kernels.backend import TINY, Array, namespace

MIN_TAIL_MASS, MAX_TAIL_MASS = 0.08, 0.38
"""The fraction of an axis that a tail takes. The minimum has enough cells to bend the tail, and
loses few to the core."""
TAIL_ROW_COUNT = 1.5
"""A new row is beyond the greatest of n with probability 1 / (n + 1). The field learns from the
empty tail and lowers its mass, so the base density starts from this multiple of that."""
MAX_CORE_WIDTH = 4
"""The core is 1 scale wide for heavy tails, and up to this many for Gaussian ones."""
SHAPE_LEVELS = (0.025, 0.16, 0.84, 0.975)
GAUSSIAN_RANGE_RATIO = 1.96
"""The ratio of the outer range of `SHAPE_LEVELS` to the inner one, for a Gaussian."""
OUTLIER_ROW_COUNT, MAX_OUTLIER_FRACTION = 2.5, 0.05
"""This many rows at each end, or this fraction if it is less, do not extend the plateau."""
PLATEAU_MARGIN = 0.5
"""How far the plateau extends past the other rows, in asinh units."""
MIN_HALF_RANGE = 0.1
"""The knots cover at least this many scales on each side of the location."""
OUTLIER_DENSITY_RATIO = 0.08
"""The base density is below this fraction of its plateau only at a distant outlier."""


def choose_tail_masses(row_counts: Array) -> Array:
    """Return the base density's mass in each tail, for members with `row_counts` rows."""
    return (TAIL_ROW_COUNT / (row_counts + 1)).clip(MIN_TAIL_MASS, MAX_TAIL_MASS)


def fit_tail_transform(transform: AxisTransform, marginal: Marginal) -> AxisTransform:
    """Add a base density to a standardisation that has no location-scale table.

    The knots extend to a finite bound, and that side has no tail.
    """
    xp, half_step = namespace(marginal.values), transform.step / 2
    has_tails = bool(np.isinf(transform.low)), bool(np.isinf(transform.high))
    low = marginal.values[:, 0] - half_step if has_tails[0] else xp.full(1, transform.low)
    high = marginal.values[:, -1] + half_step if has_tails[1] else xp.full(1, transform.high)
    ends = transform.standardize(low)[0], transform.standardize(high)[0]
    is_logarithmic = xp.zeros(len(marginal.values), bool)
    if transform.log_span:
        is_logarithmic = transform.log_span[0] != transform.log_span[1]
    cdf = _fit_cdf(standardize_marginal(transform, marginal), ends, has_tails, is_logarithmic)
    return replace(transform, cdf=cdf)


def fit_residual_tail_transform(
    transform: AxisTransform, rows: Rows, axis: int, location_scale: LocationScale
) -> AxisTransform:
    """Add a base density for the residuals of `rows` on `axis` from `location_scale`."""
    xp, values, is_row = namespace(rows.weights), rows.values[axis], rows.weights > 0
    half_step = align_members(transform.step, values) / 2
    starts, residuals, ends = (
        transform.forward(values + sign * half_step, location_scale)[0] for sign in (-1, 0, 1)
    )
    low = xp.where(is_row, starts, np.inf).min(axis=1)
    high = xp.where(is_row, ends, -np.inf).max(axis=1)
    marginal = compute_marginal(residuals, rows.weights)
    cdf = _fit_cdf(marginal, (low, high), (True, True), xp.zeros(len(values), bool))
    # A bound truncates the base density, so the outermost cells on its side hold rows, not a tail.
    model, is_unbounded = fit_tail_model(marginal), np.isinf([transform.low, transform.high])
    model = model._replace(row_count=model.row_count * xp.asarray(is_unbounded))
    return add_tail_model(replace(transform, cdf=cdf), model)


def _fit_cdf(
    marginal: Marginal, ends: tuple[Array, Array], has_tails: tuple[bool, bool], is_flat: Array
) -> CdfTransform:
    """Return a CDF with knots between `ends`, for the standardised values of `marginal`.

    Where `is_flat`, the values are logarithms already, and the plateau is flat in the values.
    """
    xp, is_flat = namespace(marginal.values), is_flat[:, None]
    row_counts = marginal.masses.sum(axis=1)
    outlier_fraction = xp.minimum(OUTLIER_ROW_COUNT / row_counts[:, None], MAX_OUTLIER_FRACTION)
    bulk = marginal.compute_quantiles(xp.hstack([outlier_fraction, 1 - outlier_fraction]))
    core_width = _compute_core_width(marginal)[:, None]

    def to_plateau_scale(values: Array) -> Array:
        return xp.where(is_flat, values, xp.arcsinh(values / core_width))

    low, high = ends[0][:, None], ends[1][:, None]
    low = to_plateau_scale(xp.where(is_flat, low, xp.minimum(low, -MIN_HALF_RANGE)))
    high = to_plateau_scale(xp.where(is_flat, high, xp.maximum(high, MIN_HALF_RANGE)))
    levels = create_knot_levels((high - low)[:, 0])
    points = xp.where(levels == 1, high, low + (high - low) * levels)
    bulk = to_plateau_scale(bulk)
    distance = xp.maximum(bulk[:, :1] - points, points - bulk[:, 1:]) - PLATEAU_MARGIN
    density = 1 / (1 + xp.maximum(distance, 0) ** 2)

    below, above = (
        choose_tail_masses(row_counts) * _compute_tail_factor(density[:, end]) if has_tail else 0.0
        for end, has_tail in zip((0, -1), has_tails, strict=True)
    )
    curved = xp.where(is_flat, 0.0, points)
    knots = xp.where(is_flat, points, core_width * xp.sinh(curved))
    return CdfTransform(knots, density / xp.cosh(curved), below, above)


def _compute_core_width(marginal: Marginal) -> Array:
    outer_low, inner_low, inner_high, outer_high = marginal.compute_quantiles(SHAPE_LEVELS).T
    gaussian_range = GAUSSIAN_RANGE_RATIO * (inner_high - inner_low)
    with np.errstate(over="ignore"):
        excess_range = (outer_high - outer_low) / (gaussian_range + TINY) - 1
        return (2 * excess_range).clip(MAX_CORE_WIDTH**-2, 1) ** -0.5


def _compute_tail_factor(end_density: Array) -> Array:
    """Return the factor on a tail's mass, given the density at its knot relative to the plateau.

    A tail's length is proportional to its mass / `end_density`. The mass is reduced where
    `end_density` is below `OUTLIER_DENSITY_RATIO`, so that the length stays bounded.
    """
    factor = namespace(end_density).maximum((end_density / OUTLIER_DENSITY_RATIO) ** 4, end_density)
    return factor.clip(0, 1)
