"""Plausible values for censored rows, from the Nelson–Aalen estimate of the cumulative hazard.

Frames are fitted to these, so that the lattice lies where the true values do. The likelihood never
sees them: it uses the limits.
"""

import numpy as np

from fieldfit.observations.padding import Selection, search_sorted, take_rows
from fieldfit.observations.quantiles import Marginal, compute_marginal, merge_equal_rows
from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import TINY, Array, namespace

COPY_COUNT = 8
"""A censored row adds this many quantiles of its interval to a marginal, so that a limit that many
rows share does not become a spike."""
TAIL_HAZARD_SHARE = 0.5
"""Beyond the rows, the hazard rate is its mean over this last share of the cumulative hazard."""
MAX_TAIL_LENGTH = 2.0
"""The mean excess beyond the rows is at most this multiple of their range."""
GOLDEN_RATIO_STEP = 0.6180339887498949
"""Multiples of this, modulo 1, cover the unit interval evenly in any run of neighbouring rows."""


def impute_marginal(rows: Rows, bounds: tuple[float, float]) -> Marginal:
    """Return an estimate of the marginal of the true values of the last axis, within `bounds`."""
    xp, values, weights = namespace(rows.weights), rows.values[-1], rows.weights
    selection = Selection.from_mask((rows.sides != 0) & (weights > 0))
    limits, sides = (xp.tile(selection.take(a), COPY_COUNT) for a in (values, rows.sides))
    copy_weights = xp.tile(selection.take_weights(weights), COPY_COUNT) / COPY_COUNT
    levels = ((xp.arange(COPY_COUNT) + 0.5) / COPY_COUNT).repeat(selection.is_entry.shape[1])
    imputed = limits
    for side, bound in zip((-1, 1), bounds, strict=True):
        excess = _compute_excess(side * values, weights, rows.sides == side, side * limits, levels)
        if np.isfinite(bound):  # the excess saturates at the distance to the bound
            distance = abs(bound - limits) + TINY
            excess = -distance * xp.expm1(-xp.minimum(excess, 8 * distance) / distance)
        imputed = xp.where(sides == side, limits + side * excess, imputed)
    return compute_marginal(
        xp.concatenate([values, imputed], axis=1),
        xp.concatenate([weights * (rows.sides == 0), copy_weights], axis=1),
    )


def impute_rows(values: Array, rows: Rows) -> Array:
    """Return `values`, a monotonic function of the last axis, with one draw for each limit."""
    xp, imputed = namespace(values), values
    for side in (-1, 1):
        is_censored = rows.sides == side
        levels = xp.cumsum(is_censored, axis=1) * GOLDEN_RATIO_STEP % 1
        excess = _compute_excess(side * values, rows.weights, is_censored, side * values, levels)
        imputed = xp.where(is_censored, values + side * excess, imputed)
    return imputed


def _compute_excess(
    values: Array, weights: Array, is_censored: Array, limits: Array, levels: Array
) -> Array:
    """Return the quantiles `levels` of the distance above `limits`, given that it is positive.

    `values`, (member, row), are lower limits where `is_censored`, and otherwise observed.
    """
    xp = namespace(values)
    (knots,), (totals, events) = merge_equal_rows(
        values, [values], [weights, weights * ~is_censored]
    )
    at_risk = totals[:, ::-1].cumsum(axis=1)[:, ::-1]
    hazards = (events / (at_risk + TINY)).cumsum(axis=1)
    last_knot, last_hazard = knots[:, -1:], hazards[:, -1:]
    tail_start = search_sorted(hazards, (1 - TAIL_HAZARD_SHARE) * last_hazard, "right") - 1
    tail_start = xp.maximum(tail_start, 0)
    tail_length = xp.minimum(
        (last_knot - take_rows(knots, tail_start)) / (TAIL_HAZARD_SHARE * last_hazard + 1e-9),
        MAX_TAIL_LENGTH * (last_knot - knots[:, :1]),
    )
    starts = xp.maximum(search_sorted(knots, limits, "right") - 1, 0)
    targets = take_rows(hazards, starts) - xp.log1p(-levels)
    ends = xp.minimum(search_sorted(hazards, targets), knots.shape[1] - 1)
    quantiles = take_rows(knots, ends) + tail_length * xp.maximum(targets - last_hazard, 0)
    return xp.maximum(quantiles - limits, 0)
