"""Detection of repeated exact values, which are copies and not new observations.

Metropolis chains and resampling repeat values that have many digits. The gaps between such values
are those of a Poisson process. Ties in a histogram or in rounded data are observations, and their
gaps are regular.
"""

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.observations.atom_detection import detect_point_masses, remove_point_masses
from fieldfit.observations.batch import ValidatedBatch
from fieldfit.observations.padding import find_members, take_rows
from fieldfit.observations.quantiles import Marginal, compute_marginal
from fieldfit.observations.rows import Rows
from fieldfit.observations.sketch import THINNED_ROWS, build_sketch
from fieldfit_kernels.backend import Array, namespace, to_host

MIN_MULTIPLICITY = 1.25
"""Below this mean multiplicity, ties are ignored: they cannot cause spurious modes."""
MIN_REPEATED_VALUES = 12
"""Fewer repeated values may be the levels of an uneven scale, and their gaps prove nothing."""
GAP_RATIO_RANGE, MIN_IRREGULAR_SHARE = (1.25, 20), 0.55
"""This share of the ratios of neighbouring gaps must lie in this range. A Poisson process has 0.79.
Even and logarithmic bins have ratios near 1, and floating-point noise on a grid has huge ones."""
MAX_EQUAL_GAPS, MAX_EQUAL_GAP_SHARE, GAP_TOLERANCE = 3, 0.05, 1e-3
"""Values lie on a sparsely occupied grid if more than this number plus this share of their gaps
are equal within this relative tolerance."""


def estimate_multiplicities(batch: ValidatedBatch, settings: Settings) -> np.ndarray:
    """Return Σw²/Σw over each member's distinct rows if its repeats are copies, and otherwise 1.

    Dividing the weights by it leaves the effective number of distinct rows. It is computed from
    weights that `correlation_time` has already divided, so a chain is not discounted twice.
    """
    multiplicities = np.ones(len(batch))
    axes = [
        axis
        for axis, name in enumerate(settings.axes)
        if name in settings.y and get_column_setting(settings.resolution, name) in ("auto", None)
    ]
    if not axes or settings.censored:  # a limit that many rows share is no copy
        return multiplicities
    rows = batch.sketch.rows if batch.sketch.is_complete else _sketch_central_rows(batch)
    members = find_members(rows.counts.max(axis=1) > 1)
    if not len(members):
        return multiplicities
    rows, xp = rows.select_members(members), namespace(rows.counts)
    if len(settings.y) == 1:
        atoms = detect_point_masses(compute_marginal(rows.values[-1], rows.counts))
        rows = remove_point_masses(rows, atoms)
    ratios = _compute_mean_weight(rows.weights)
    has_copies = xp.zeros(len(members), bool)
    if (is_tied := _compute_mean_weight(rows.counts) > MIN_MULTIPLICITY).any():
        for axis in axes:
            has_copies |= is_tied & _has_exact_repeats(rows, axis)
    multiplicities[members] = to_host(xp.where(has_copies, xp.maximum(ratios, 1.0), 1.0))
    return multiplicities


def _sketch_central_rows(batch: ValidatedBatch) -> Rows:
    """Return the distinct rows near the median of the last axis, with every copy of each.

    This stands in for a thinned sketch, which has lost the multiplicities.
    """
    half_share = THINNED_ROWS / batch.row_counts[0] / 2
    window = batch.marginals[-1].compute_quantiles([0.5 - half_share, 0.5 + half_share])
    chunks = (
        rows.filter_rows((rows.values[-1] >= window[:, :1]) & (rows.values[-1] <= window[:, 1:]))
        for rows in batch.iter_chunks()
    )
    return build_sketch(chunks, batch.ranges).rows


def _compute_mean_weight(weights: Array) -> Array:
    """Return Σw²/Σw, without overflow, or 0 for a member with no rows."""
    totals = weights.sum(axis=1, keepdims=True)
    return (weights * (weights / namespace(weights).where(totals > 0, totals, 1.0))).sum(axis=1)


def _has_exact_repeats(rows: Rows, axis: int) -> Array:
    """Return whether the repeated rows of each member have values on `axis` that are on no grid."""
    xp, values = namespace(rows.counts), rows.values[axis]
    repeated = compute_marginal(values, (rows.counts > 1).astype(float))
    if repeated.values.shape[1] < MIN_REPEATED_VALUES:
        return xp.zeros(len(values), bool)
    gaps = xp.diff(repeated.values, axis=1)
    small, large = xp.minimum(gaps[:, 1:], gaps[:, :-1]), xp.maximum(gaps[:, 1:], gaps[:, :-1])
    is_irregular = (large > GAP_RATIO_RANGE[0] * small) & (large < GAP_RATIO_RANGE[1] * small)
    return (
        (repeated.sizes >= MIN_REPEATED_VALUES)
        & (is_irregular.sum(axis=1) >= MIN_IRREGULAR_SHARE * (repeated.sizes - 2))
        & ~_has_common_gap(compute_marginal(values, rows.counts))
    )


def _has_common_gap(marginal: Marginal) -> Array:
    xp = namespace(marginal.values)
    gaps = xp.sort(xp.diff(marginal.values, axis=1), axis=1)  # padding gives leading zeros
    run_lengths = MAX_EQUAL_GAPS + (MAX_EQUAL_GAP_SHARE * marginal.sizes).astype(int)
    ends = xp.arange(gaps.shape[1]) + run_lengths[:, None]
    later_gaps = take_rows(gaps, xp.minimum(ends, gaps.shape[1] - 1))
    return ((ends < gaps.shape[1]) & (later_gaps < (1 + GAP_TOLERANCE) * gaps)).any(axis=1)
