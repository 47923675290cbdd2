"""Refinement of a smooth regression by local means of its residuals, on ever finer grids.

Each level's mean is shrunk towards the coarser estimate, and a level is kept only if it predicts
left-out rows significantly better.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldfit.frames.estimation.predictors import Predictors
from fieldfit.frames.frame import get_cell_centres
from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, get_scipy_module, namespace, to_host
from fieldfit_kernels.binning import bin_points, interpolate
from fieldfit_kernels.lattice import Lattice

MAX_CELL_COUNTS = {1: 1024, 2: 640, 3: 24}
"""The most cells along each axis, by the number of axes. They bound the size of a stored fit."""
CELLS_PER_WAVE = 4
"""The first level resolves a little more than the basis of the smooth regression does."""
MIN_ROWS_PER_CELL = 2
MAX_SORTED_CORRELATION_TIME, MAX_CORRELATION_TIME = 2, 8
"""Rows as correlated as this predict each other's noise, so they get no local means. If they are
not sorted, most neighbours along an axis are far apart in the series, and the limit is higher."""
MAX_CONSECUTIVE_REJECTIONS = 2
SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
"""The weights tried for the coarser estimate, in rows."""
BLUR_KERNEL = np.array([1, 4, 6, 4, 1]) / 16
"""A binomial filter with a standard deviation of one cell."""
MIN_IMPROVEMENT = 4.0
"""A level must lower the sum of squared errors by this many error variances."""


@dataclass(frozen=True)
class Level:
    """The local sums on one grid, for the members that keep it."""

    members: np.ndarray
    sums: Array
    """(kept member, *cell counts, 2): the blurred weighted residuals, and the blurred weights."""
    shrinkage: Array
    """(kept member,): the weight of the coarser estimate."""

    @property
    def cell_count(self) -> int:
        return int(self.sums.shape[1])


def get_max_cell_counts(predictors: Predictors) -> np.ndarray:
    """Return the cells along each axis of the finest level that each member may have."""
    max_times = np.where(predictors.is_sorted, MAX_SORTED_CORRELATION_TIME, MAX_CORRELATION_TIME)
    limit = MAX_CELL_COUNTS[predictors.ndim] * (predictors.correlation_times < max_times)
    return np.asarray(np.minimum(predictors.sample_sizes / MIN_ROWS_PER_CELL, limit))


def fit_local_means(
    predictors: Predictors, residuals: Array, errors: Array, weights: Array, wave_count: int
) -> tuple[list[Level], Array]:
    """Fit levels to the `residuals` of a regression, whose leave-one-out errors are `errors`.

    The arrays have shape (member, row), and `wave_count` is the size of the regression's basis.
    Returns the levels, and the leave-one-out correction that they make at each row.
    """
    xp, sample_sizes = namespace(weights), namespace(weights).asarray(predictors.sample_sizes)
    levels, correction = list[Level](), xp.zeros(weights.shape)
    losses = dot(weights, errors**2, 1)
    margins = MIN_IMPROVEMENT * losses / sample_sizes
    shrinkages = (weights.sum(axis=1) / sample_sizes)[:, None] * xp.asarray(SHRINKAGES)
    cell_count, max_cell_counts = CELLS_PER_WAVE * wave_count, get_max_cell_counts(predictors)
    rejection_counts = np.zeros(len(weights), int)
    while True:
        is_active = (rejection_counts < MAX_CONSECUTIVE_REJECTIONS) & (
            cell_count <= max_cell_counts
        )
        if not len(members := np.flatnonzero(is_active)):
            return levels, correction
        active = slice(None) if is_active.all() else xp.asarray(members)
        sums, other_sums, other_weights = _compute_local_sums(
            predictors.select_members(members), residuals[active], weights[active], cell_count
        )
        tried = shrinkages[active][..., None]
        trials = tried * correction[active][:, None]  # (member, shrinkage, row)
        trials += other_sums[:, None]
        trials /= other_weights[:, None] + tried
        trial_losses = ((errors[active][:, None] - trials) ** 2 @ weights[active][..., None])[
            ..., 0
        ]
        is_kept = to_host(trial_losses.min(axis=1) < (losses - margins)[active])
        rejection_counts[members] = np.where(is_kept, 0, rejection_counts[members] + 1)
        if is_kept.any():
            kept, kept_members = xp.asarray(np.flatnonzero(is_kept)), xp.asarray(members[is_kept])
            best = trial_losses[kept].argmin(axis=1)
            losses[kept_members] = trial_losses[kept, best]
            correction[kept_members] = trials[kept, best]
            levels.append(Level(members[is_kept], sums[kept], shrinkages[kept_members, best]))
        cell_count *= 2


def tabulate_levels(
    predictors: Predictors,
    table: Array,
    levels: Sequence[Level],
    members: np.ndarray,
    cell_count: int,
) -> Array:
    """Return `table` plus `levels` for `members`, with `cell_count` cells along each axis."""
    xp = namespace(table)
    table = _resize_table(predictors, table[xp.asarray(members)], cell_count)
    correction = xp.zeros(table.shape)
    for level in levels:
        _, targets, sources = np.intersect1d(members, level.members, return_indices=True)
        if len(targets):
            targets, sources = xp.asarray(targets), xp.asarray(sources)
            resized = _resize_table(predictors, level.sums[sources], cell_count)
            sums, weights = xp.moveaxis(resized, -1, 0)
            shrinkage = append_axes(level.shrinkage[sources], predictors.ndim)
            correction[targets] = (sums + shrinkage * correction[targets]) / (weights + shrinkage)
    return table + correction


def _compute_local_sums(
    predictors: Predictors, residuals: Array, weights: Array, cell_count: int
) -> tuple[Array, Array, Array]:
    """Return `Level.sums`, and both sums at each row without that row's own contribution."""
    xp, axes = namespace(weights), predictors.create_axes(cell_count)
    parts = weights * residuals, weights
    sums = xp.stack([bin_points(Lattice((), axes), predictors.positions, p) for p in parts], -1)
    own_weights = weights * predictors.held_out_fractions
    correlate, kernel = get_scipy_module(sums, "ndimage").correlate1d, xp.asarray(BLUR_KERNEL)
    for array_axis, (axis, position) in enumerate(zip(axes, predictors.positions, strict=True), 1):
        mode = "wrap" if axis.edge == "periodic" else "constant"
        sums = correlate(sums, kernel, array_axis, mode=mode)
        own_weights *= _compute_self_response(axis, position)
    row_sums, row_weights = xp.moveaxis(interpolate(axes, sums, predictors.positions), -1, 0)
    return sums, row_sums - own_weights * residuals, xp.maximum(row_weights - own_weights, 0)


def _compute_self_response(axis: Axis, position: Array) -> Array:
    """Return the value at `position` of a unit weight there, binned, blurred and interpolated."""
    index = position * axis.cell_count - 0.5
    if axis.edge != "periodic":
        index = index.clip(0, axis.cell_count - 1)
    fraction = index - namespace(index).floor(index)
    _, neighbour_tap, centre_tap, *_ = BLUR_KERNEL
    return centre_tap - 2 * (centre_tap - neighbour_tap) * fraction * (1 - fraction)


def _resize_table(predictors: Predictors, table: Array, cell_count: int) -> Array:
    """Interpolate the axes of `table` that follow the member axis to `cell_count` cells each."""
    if table.shape[1] == cell_count:
        return table
    xp = namespace(table)
    centres = xp.asarray(get_cell_centres(cell_count))[None]
    for array_axis, axis in enumerate(predictors.create_axes(table.shape[1]), 1):
        resized = interpolate([axis], xp.moveaxis(table, array_axis, 1), [centres])
        table = xp.moveaxis(resized, 1, array_axis)
    return table
