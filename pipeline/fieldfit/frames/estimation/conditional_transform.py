"""The transform of a y axis whose location and scale depend on the earlier axes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform, LocationScale
from fieldfit.frames.batching import select_transforms
from fieldfit.frames.estimation.censored_regression import impute_conditional_values
from fieldfit.frames.estimation.location_scale import fit_location_scale
from fieldfit.frames.estimation.predictors import Predictors
from fieldfit.frames.estimation.standardization import standardize_marginal
from fieldfit.frames.estimation.student_t import fit_student_t
from fieldfit.frames.estimation.tail_transform import fit_residual_tail_transform
from fieldfit.observations import Marginal, Rows
from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.backend import Array, namespace

MIN_STANDARDIZED_SCALE = 1e-12
"""Keeps the overall scale of a standardised column positive."""
MIN_LOCAL_SCALE = 2e-3
"""The minimum local scale, as a fraction of the overall one. It is about the precision to which a
table interpolates a smooth location."""
CLIPPING_LEVELS = (0.02, 0.98)
"""The regression clips values to the range of these quantiles, extended by its length each way."""


def fit_conditional_transforms(
    transform: AxisTransform, predictors: Predictors, rows: Rows, marginal: Marginal
) -> Iterator[tuple[np.ndarray, AxisTransform, LocationScale]]:
    """Add a location-scale table and a base density to the standardisation `transform`.

    `transform` and `marginal` belong to axis `predictors.ndim` of `rows`.

    Yields
    ------
    members
        The members whose tables have one size.
    transform
        Their transform.
    held_out
        Their location and log scale at each row, predicted from the other rows.
    """
    xp, axis = namespace(rows.weights), predictors.ndim
    standardized = standardize_marginal(transform, marginal)
    median = marginal.compute_quantiles([0.5])[:, 0]
    typical_slope = xp.exp(transform.standardize(median)[1])
    min_scale = xp.maximum(transform.step * typical_slope / 2, MIN_STANDARDIZED_SCALE)
    start = standardized.compute_median_and_spread()
    location, scale = fit_student_t(standardized.values, standardized.masses, start, min_scale)

    values = transform.standardize(rows.values[axis])[0]
    if rows.sides is not None:
        values = impute_conditional_values(predictors, values, rows)
        unbounded = replace(transform, low=-np.inf, high=np.inf)
        imputed = xp.where(rows.sides == 0, rows.values[axis], unbounded.inverse(values, None))
        rows = replace(rows, values=(*rows.values[:axis], imputed))
    low, high = standardized.compute_quantiles(CLIPPING_LEVELS).T[..., None]
    clipped = xp.minimum(xp.maximum(values, 2 * low - high), 2 * high - low)
    scores = (clipped - location[:, None]) / scale[:, None]
    min_local_scales = xp.maximum(min_scale / scale, MIN_LOCAL_SCALE)
    for fit in fit_location_scale(predictors, scores, min_local_scales):
        index, fit_rows = xp.asarray(fit.members), rows.select_members(fit.members)
        held_out = _rescale(fit.held_out, location[index], scale[index])
        table = LocationScale(*xp.moveaxis(fit.table, -1, 0))
        table = xp.stack(list(_rescale(table, location[index], scale[index])), axis=-1)

        # If y is all but a function of the predictors, the table limits the precision. A step of
        # that size keeps the field from claiming more.
        precision = MIN_LOCAL_SCALE * scale[index]
        is_row = fit_rows.weights > 0
        is_exact = is_row & (abs(values[index] - held_out.location) < precision[:, None] / 2)
        is_deterministic = 2 * is_exact.sum(axis=1) > is_row.sum(axis=1)
        min_step = xp.where(is_deterministic, 2 * precision / typical_slope[index], 0.0)

        fitted = select_transforms(transform, index)
        fitted = replace(fitted, location_scale=table, step=xp.maximum(fitted.step, min_step))
        yield fit.members, fit_residual_tail_transform(fitted, fit_rows, axis, held_out), held_out


def _rescale(relative: LocationScale, location: Array, scale: Array) -> LocationScale:
    """Undo the standardisation by `location` and `scale`, both of shape (member,)."""
    ndim = relative.location.ndim - 1
    location, scale = append_axes(location, ndim), append_axes(scale, ndim)
    return LocationScale(
        location + scale * relative.location, namespace(scale).log(scale) + relative.log_scale
    )
