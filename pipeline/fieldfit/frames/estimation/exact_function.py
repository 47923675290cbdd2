"""A further transform for a y that is a smooth function of x with very little noise.

A table limits the precision of a location to about `MIN_LOCAL_SCALE`. So a polynomial takes the
function, and the usual regression is fitted to what remains.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform, LocationScale
from fieldfit.frames.batching import select_transforms
from fieldfit.frames.estimation.chebyshev import compute_median_error, count_terms, fit_polynomial
from fieldfit.frames.estimation.conditional_transform import (
    MIN_LOCAL_SCALE,
    fit_conditional_transforms,
)
from fieldfit.frames.estimation.predictors import Predictors
from fieldfit.frames.estimation.standardization import standardize_marginal
from fieldfit.frames.polynomial import Polynomial
from fieldfit.observations import Marginal, Rows, compute_marginal
from fieldfit_kernels.backend import Array, get_batch_bytes, is_on_host, namespace, to_host

MAX_TABLE_ERROR = 0.02
"""A polynomial is tried if most of the table's errors are below this fraction of y's spread."""
MAX_ERROR_RATIO = 0.7
"""It is kept if its median error is below this fraction of what the table can claim."""
MIN_RELATIVE_STEP = 1e-12
"""Of the spread. Below it the errors are those of rounding, which a step makes smooth."""
BYTES_PER_DESIGN_ENTRY = 64

type ConditionalTransforms = Iterator[tuple[np.ndarray, AxisTransform, LocationScale]]


def fit_table_and_polynomial_transforms(
    transform: AxisTransform, predictors: Predictors, rows: Rows, marginal: Marginal, x_ndim: int
) -> ConditionalTransforms:
    """Yield what `fit_conditional_transforms` does, and then the transforms with a polynomial."""
    xp = namespace(rows.weights)
    values, log_slopes = transform.standardize(rows.values[predictors.ndim])
    errors = xp.empty(values.shape)
    for members, fitted, held_out in fit_conditional_transforms(
        transform, predictors, rows, marginal
    ):
        yield members, fitted, held_out
        errors[xp.asarray(members)] = values[xp.asarray(members)] - held_out.location
    if rows.sides is not None:  # a censored row's value says nothing precise
        return
    spreads = standardize_marginal(transform, marginal).compute_median_and_spread()[1][:, None]
    signs = xp.where(abs(errors) < MAX_TABLE_ERROR * spreads, 1.0, -1.0)
    precise = np.flatnonzero(to_host((signs * rows.weights).sum(axis=1)) > 0)

    ndim, row_count = max(x_ndim, 1), values.shape[1]
    member_bytes = BYTES_PER_DESIGN_ENTRY * row_count * count_terms(np.array(row_count), ndim)
    slice_size = max(1, get_batch_bytes("cpu" if is_on_host(values) else "gpu") // member_bytes)
    for start in range(0, len(precise), slice_size):
        members = precise[start : start + slice_size]
        index, part = xp.asarray(members), rows.select_members(members)
        polynomial, predictions = fit_polynomial(
            part.values[:ndim], values[index], errors[index], part
        )
        residuals = values[index] - predictions
        table_error = compute_median_error(errors[index], part.weights)
        table_error = xp.maximum(table_error, 2 * MIN_LOCAL_SCALE * spreads[index])
        is_better = compute_median_error(residuals, part.weights) < MAX_ERROR_RATIO * table_error
        kept = np.flatnonzero(to_host(is_better))
        if len(kept):
            members, index, kept = members[kept], xp.asarray(members[kept]), xp.asarray(kept)
            slopes = xp.exp((log_slopes * rows.weights).sum(axis=1) / rows.weights.sum(axis=1))
            min_steps = MIN_RELATIVE_STEP * spreads[:, 0] / slopes
            stepped = replace(transform, step=xp.maximum(transform.step, min_steps))
            for indices, fitted, held_out in _regress_residuals(
                select_transforms(stepped, index),
                Polynomial(*(field[kept] for field in polynomial)),
                predictions[kept],
                slopes[index],
                predictors.select_members(members),
                rows.select_members(members),
            ):
                yield members[indices], fitted, held_out


def _regress_residuals(
    transform: AxisTransform,
    polynomial: Polynomial,
    predictions: Array,
    slopes: Array,
    predictors: Predictors,
    rows: Rows,
) -> ConditionalTransforms:
    """Fit a table and a base density to the residuals from the polynomial's `predictions`.

    `slopes`, (member,), are the typical derivatives of `transform.standardize`.
    """
    xp, axis = namespace(predictions), predictors.ndim
    residuals = transform.standardize(rows.values[axis])[0] - predictions
    identity = AxisTransform(0 * slopes, 1 + 0 * slopes, step=transform.step * slopes)
    residual_rows = replace(rows, values=(*rows.values[:axis], residuals))
    marginal = compute_marginal(residuals, rows.weights)
    for members, fitted, held_out in fit_conditional_transforms(
        identity, predictors, residual_rows, marginal
    ):
        index = xp.asarray(members)
        combined = replace(
            select_transforms(replace(transform, polynomial=polynomial), index),
            cdf=fitted.cdf,
            location_scale=fitted.location_scale,
            tails=fitted.tails,
        )
        yield members, combined, held_out._replace(location=held_out.location + predictions[index])
