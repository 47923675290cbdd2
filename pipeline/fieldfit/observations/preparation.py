"""A validated batch split into point masses and a continuous part, with its quantisation steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.observations.atom_detection import (
    detect_point_masses,
    get_point_mass_indices,
    infer_bounds,
    match_point_masses,
    remove_point_masses,
)
from fieldfit.observations.batch import ValidatedBatch
from fieldfit.observations.error_groups import ErrorGroups
from fieldfit.observations.imputation import impute_marginal
from fieldfit.observations.local_weights import WeightScale, localize_weights
from fieldfit.observations.quantiles import Marginal, compute_marginal
from fieldfit.observations.quantization import (
    detect_quantization_steps,
    detect_wide_intervals,
    remove_off_grid_values,
)
from fieldfit.observations.repeats import estimate_multiplicities
from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import namespace, to_host

SPIKE_WIDTH_RATIO = 1e-3
"""The width that `pdf` gives a point mass, as a fraction of the continuous part's spread."""


@dataclass(frozen=True, eq=False)
class PreparedBatch:
    """What frames are fitted to. Rows and marginals are on the device, and the rest on the host."""

    validated: ValidatedBatch
    """All the rows, with those on point masses. Their weights are in the given proportions."""
    counted: ValidatedBatch
    """The same rows as the continuous part counts them, which differs if `weight_scale` is set."""
    weight_scale: WeightScale | None
    """The inverse of the exposure that goes with `counted`."""
    multiplicities: np.ndarray
    """(member,): the factor by which copies of exact values were discounted, or 1."""
    point_masses: np.ndarray
    """(member, atom): values of the last axis, ascending, padded with +inf. May have no column."""
    steps: np.ndarray
    """(member, axis): the quantisation step, or 0."""
    wide_steps: tuple[np.ndarray | None, ...]
    """For each axis, None or shape (member, 3, value), padded with +inf: the ascending values
    whose interval is wider than the step, the starts of their intervals, and the ends."""
    ranges: np.ndarray
    """(member, axis, 2): the minimum and the maximum, for y those of the continuous part."""
    y_bounds: np.ndarray
    """(member, 2): the bounds of the last axis, narrowed to the point masses at its ends."""
    is_all_atoms: np.ndarray
    """(member,): whether declared atoms hold every row. Such a member has no point masses here."""

    imputed_marginal: Marginal | None
    """Under `censored`, an estimate of the marginal of the true y, which `ranges` then covers."""

    def __len__(self) -> int:
        return len(self.validated)

    @cached_property
    def point_mass_counts(self) -> np.ndarray:
        """(member,): the number of point masses."""
        return np.asarray(np.isfinite(self.point_masses).sum(axis=1))

    def iter_bound_groups(self) -> Iterator[tuple[list[float], np.ndarray]]:
        """Yield each distinct row of `y_bounds`, with the members that have it."""
        distinct, group_indices = np.unique(self.y_bounds, axis=0, return_inverse=True)
        for index, bounds in enumerate(distinct.tolist()):
            yield bounds, np.flatnonzero(group_indices.ravel() == index)

    def iter_chunks(self) -> Iterator[Rows]:
        """Yield the rows of the continuous part."""
        for rows in self.counted.iter_chunks():
            continuous = remove_point_masses(rows, self.point_masses)
            if continuous is rows or continuous.weights.any():
                yield continuous

    @cached_property
    def sketch(self) -> Rows:
        """The continuous part of the sketch. `validated.sketch.is_complete` applies to it too."""
        rows = remove_point_masses(self.counted.sketch.rows, self.point_masses)
        if (self.multiplicities == 1).all():
            return rows
        # A row that is left out of a regression takes its copies with it.
        xp, max_counts = namespace(rows.counts), np.where(self.multiplicities > 1, 1, np.inf)
        return replace(rows, counts=xp.minimum(rows.counts, xp.asarray(max_counts)[:, None]))

    @cached_property
    def marginals(self) -> tuple[Marginal, ...]:
        """The weighted marginal of `sketch` along each axis."""
        if self.imputed_marginal:
            return (*self.counted.marginals[:-1], self.imputed_marginal)
        if not self.point_masses.size:
            return self.counted.marginals
        return tuple(compute_marginal(values, self.sketch.weights) for values in self.sketch.values)

    @cached_property
    def error_groups(self) -> ErrorGroups:
        """The groups of rows with similar errors, under `error`."""
        group_count = self.validated.settings.error_group_count
        rows = self.sketch if group_count > 1 else next(self.iter_chunks())
        return ErrorGroups.from_rows(rows, group_count)

    def compute_spike_widths(self, box_widths: np.ndarray) -> np.ndarray:
        """Return the width of each member's point masses in `pdf`.

        `box_widths`, the extent of the box frame along y, replaces a spread of 0.
        """
        spreads = to_host(self.marginals[-1].compute_median_and_spread()[1])
        scales = np.where(spreads > 0, spreads, box_widths)
        steps, min_widths = self.steps[:, -1], SPIKE_WIDTH_RATIO * scales
        widths: np.ndarray = np.maximum(steps, min_widths)
        return widths


def prepare_batch(batch: ValidatedBatch, settings: Settings) -> PreparedBatch:
    """Detect the point masses and the quantisation steps that `settings` leave free."""
    multiplicities = estimate_multiplicities(batch, settings)
    if (multiplicities > 1).any():
        batch = batch.discount_copies(multiplicities)
    point_masses, is_all_atoms = np.empty((len(batch), 0)), np.zeros(len(batch), bool)
    steps = np.zeros((len(batch), len(settings.axes)))
    wide_steps: list[np.ndarray | None] = [None] * len(settings.axes)
    records_atoms = not (settings.is_indirect or settings.exposure)  # their shares ignore both
    for axis, name in enumerate(settings.axes):
        given_step = _get_given_step(settings, name)
        steps[:, axis] = given_step or 0.0
        is_detecting = settings.atoms == "auto" and given_step != 0 and records_atoms
        may_have_point_masses = settings.y == (name,) and (is_detecting or settings.declared_atoms)
        if given_step is not None and not may_have_point_masses:
            continue
        marginal = _compute_count_marginal(batch, axis)
        on_grid = remove_off_grid_values(marginal)
        if may_have_point_masses and is_detecting:
            point_masses = detect_point_masses(on_grid, settings.is_periodic(name))
        elif may_have_point_masses:
            point_masses = match_point_masses(marginal, settings.declared_atoms)
            is_on_atom = get_point_mass_indices(marginal.values, point_masses) >= 0
            is_all_atoms = to_host(is_on_atom.all(axis=1))
            point_masses[is_all_atoms] = np.inf
        if may_have_point_masses and point_masses.size:
            is_continuous = get_point_mass_indices(marginal.values, point_masses) < 0
            on_grid = remove_off_grid_values(marginal.filter_values(is_continuous))
        if given_step is None:
            steps[:, axis] = detect_quantization_steps(on_grid)
            wide_steps[axis] = detect_wide_intervals(on_grid, steps[:, axis])
    ranges = _compute_continuous_ranges(batch, point_masses)
    if is_all_atoms.any():  # their frames are not used, but a constant y must not divide by 0
        ranges = ranges.copy()
        magnitudes = abs(ranges[is_all_atoms, -1, 1])
        ranges[is_all_atoms, -1, 1] += magnitudes.clip(1)
    name = settings.y[-1]
    has_free_ends = not (settings.is_periodic(name) or settings.has_fixed_cells(name))
    limiting_atoms = point_masses if has_free_ends else point_masses[:, :0]
    y_bounds = infer_bounds(limiting_atoms, ranges[:, -1], steps[:, -1], settings.get_limits(name))
    counted, scale = localize_weights(batch, point_masses, multiplicities, settings)
    imputed = None
    if settings.censored:
        imputed = impute_marginal(batch.sketch.rows, settings.get_limits(settings.y[0]))
        ranges = ranges.copy()
        lows, highs = ranges[:, -1].T
        np.minimum(lows, to_host(imputed.values[:, 0]), out=lows)
        np.maximum(highs, to_host(imputed.values[:, -1]), out=highs)
    return PreparedBatch(
        batch,
        counted,
        scale,
        multiplicities,
        point_masses,
        steps,
        tuple(wide_steps),
        ranges,
        y_bounds,
        is_all_atoms,
        imputed,
    )


def _get_given_step(settings: Settings, name: str) -> float | None:
    """Return the step of column `name`, or None if it is to be detected."""
    resolution = settings.resolution
    if name in settings.x:
        return resolution.get(name, 0.0) if isinstance(resolution, dict) else 0.0
    step = get_column_setting(resolution, name)
    return step if isinstance(step, float | int) else None


def _compute_count_marginal(batch: ValidatedBatch, axis: int) -> Marginal:
    """Return the marginal in which no row outweighs its count, since a heavy row is no tie."""
    rows = batch.sketch.rows
    if rows.sides is not None and axis == len(rows.values) - 1:  # nor is a shared limit
        weights = namespace(rows.weights).minimum(rows.weights, rows.counts) * (rows.sides == 0)
        return compute_marginal(rows.values[axis], weights)
    if (rows.weights <= rows.counts).all():
        return batch.marginals[axis]
    return compute_marginal(
        rows.values[axis], namespace(rows.weights).minimum(rows.weights, rows.counts)
    )


def _compute_continuous_ranges(batch: ValidatedBatch, point_masses: np.ndarray) -> np.ndarray:
    """Return `batch.ranges`, with the last axis restricted to the rows off `point_masses`."""
    if not point_masses.size:
        return batch.ranges
    chunks = (remove_point_masses(rows, point_masses) for rows in batch.iter_chunks())
    chunk_ranges = np.array([rows.compute_ranges()[:, -1] for rows in chunks])
    low, high = chunk_ranges[..., 0].min(axis=0), chunk_ranges[..., 1].max(axis=0)
    # A single remaining value extends halfway to the nearest point mass.
    is_single = (low == high) & np.isfinite(point_masses[:, 0])
    margins = np.where(is_single, abs(point_masses - low[:, None]).min(axis=1) / 2, 0.0)
    ranges = batch.ranges.copy()
    ranges[:, -1] = np.stack([low - margins, high + margins], axis=1)
    return ranges
