"""Detection of rounding: the step on which each member's values were recorded.

Marginals here weigh each value by its number of rows.
"""

import numpy as np

from fieldfit.observations.padding import (
    Selection,
    compute_running_maximum,
    find_members,
    pad_rows,
    take_rows,
)
from fieldfit.observations.quantiles import Marginal
from fieldfit_kernels.backend import Array, namespace, to_host

MIN_STEP_RATIO = 1e-3
"""A step below this fraction of the spread counts as none, since no lattice resolves it."""
TIED_MASS = 3.01
"""Values with more rows each than this were rounded. It lies just above 3, so that the rounding
error of weights cannot decide the comparison."""
STEP_TOLERANCE = 0.12
"""A gap is a multiple of a step if it is within this fraction of the step. This admits steps that
were converted to another unit and rounded again."""
GAP_LEVELS = (0.2001, 0.5001)
"""The weighted quantiles of the gaps that give the trial step and the typical gap. They avoid
simple fractions, which a cumulative weight could equal."""
MAX_MULTIPLE, MIN_REGULAR_GAPS, MIN_REGULAR_SHARE = 4, 5, 0.9
"""Among the gaps of up to `MAX_MULTIPLE` steps, this number and this share of the weight must be
multiples of the step. Longer gaps would accumulate the trial step's error."""

MIN_WIDE_GAPS, MIN_WIDE_RATIO, MAX_GAP_GROWTH = 3, 1.3, 1.9
"""A wider step needs this many gaps between tied values, each this many times the step. A gap of
twice its neighbours is a missing value instead, so its growth must stay below that."""

GRID_MASS_RATIO = 8
"""A value is off the grid if there are values with this many times its rows on both sides."""
MIN_GRID_GAPS, MIN_GRID_SHARE = 4, 0.8
"""The remaining values are a grid if this number of gaps, with this share of the weight, agree."""


def detect_quantization_steps(marginal: Marginal) -> np.ndarray:
    """Return, on the host, the step to which each member's values seem to be rounded, or 0.

    >>> values = np.array([[1.0, 1.5, 2.0, 3.0, 3.5, 4.0, 5.5]])
    >>> detect_quantization_steps(Marginal(values, np.ones((1, 7))))
    array([0.5])
    """
    xp = namespace(marginal.values)
    if marginal.values.shape[1] < 2:
        return np.zeros(len(marginal.values))
    gaps, gap_masses = _compute_gaps(marginal)
    trial_steps, typical_gaps = _compute_gap_quantiles(gaps, gap_masses).T
    with np.errstate(over="ignore"):
        multiples = gaps / xp.where(trial_steps > 0, trial_steps, 1.0)[:, None]
    multiples = xp.minimum(multiples, MAX_MULTIPLE + 1)
    integers = xp.rint(multiples)
    is_short = integers <= MAX_MULTIPLE
    is_regular = is_short & (integers > 0) & (abs(multiples - integers) < STEP_TOLERANCE)
    regular_masses = gap_masses * is_regular
    has_grid = (is_regular.sum(axis=1) >= MIN_REGULAR_GAPS) & (
        regular_masses.sum(axis=1) > MIN_REGULAR_SHARE * (gap_masses * is_short).sum(axis=1)
    )
    # Heavy ties on an uneven scale, such as logarithms of counts, have no common step.
    is_tied = marginal.masses.sum(axis=1) > TIED_MASS * marginal.sizes
    if not (has_grid | is_tied).any():
        return np.zeros(len(marginal.values))
    step_counts = xp.where(has_grid, (regular_masses * integers).sum(axis=1), 1.0)
    grid_steps = (regular_masses * gaps).sum(axis=1) / step_counts
    steps = xp.where(has_grid, grid_steps, typical_gaps * is_tied)
    spreads = marginal.compute_median_and_spread()[1]
    return np.asarray(to_host(xp.where(steps > MIN_STEP_RATIO * spreads, steps, 0.0)))


def detect_wide_intervals(marginal: Marginal, steps: np.ndarray) -> np.ndarray | None:
    """Return the values whose interval is wider than the step, as with significant figures.

    The result is on the host, with shape (member, 3, value) and padded with +inf: the values, the
    starts of their intervals, and the ends. It is None if no member has such values.
    """
    if not steps.any() or marginal.values.shape[1] <= MIN_WIDE_GAPS:
        return None
    xp, values = namespace(marginal.values), marginal.values
    step = xp.asarray(steps)[:, None]
    gaps, gap_masses = _compute_gaps(marginal)
    padded_gaps = pad_rows(gaps, 1, 1)
    neighbour_gaps = xp.maximum(padded_gaps[:, :-2], padded_gaps[:, 2:])
    is_wide = (gap_masses > 2 * TIED_MASS) & (gaps > MIN_WIDE_RATIO * step)
    is_wide &= gaps < MAX_GAP_GROWTH * neighbour_gaps
    is_wide &= (step > 0) & (is_wide.sum(axis=1, keepdims=True) >= MIN_WIDE_GAPS)
    if not is_wide.any():
        return None
    half_gaps = xp.where(is_wide, gaps, step) / 2
    # The first and the last value have one gap, which they use on both sides.
    positions, last_gap = xp.arange(values.shape[1]), xp.maximum(marginal.sizes[:, None] - 2, 0)
    below = take_rows(half_gaps, xp.minimum(xp.maximum(positions - 1, 0), last_gap))
    above = take_rows(half_gaps, xp.minimum(positions, last_gap))
    selection = Selection.from_mask(pad_rows(is_wide, 0, 1) | pad_rows(is_wide, 1, 0))
    table = xp.stack([selection.take(a) for a in (values, values - below, values + above)], axis=1)
    return np.asarray(to_host(xp.where(selection.is_entry[:, None], table, np.inf)))


def remove_off_grid_values(marginal: Marginal) -> Marginal:
    """Remove the rare, more finely recorded values that lie between those of a regular grid."""
    xp, masses = namespace(marginal.masses), marginal.masses
    is_light = (masses > 0) & (GRID_MASS_RATIO * masses <= masses.max(axis=1, keepdims=True))
    members = find_members(is_light.any(axis=1))
    if not len(members):
        return marginal
    subset = marginal.select_members(members)
    envelope = xp.minimum(
        compute_running_maximum(subset.masses),
        compute_running_maximum(subset.masses[:, ::-1])[:, ::-1],
    )
    is_peak = GRID_MASS_RATIO * subset.masses > envelope
    peaks = subset.filter_values(is_peak)
    if peaks.values.shape[1] <= MIN_GRID_GAPS:
        return marginal
    gaps, gap_masses = _compute_gaps(peaks)
    step = take_rows(gaps, gap_masses.argmax(axis=1)[:, None])
    is_step = abs(gaps - step) < STEP_TOLERANCE * step
    has_grid = (
        (peaks.masses.sum(axis=1) >= subset.masses.sum(axis=1) / 2)
        & (is_step.sum(axis=1) >= MIN_GRID_GAPS)
        & ((gap_masses * is_step).sum(axis=1) >= MIN_GRID_SHARE * gap_masses.sum(axis=1))
    )
    is_within_step = take_rows(pad_rows(is_step, 0, 1), is_peak.cumsum(axis=1) - 1)
    is_kept = xp.ones(masses.shape, bool)
    is_kept[members] = is_peak | ~(is_within_step & has_grid[:, None])
    return marginal.filter_values(is_kept)


def _compute_gaps(marginal: Marginal) -> tuple[Array, Array]:
    """Return the gaps between neighbouring values, and the lesser mass of each pair."""
    values, masses = marginal.values, marginal.masses
    return values[:, 1:] - values[:, :-1], namespace(masses).minimum(masses[:, 1:], masses[:, :-1])


def _compute_gap_quantiles(gaps: Array, gap_masses: Array) -> Array:
    """Return the gaps at `GAP_LEVELS` of their cumulative mass, without interpolation."""
    xp = namespace(gaps)
    order = xp.argsort(gaps, axis=1)
    cumulative = xp.cumsum(take_rows(gap_masses, order), axis=1)
    ranks = [(cumulative < level * cumulative[:, -1:]).sum(axis=1) for level in GAP_LEVELS]
    return take_rows(gaps, take_rows(order, xp.stack(ranks, axis=1)))
