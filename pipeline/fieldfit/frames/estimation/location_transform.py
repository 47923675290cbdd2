"""The transform of a y axis with measurement errors, which may follow x only by a shift.

A blur is a convolution on the lattice only where y is mapped linearly, with one slope at every x.
"""

from dataclasses import replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform, LocationScale
from fieldfit.frames.cdf_transform import CdfTransform
from fieldfit.frames.estimation.tail_transform import MIN_HALF_RANGE, choose_tail_masses
from fieldfit.observations import Rows
from fieldfit_kernels.backend import namespace


def keep_location_only(
    transform: AxisTransform, held_out: LocationScale, rows: Rows
) -> tuple[AxisTransform, LocationScale]:
    """Give a regressed, unbounded last axis a constant scale, and a base density that is flat.

    `held_out` holds its location and log scale at `rows`. Returns both, changed.
    """
    xp, table = namespace(rows.weights), transform.location_scale
    assert table is not None and transform.cdf is not None
    row_counts = rows.weights.sum(axis=1)
    scale = xp.exp((held_out.log_scale * rows.weights).sum(axis=1) / row_counts)
    residuals = transform.standardize(rows.values[-1])[0] - held_out.location
    half_steps = transform.step / transform.unit / 2
    low = xp.where(rows.weights > 0, residuals, np.inf).min(axis=1) - half_steps
    high = xp.where(rows.weights > 0, residuals, -np.inf).max(axis=1) + half_steps
    if rows.sides is not None:  # the old knots span the imputed values
        low = xp.minimum(low, transform.cdf.knots[:, 0] * scale)
        high = xp.maximum(high, transform.cdf.knots[:, -1] * scale)
    min_half_range = MIN_HALF_RANGE * scale
    knots = xp.stack([xp.minimum(low, -min_half_range), xp.maximum(high, min_half_range)], axis=1)
    masses = choose_tail_masses(row_counts)
    cdf = CdfTransform(knots, xp.ones(knots.shape), masses, masses)
    table = xp.stack([table[..., 0], xp.zeros(table.shape[:-1])], axis=-1)
    held_out = LocationScale(held_out.location, xp.zeros(residuals.shape))
    return replace(transform, cdf=cdf, location_scale=table), held_out
