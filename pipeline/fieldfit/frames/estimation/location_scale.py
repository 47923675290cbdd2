"""A robust regression of a y axis's location and scale on the earlier axes.

Location and log scale are fitted in turn under Student's t errors, each by a ridge regression and
then by local means. Training rows are binned by the prediction from the *other* rows. The field
then sees errors as large as those of new rows, so following noise gains no evidence.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.frames.axis_transform import LocationScale
from fieldfit.frames.estimation.local_means import (
    Level,
    fit_local_means,
    get_max_cell_counts,
    tabulate_levels,
)
from fieldfit.frames.estimation.predictors import TABLE_CELL_COUNTS, Predictors
from fieldfit.frames.estimation.ridge import RidgeFit, RidgeSolver
from fieldfit.frames.estimation.student_t import DEGREES_OF_FREEDOM, fit_student_t
from fieldfit.frames.estimation.wave_basis import WaveBasis, choose_wave_counts
from fieldfit.observations import compute_median_and_spread
from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.backend import Array, get_batch_bytes, is_on_host, namespace, to_host

ROUND_USES_LOCAL_MEANS = (False, True, True)
"""The first round only settles the weights, without which local means would follow outliers."""
ERROR_SOFTENING, SCALE_PER_GEOMETRIC_MEAN = 0.1, 1.4
"""The first scale regresses ln √(error² + `ERROR_SOFTENING`²), in typical errors, which is finite
at 0. The geometric mean that this estimates is below the t scale by about the second factor."""
MIN_SCALE_CORRECTION = 1e-3
"""One round shrinks all the scales by at most this factor."""
REDUCED_WAVE_COUNT, MAX_REDUCED_SAMPLE_SIZE = 32, 4000
"""Up to this many rows, matrix operations dominate, and most regressions on one axis are smooth. So
they first try this basis, which is the largest that cuSOLVER diagonalises in one batched kernel."""
BYTES_PER_ROW, BYTES_PER_BASIS_ENTRY, BYTES_PER_CELL = 400, 40, 100
"""A member's peak memory, from a count of the arrays that are alive at once."""


@dataclass(frozen=True)
class LocationScaleFit:
    """The regression of some members, whose tables have the same size."""

    members: np.ndarray
    table: Array
    """(member, *cell counts, 2): the location and the log scale."""
    held_out: LocationScale
    """(member, row): the prediction for each row from the other rows."""


@dataclass(frozen=True)
class _Smoothing:
    """A ridge regression with its local means."""

    solver: RidgeSolver
    ridge: RidgeFit
    levels: Sequence[Level]
    held_out: Array


def fit_location_scale(
    predictors: Predictors, values: Array, min_scales: Array
) -> list[LocationScaleFit]:
    """Regress `values`, (member, row), whose location is near 0 and whose scale is near 1.

    The scale is at least `min_scales`, (member,). Returns one fit for each table size.
    """
    xp, full_counts = namespace(values), choose_wave_counts(predictors)
    may_reduce = predictors.sample_sizes <= MAX_REDUCED_SAMPLE_SIZE
    reduced_counts = np.where(may_reduce, np.minimum(full_counts, REDUCED_WAVE_COUNT), full_counts)
    fits_by_shape = defaultdict(list)
    is_pending = np.ones(len(values), bool)
    for wave_counts in (reduced_counts, full_counts):
        for full_count in np.unique(full_counts[is_pending]).tolist():
            is_selected = is_pending & (full_counts == full_count)
            for members, wave_count in _iter_slices(predictors, is_selected, wave_counts):
                index, part = xp.asarray(members), predictors.select_members(members)
                for fit in _fit_slice(
                    part, values[index], min_scales[index][:, None], wave_count, full_count
                ):
                    fits_by_shape[fit.table.shape[1:]].append(
                        replace(fit, members=members[fit.members])
                    )
                    is_pending[members[fit.members]] = False
    return [_concatenate_fits(fits) for _, fits in sorted(fits_by_shape.items())]


def _iter_slices(
    predictors: Predictors, is_selected: np.ndarray, wave_counts: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the selected members in slices that share a wave count and fit the device's memory."""
    ndim, row_count = predictors.ndim, predictors.weights.shape[1]
    axis_cell_count = TABLE_CELL_COUNTS[ndim]
    site_count = min(row_count, axis_cell_count**ndim)
    cell_count = max(get_max_cell_counts(predictors).max(), axis_cell_count) ** ndim
    available_bytes = get_batch_bytes("cpu" if is_on_host(predictors.weights) else "gpu")
    for wave_count in np.unique(wave_counts[is_selected]).tolist():
        entry_count = site_count * wave_count**ndim + ndim * axis_cell_count * wave_count
        member_bytes = BYTES_PER_ROW * row_count + BYTES_PER_CELL * cell_count
        member_bytes += BYTES_PER_BASIS_ENTRY * entry_count
        members = np.flatnonzero(is_selected & (wave_counts == wave_count))
        slice_size = max(1, int(available_bytes / member_bytes))
        for start in range(0, len(members), slice_size):
            yield members[start : start + slice_size], wave_count


def _fit_slice(
    predictors: Predictors, values: Array, min_scale: Array, wave_count: int, full_wave_count: int
) -> Iterator[LocationScaleFit]:
    """Yield the fits of the members that need no more than `wave_count` waves."""
    xp, weights = namespace(values), predictors.weights
    basis = WaveBasis.from_predictors(predictors, wave_count)
    unweighted = RidgeSolver(predictors, basis, weights)
    errors = values - unweighted.fit(values).held_out
    typical_error = xp.maximum(compute_median_and_spread(errors, weights)[1][:, None], min_scale)
    log_errors = xp.log((errors / typical_error) ** 2 + ERROR_SOFTENING**2) / 2
    scale = SCALE_PER_GEOMETRIC_MEAN * typical_error * xp.exp(unweighted.fit(log_errors).held_out)
    for uses_local_means in ROUND_USES_LOCAL_MEANS:
        scale = xp.maximum(scale, min_scale)
        robust_weights = weights / (scale**2 + errors**2 / DEGREES_OF_FREEDOM)
        solver = RidgeSolver(predictors, basis, robust_weights)
        location = _smooth(solver, values, uses_local_means, full_wave_count)
        errors = values - location.held_out
        scale = xp.maximum(scale * _fit_scale_correction(errors / scale, weights), min_scale)
        response = xp.log(scale / typical_error) + _compute_scoring_step(errors / scale)
        log_scale = _smooth(unweighted, response, uses_local_means, full_wave_count)
        scale = typical_error * xp.exp(log_scale.held_out)
    held_out = LocationScale(location.held_out, xp.log(xp.maximum(scale, min_scale)))

    cell_counts = _choose_table_sizes([location, log_scale], full_wave_count)
    for cell_count in np.unique(cell_counts[cell_counts > 0]).tolist():
        members = np.flatnonzero(cell_counts == cell_count)
        locations, log_scales = (
            tabulate_levels(predictors, part.ridge.table, part.levels, members, cell_count)
            for part in (location, log_scale)
        )
        index = xp.asarray(members)
        offset, minimum = (
            append_axes(xp.log(part[index, 0]), predictors.ndim)
            for part in (typical_error, min_scale)
        )
        table = xp.stack([locations, xp.maximum(log_scales + offset, minimum)], axis=-1)
        yield LocationScaleFit(members, table, held_out.select_members(index))


def _smooth(
    solver: RidgeSolver, values: Array, uses_local_means: bool, full_wave_count: int
) -> _Smoothing:
    ridge = solver.fit(values)
    if not uses_local_means:
        return _Smoothing(solver, ridge, [], ridge.held_out)
    levels, correction = fit_local_means(
        solver.predictors, ridge.residuals, values - ridge.held_out, solver.weights, full_wave_count
    )
    return _Smoothing(solver, ridge, levels, ridge.held_out + correction)


def _fit_scale_correction(scores: Array, weights: Array) -> Array:
    """Return the t scale of `scores`, of shape (member, 1)."""
    start = compute_median_and_spread(scores, weights)
    return fit_student_t(scores, weights, start, MIN_SCALE_CORRECTION)[1][:, None]


def _compute_scoring_step(scores: Array) -> Array:
    """Return the Fisher scoring step of the log scale: its score over its information."""
    squares = scores**2
    score = (DEGREES_OF_FREEDOM + 1) * squares / (DEGREES_OF_FREEDOM + squares) - 1
    return score * ((DEGREES_OF_FREEDOM + 3) / (2 * DEGREES_OF_FREEDOM))


def _choose_table_sizes(smoothings: Sequence[_Smoothing], full_wave_count: int) -> np.ndarray:
    """Return each member's cells along an axis of its table, or 0 if it needs more waves."""
    table = smoothings[0].ridge.table
    cell_counts = np.full(len(table), table.shape[1])
    for level in (level for smoothing in smoothings for level in smoothing.levels):
        cell_counts[level.members] = np.maximum(cell_counts[level.members], level.cell_count)
    for part in smoothings:
        if part.solver.basis.wave_count < full_wave_count:
            cell_counts[to_host(part.solver.needs_more_waves(part.ridge, full_wave_count))] = 0
    return cell_counts


def _concatenate_fits(fits: Sequence[LocationScaleFit]) -> LocationScaleFit:
    """Join `fits`, in ascending order of their members."""
    if len(fits) == 1:
        return fits[0]
    xp, members = namespace(fits[0].table), np.concatenate([fit.members for fit in fits])
    order = xp.asarray(np.argsort(members))
    table, location, log_scale = (
        xp.concatenate(arrays)[order]
        for arrays in zip(*((fit.table, *fit.held_out) for fit in fits), strict=True)
    )
    return LocationScaleFit(np.sort(members), table, LocationScale(location, log_scale))
