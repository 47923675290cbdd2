"""A robust fit of a `Polynomial`, with the number of terms chosen by leave-one-out errors."""

from collections.abc import Sequence

import numpy as np

from fieldfit.frames.polynomial import TERM_DEGREES, Polynomial
from fieldfit.observations import Rows, compute_quantiles
from fieldfit.observations.padding import take_rows
from fieldfit_kernels.backend import Array, namespace

ROWS_PER_TERM, MAX_OPERATIONS = 3, 1e9
"""The terms are limited by the rows, and so that rows × terms² takes a fraction of a second."""
ITERATION_COUNT = 5
"""Of reweighting. Each can lower the errors by orders of magnitude, and reveal more outliers."""
OUTLIER_THRESHOLD = 4.0
"""An error of this many median errors halves a row's weight."""
MIN_ERROR, RIDGE_ROOT, MAX_LEVERAGE = 1e-15, 1e-9, 0.999
"""They keep the fit defined for an exact function, for tied x, and for an isolated row."""


def count_terms(row_counts: Array, ndim: int) -> Array:
    """Return the most terms that a series in `ndim` columns may have on `row_counts` rows."""
    xp = namespace(row_counts)
    limits = xp.minimum(row_counts / ROWS_PER_TERM, xp.sqrt(MAX_OPERATIONS / row_counts))
    return limits.clip(1 + ndim, len(TERM_DEGREES[ndim])).astype(int)


def compute_median_error(errors: Array, weights: Array) -> Array:
    """Return the median of |`errors`|, of shape (member, 1)."""
    return namespace(errors).maximum(compute_quantiles(abs(errors), weights, [0.5]), MIN_ERROR)


def fit_polynomial(
    columns: Sequence[Array], values: Array, errors: Array, rows: Rows
) -> tuple[Polynomial, Array]:
    """Fit `values` at `columns`, all (member, row), given the `errors` of a rougher fit.

    Returns the series, and its prediction for each of `rows` from the other rows.
    """
    xp, row_counts = namespace(values), (rows.weights > 0).sum(axis=1)
    low, high = (xp.stack([end(each, axis=1) for each in columns], 1) for end in (xp.min, xp.max))
    coefficients = xp.zeros((len(values), len(TERM_DEGREES[len(columns)])))
    polynomial = Polynomial(
        (low + high) / 2, xp.where(high > low, high - low, 2.0) / 2, coefficients
    )
    term_counts = count_terms(row_counts, len(columns))[:, None]
    indices = xp.arange(int(term_counts.max()))
    used = polynomial._replace(coefficients=coefficients[:, : len(indices)])
    design = xp.stack(list(used.iter_terms(columns)), axis=-1)
    ridge = xp.tile(RIDGE_ROOT * xp.eye(len(indices)), (len(values), 1, 1))
    fractions = rows.weights / rows.weights.sum(axis=1, keepdims=True)
    for _ in range(ITERATION_COUNT):
        scale = compute_median_error(errors, rows.weights)
        weights = fractions / (1 + (errors / (OUTLIER_THRESHOLD * scale)) ** 2)
        stacked = xp.concatenate([design * xp.sqrt(weights)[..., None], ridge], axis=1)
        to_orthonormal = xp.linalg.inv(xp.linalg.qr(stacked, mode="r"))
        basis = design @ to_orthonormal
        projections = (weights * values)[:, None] @ basis
        # The basis is nested, so running sums give the fit with every number of terms at once.
        own_weights = (weights / xp.maximum(rows.counts, 1))[..., None]
        leverages = xp.minimum(own_weights * (basis**2).cumsum(axis=-1), MAX_LEVERAGE)
        all_errors = (values[..., None] - (basis * projections).cumsum(axis=-1)) / (1 - leverages)
        losses = (fractions[:, None] @ xp.log1p((all_errors / scale[..., None]) ** 2))[:, 0]
        losses += indices / row_counts[:, None]
        last = xp.where(indices < term_counts, losses, np.inf).argmin(axis=1)[:, None]
        flat_indices = xp.arange(values.shape[1]) * len(indices) + last
        errors = take_rows(all_errors.reshape(len(values), -1), flat_indices)
    kept = xp.where(indices <= last, projections[:, 0], 0.0)
    coefficients[:, : len(indices)] = (to_orthonormal @ kept[..., None])[..., 0]
    return polynomial, values - errors
