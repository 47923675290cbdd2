"""The transform of an x axis that spreads uneven rows more evenly over the cells."""

from dataclasses import replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.cdf_transform import CdfTransform, align_members
from fieldfit.frames.estimation.knots import create_even_levels, sort_distinct
from fieldfit.observations import Marginal
from fieldfit.observations.padding import pad_rows, take_rows
from fieldfit_kernels.backend import Array, namespace, to_host

MIN_INTERVAL_COUNT, MAX_INTERVAL_COUNT = 4, 24
"""n rows are cut into √n / 2 intervals of equal weight, within these limits. More intervals would
put sampling noise into the transform."""
MIN_LENGTH_RATIO, MAX_LENGTH_RATIO = 0.5, 2.5
"""Limits on an interval's length on the unit box, relative to the median interval's. An empty gap
then takes few cells, and a clump cannot take them all."""
MIN_DISPLACEMENT = 0.1
"""The axis stays linear unless some knot moves by this fraction of it."""


def fit_rank_transform(box: AxisTransform, marginal: Marginal) -> tuple[AxisTransform, np.ndarray]:
    """Move the linear transform `box` halfway to the ranks of `marginal`.

    Returns
    -------
    transform
        Equivalent to `box` for the members whose rows are already even.
    is_changed
        (member,), on the host.
    """
    xp = namespace(marginal.values)
    interval_counts = xp.sqrt(marginal.masses.sum(axis=1)) / 2
    interval_counts = interval_counts.clip(MIN_INTERVAL_COUNT, MAX_INTERVAL_COUNT).astype(int)
    levels = create_even_levels(interval_counts)
    quantiles = marginal.compute_quantiles(levels)
    start, unit = align_members(box.origin, levels), align_members(box.unit, levels)
    end = xp.maximum(start + unit, marginal.values[:, -1:])
    knots = xp.minimum(xp.maximum(quantiles, start), end)
    knots = xp.where(levels == 0, start, xp.where(levels == 1, end, knots))
    # With the origin at a distant outlier, the other rows would lose their significant digits.
    origin = _get_sorted_median(quantiles, interval_counts[:, None] + 1)
    knots = sort_distinct((knots - origin) / unit)
    density = _compute_density(knots)

    displacement = abs(CdfTransform(knots, density).forward(knots)[0] - (knots - knots[:, :1]))
    is_changed = displacement.max(axis=1, keepdims=True) > MIN_DISPLACEMENT
    is_changed_on_host = to_host(is_changed[:, 0])
    if not is_changed_on_host.any():
        return box, is_changed_on_host
    identity_knots = xp.minimum(xp.arange(knots.shape[1]), 1.0)
    cdf = CdfTransform(
        xp.where(is_changed, knots, identity_knots), xp.where(is_changed, density, 1.0)
    )
    origin = xp.where(is_changed, origin, start)[:, 0]
    return replace(box, origin=origin, cdf=cdf), is_changed_on_host


def _compute_density(knots: Array) -> Array:
    """Return the density at `knots` under which an interval's mass is the root of its width."""
    xp = namespace(knots)
    widths = pad_rows(xp.diff(knots), 1, 1)
    left, right = widths[:, :-1], widths[:, 1:]
    spacing = xp.where((left > 0) & (right > 0), (left + right) / 2, left + right)
    knot_counts = (spacing > 0).sum(axis=1, keepdims=True)
    median = _get_sorted_median(xp.sort(xp.where(spacing > 0, spacing, np.inf)), knot_counts)
    spacing = take_rows(spacing, xp.minimum(xp.arange(knots.shape[1]), knot_counts - 1))
    return xp.sqrt(spacing / median).clip(MIN_LENGTH_RATIO, MAX_LENGTH_RATIO) / spacing


def _get_sorted_median(ascending: Array, counts: Array) -> Array:
    """Return the median of the first `counts`, (member, 1), entries of `ascending`."""
    return (take_rows(ascending, (counts - 1) // 2) + take_rows(ascending, counts // 2)) / 2
