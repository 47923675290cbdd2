"""The two standardisations of a y axis: linear, and logarithmic for skewed values."""

from dataclasses import replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.cdf_transform import align_members
from fieldfit.frames.estimation.student_t import fit_student_t
from fieldfit.observations import Marginal
from fieldfit.observations.padding import take_rows
from fieldfit_kernels.backend import Array, namespace, to_host

MIN_RELATIVE_SCALE = 1e-12
"""Keeps a scale positive, as a fraction of the smallest gap between distinct values."""
QUANTILE_COUNT = 128
"""The origin of the logarithm is fitted to this many quantiles, whatever the number of rows."""
SKEW_QUANTILE_INDEX = 6
"""The quantiles this far from each end (5% and 95%) decide which tail is the long one."""
OFFSET_RATIOS = 2.0 ** np.arange(-12, 3)
"""The distances from the short tail's end to the origin that are tried, as multiples of that end's
distance from the median."""
UNITS_PER_OFFSET = 3
"""asinh is within 2% of a logarithm from this argument on, so it is that for all the rows."""
MIN_LOG_LIKELIHOOD_GAIN = 0.01
"""The nats per row by which a logarithm must beat the linear scale to become a candidate."""
LOG_OFFSET_FACTOR = 8
"""The maximum-likelihood origin is too close to the rows for new ones, so it is moved this many
times further out."""
EDGE_RANK = 2
"""The gap from the extreme value to the value of this rank is the resolution of the short end.
Where the density diverges there, it sets the offset, which may be far below `OFFSET_RATIOS`."""
MAX_SINGULAR_OFFSET_RATIO = 0.01
"""The density counts as divergent if that offset is this much less than the smallest one tried."""
MIN_RELATIVE_OFFSET = 1e-140
"""As a fraction of the range, so that the squares of scaled values do not overflow."""


def fit_linear_standardization(box: AxisTransform, marginal: Marginal) -> AxisTransform:
    """Return `box` with no CDF, and with the robust location and scale of `marginal`."""
    xp, gaps = namespace(marginal.values), namespace(marginal.values).diff(marginal.values)
    min_gap = xp.where(gaps > 0, gaps, np.inf).min(axis=1)
    min_scale = xp.maximum(box.step / 2, MIN_RELATIVE_SCALE * min_gap)
    start = marginal.compute_median_and_spread()
    location, scale = fit_student_t(marginal.values, marginal.masses, start, min_scale)
    return replace(box, origin=location, unit=scale, cdf=None)


def fit_log_standardization(
    linear: AxisTransform, marginal: Marginal
) -> tuple[AxisTransform, np.ndarray]:
    """Fit a logarithmic scale. Its origin is fitted, so that a shift of the data changes nothing.

    Returns
    -------
    transform
        It is meaningful only for the skewed members.
    is_skewed
        (member,), on the host: whether the logarithm fits better than `linear`.
    """
    xp = namespace(marginal.values)
    quantiles = marginal.compute_quantiles((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)
    median = quantiles[:, QUANTILE_COUNT // 2]
    midrange = (quantiles[:, SKEW_QUANTILE_INDEX] + quantiles[:, -1 - SKEW_QUANTILE_INDEX]) / 2
    sign = xp.where(midrange > median, 1.0, -1.0)
    short_end = xp.where(sign > 0, quantiles[:, 0], quantiles[:, -1])
    has_width = short_end != median
    half_width = xp.where(has_width, abs(median - short_end), 1.0)

    offsets = half_width[:, None] * xp.asarray(OFFSET_RATIOS)
    offsets += align_members(linear.step, offsets) / 2
    # The likelihood grows without limit as the origin nears the extreme row, and with few rows that
    # would win. So the origin stays further away than the next rows are.
    extreme, edge_gap = _measure_edge(marginal, sign)
    min_offset = xp.minimum(edge_gap, half_width) / LOG_OFFSET_FACTOR
    offsets = xp.maximum(offsets, xp.where(extreme == short_end, min_offset, 0.0)[:, None])
    gains = _compute_log_likelihood_gains(sign[:, None] * (quantiles - short_end[:, None]), offsets)
    offset = LOG_OFFSET_FACTOR * take_rows(offsets, gains.argmax(axis=1)[:, None])[:, 0]

    # Move the origin past the rows beyond the last quantile, unless the furthest is an outlier.
    minimum, maximum = marginal.values[:, 0], marginal.values[:, -1]
    overshoot = xp.where(sign > 0, short_end - minimum, maximum - short_end)
    offset += xp.where(overshoot < half_width, 2 * overshoot, 0.0)
    origin = short_end - sign * offset
    edge_offset = LOG_OFFSET_FACTOR * (edge_gap + linear.step / 2)
    edge_offset = xp.maximum(edge_offset, MIN_RELATIVE_OFFSET * (maximum - minimum))
    edge_origin = extreme - sign * edge_offset
    is_singular = gains.argmax(axis=1) == 0
    is_singular &= edge_offset < MAX_SINGULAR_OFFSET_RATIO * sign * (extreme - origin)
    origin = xp.where(is_singular, edge_origin, origin)
    unit = xp.where(is_singular, edge_offset, offset) / UNITS_PER_OFFSET
    log_span = (minimum - origin) / unit, (maximum - origin) / unit
    is_skewed = has_width & (gains.max(axis=1) >= MIN_LOG_LIKELIHOOD_GAIN)
    return replace(linear, origin=origin, unit=unit, log_span=log_span), to_host(is_skewed)


def choose_standardization(
    linear: AxisTransform, logarithmic: AxisTransform, is_logarithmic: Array
) -> AxisTransform:
    """Return `logarithmic` for the members where `is_logarithmic`, and `linear` for the others."""
    assert logarithmic.log_span is not None
    xp = namespace(is_logarithmic)
    start, end = (xp.where(is_logarithmic, end, 0.0) for end in logarithmic.log_span)
    return replace(
        linear,
        origin=xp.where(is_logarithmic, logarithmic.origin, linear.origin),
        unit=xp.where(is_logarithmic, logarithmic.unit, linear.unit),
        log_span=(start, end),
    )


def standardize_marginal(transform: AxisTransform, marginal: Marginal) -> Marginal:
    """Return the marginal of the standardised values, which are already in order."""
    return Marginal(transform.standardize(marginal.values)[0], marginal.masses)


def _measure_edge(marginal: Marginal, sign: Array) -> tuple[Array, Array]:
    """Return the minimum (the maximum if `sign` is −1), and its gap to the value of `EDGE_RANK`."""
    xp, last = namespace(sign), marginal.sizes[:, None] - 1
    ranks = xp.minimum(xp.asarray([0, EDGE_RANK]), last)
    extreme, inner = take_rows(marginal.values, xp.where(sign[:, None] > 0, ranks, last - ranks)).T
    return extreme, abs(inner - extreme)


def _compute_log_likelihood_gains(distances: Array, offsets: Array) -> Array:
    """Return, for each of `offsets`, how much better a Laplace distribution fits asinh values.

    `distances`, (member, quantile), are measured from the short tail's end towards the long tail.
    """
    xp, middle = namespace(distances), slice(QUANTILE_COUNT // 2, QUANTILE_COUNT // 2 + 1)
    units = offsets / UNITS_PER_OFFSET
    scaled = distances[:, None] / units[..., None] + UNITS_PER_OFFSET
    logs = xp.arcsinh(scaled)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_jacobian = -xp.log(xp.hypot(1.0, scaled)).mean(axis=-1) - xp.log(units)
        log_deviation = xp.log(abs(logs - logs[..., middle]).mean(axis=-1))
        linear_deviation = abs(distances - distances[:, middle]).mean(axis=-1, keepdims=True)
        return log_jacobian - log_deviation + xp.log(linear_deviation)
