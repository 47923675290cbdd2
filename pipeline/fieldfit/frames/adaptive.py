"""The adaptive candidate frames, which spread x evenly and follow the distribution of y.

In order, a dataset may get: ranks on x alone; linear y, without and with a location-scale
regression; the same two with logarithmic y; and a frame for separate clusters of y.
With measurement errors, y stays linear, and only its location may follow x.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.frames.axis_transform import LocationScale
from fieldfit.frames.batching import iter_groups, select_frames, select_transforms
from fieldfit.frames.estimation.cluster_transform import Windows, fit_cluster_transform
from fieldfit.frames.estimation.exact_function import fit_table_and_polynomial_transforms
from fieldfit.frames.estimation.location_transform import keep_location_only
from fieldfit.frames.estimation.predictors import Predictors
from fieldfit.frames.estimation.rank_transform import fit_rank_transform
from fieldfit.frames.estimation.standardization import (
    choose_standardization,
    fit_linear_standardization,
    fit_log_standardization,
)
from fieldfit.frames.estimation.tail_transform import fit_tail_transform
from fieldfit.frames.frame import AxisTransform, Frame
from fieldfit.observations import Marginal, PreparedBatch
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.backend import namespace, to_host

MIN_ROWS_FOR_SCALE, MIN_ROWS_FOR_REGRESSION = 8, 20
"""The rows needed to fit a location and a scale, and to regress them on other axes."""
COST_PER_AXIS, CLUSTER_COST = 2.0, 6.0
"""The log evidence that a frame owes to parameters fitted to the same rows: about a nat each."""


@dataclass(frozen=True)
class FrameCandidate:
    """One kind of frame, for the members of a batch that have it."""

    members: np.ndarray
    """Indices into the batch."""
    frame: Frame
    location_scales: tuple[LocationScale | None, ...]
    """For each axis with a table, its leave-one-out values at the rows of the sketch."""
    cost: float = 0.0
    """The nats to subtract from the frame's log evidence."""

    def select_members(self, indices: np.ndarray) -> "FrameCandidate":
        """Return the candidate of the entries `indices` of `members`."""
        if np.array_equal(indices, np.arange(len(self.members))):
            return self
        index = namespace(self.frame.transforms[0].origin).asarray(indices)
        location_scales = tuple(
            each and each.select_members(index) for each in self.location_scales
        )
        frame = select_frames(self.frame, index)
        return FrameCandidate(self.members[indices], frame, location_scales, self.cost)

    def replace_axis(
        self, axis: int, transform: AxisTransform, location_scale: LocationScale | None = None
    ) -> "FrameCandidate":
        """Return this candidate with `transform`, and its leave-one-out values, on `axis`."""
        location_scales = list(self.location_scales)
        location_scales[axis] = location_scale
        frame = self.frame.replace_axis(axis, transform)
        return replace(self, frame=frame, location_scales=tuple(location_scales))


def fit_adaptive_frames(
    box: FrameCandidate, batch: PreparedBatch, settings: Settings
) -> list[FrameCandidate]:
    """Return the adaptive candidates of the members of `box` that have enough distinct rows.

    Under `frame="auto"`, an axis whose cells `settings` fixes keeps its transform from `box`.
    """
    xp, x_ndim = namespace(batch.sketch.weights), box.frame.x_ndim
    row_totals = to_host(batch.sketch.weights.sum(axis=1))
    varies = to_host(xp.stack([marginal.sizes > 1 for marginal in batch.marginals[x_ndim:]]))
    is_usable = (row_totals >= MIN_ROWS_FOR_SCALE) & varies.all(axis=0)
    box = box.select_members(np.flatnonzero(is_usable[box.members]))
    if not len(box.members):
        return []
    free_axes = [
        axis
        for axis, name in enumerate(settings.axes)
        if settings.frame != "auto" or not settings.has_fixed_cells(name)
    ]
    aperiodic_axes = [axis for axis in free_axes if not box.frame.transforms[axis].is_periodic]
    fitter = _FrameFitter(batch, [axis for axis in aperiodic_axes if axis >= x_ndim])
    ranked, is_ranked = fitter.fit_ranks(box, [axis for axis in aperiodic_axes if axis < x_ndim])
    candidates = [ranked.select_members(np.flatnonzero(is_ranked))] if is_ranked.any() else []
    if settings.error:
        can_regress = np.flatnonzero(row_totals[ranked.members] >= MIN_ROWS_FOR_REGRESSION)
        return candidates + list(fitter.fit_locations(ranked.select_members(can_regress)))
    if fitter.y_axes:
        candidates += fitter.fit_y_axes(ranked, row_totals >= MIN_ROWS_FOR_REGRESSION)
    cluster_axes = [axis for axis in free_axes if axis >= x_ndim]
    return candidates + list(fitter.fit_clusters(ranked, candidates, cluster_axes))


@dataclass(frozen=True)
class _FrameFitter:
    batch: PreparedBatch
    y_axes: Sequence[int]
    """The y axes that get a standardisation and tails."""

    def fit_ranks(
        self, box: FrameCandidate, axes: Sequence[int]
    ) -> tuple[FrameCandidate, np.ndarray]:
        """Return `box` with rank transforms on `axes`, and whether each member has any."""
        ranked = replace(box, frame=replace(box.frame, name="adaptive"))
        is_ranked = np.zeros(len(box.members), bool)
        for axis in axes:
            marginal = self._get_marginal(box, axis)
            transform, is_changed = fit_rank_transform(box.frame.transforms[axis], marginal)
            ranked, is_ranked = ranked.replace_axis(axis, transform), is_ranked | is_changed
        return ranked, is_ranked

    def fit_y_axes(self, ranked: FrameCandidate, can_regress: np.ndarray) -> list[FrameCandidate]:
        """Return the linear and then the logarithmic candidates. `can_regress` spans the batch."""
        both = self._standardize(ranked)
        unconditional = both
        for axis in self.y_axes:
            unconditional = self._fit_tails(unconditional, axis)
        candidates = [unconditional]
        if self.y_axes[-1] > 0 and can_regress[both.members].any():
            regressed = [both.select_members(np.flatnonzero(can_regress[both.members]))]
            for axis in self.y_axes:
                regressed = [part for each in regressed for part in self._regress(each, axis)]
            candidates += regressed
        linear, logarithmic = zip(*map(self._split_by_scale, candidates), strict=True)
        return [candidate for candidate in (*linear, *logarithmic) if len(candidate.members)]

    def fit_locations(self, ranked: FrameCandidate) -> Iterator[FrameCandidate]:
        """Yield frames that shift one unbounded y with x, which keeps a blur a convolution."""
        axis, box = len(ranked.frame.transforms) - 1, ranked.frame.transforms[-1]
        is_unbounded = np.isinf([box.low, box.high]).all() and axis in self.y_axes
        if not (is_unbounded and 0 < axis == ranked.frame.x_ndim and len(ranked.members)):
            return
        linear = fit_linear_standardization(box, self._get_marginal(ranked, axis))
        for part in self._regress(ranked.replace_axis(axis, linear), axis):
            rows, held_out = (
                self.batch.sketch.select_members(part.members),
                part.location_scales[-1],
            )
            assert held_out is not None
            shifted = keep_location_only(part.frame.transforms[axis], held_out, rows)
            yield replace(part.replace_axis(axis, *shifted), cost=COST_PER_AXIS)

    def fit_clusters(
        self, ranked: FrameCandidate, others: Sequence[FrameCandidate], axes: Sequence[int]
    ) -> Iterator[FrameCandidate]:
        """Yield cluster frames for the members whose rows every unconditional frame crowds."""
        windows, is_crowded = {}, np.zeros((len(ranked.members), len(axes)), bool)
        for column, axis in enumerate(axes):
            box = ranked.frame.transforms[axis]
            windows[axis] = Windows.from_marginal(self._get_marginal(ranked, axis), box)
            is_needed = to_host(
                windows[axis].are_resolvable(box) & windows[axis].are_crowded_by(box)
            )
            for other in others:
                if is_needed.any() and not any(other.location_scales):
                    indices = np.searchsorted(ranked.members, other.members)
                    other_windows = select_members(windows[axis], indices)
                    transform = other.frame.transforms[axis]
                    is_needed[indices] &= to_host(other_windows.are_crowded_by(transform))
            is_crowded[:, column] = is_needed
        for pattern, indices in iter_groups(is_crowded) if is_crowded.any() else ():
            candidate = replace(ranked.select_members(indices), cost=CLUSTER_COST)
            for axis in np.compress(pattern, axes).tolist():
                box, selected = (
                    candidate.frame.transforms[axis],
                    select_members(windows[axis], indices),
                )
                candidate = candidate.replace_axis(axis, fit_cluster_transform(box, selected))
            if pattern.any():
                yield candidate

    def _standardize(self, ranked: FrameCandidate) -> FrameCandidate:
        """Return every member with linear y, followed by the skewed ones with logarithmic y.

        Fitting both as one batch halves the number of array operations.
        """
        xp, member_count = namespace(self.batch.sketch.weights), len(ranked.members)
        linear, logarithmic, is_skewed = {}, {}, {}
        for axis in self.y_axes:
            marginal = self._get_marginal(ranked, axis)
            linear[axis] = fit_linear_standardization(ranked.frame.transforms[axis], marginal)
            logarithmic[axis], is_skewed[axis] = fit_log_standardization(linear[axis], marginal)
        skewed = np.flatnonzero(np.any(list(is_skewed.values()), axis=0))
        indices = np.append(np.arange(member_count), skewed)
        both = replace(ranked.select_members(indices), cost=COST_PER_AXIS * len(self.y_axes))
        for axis in self.y_axes:
            transform = select_transforms(linear[axis], indices)
            is_logarithmic = np.append(np.zeros(member_count, bool), is_skewed[axis][skewed])
            if is_logarithmic.any():
                alternative = select_transforms(logarithmic[axis], indices)
                transform = choose_standardization(
                    transform, alternative, xp.asarray(is_logarithmic)
                )
            both = both.replace_axis(axis, transform)
        return both

    def _split_by_scale(self, both: FrameCandidate) -> tuple[FrameCandidate, FrameCandidate]:
        """Return the members of `both` with linear y, and those with a logarithm on some axis."""
        is_logarithmic = np.zeros(len(both.members), bool)
        for transform in both.frame.transforms:
            if transform.log_span:
                is_logarithmic |= to_host(transform.log_span[0] != transform.log_span[1])
        linear = both.select_members(np.flatnonzero(~is_logarithmic))
        transforms = tuple(replace(each, log_span=None) for each in linear.frame.transforms)
        linear = replace(linear, frame=replace(linear.frame, transforms=transforms))
        return linear, both.select_members(np.flatnonzero(is_logarithmic))

    def _fit_tails(self, candidate: FrameCandidate, axis: int) -> FrameCandidate:
        marginal = self._get_marginal(candidate, axis)
        transform = fit_tail_transform(candidate.frame.transforms[axis], marginal)
        return candidate.replace_axis(axis, transform)

    def _regress(self, candidate: FrameCandidate, axis: int) -> Iterator[FrameCandidate]:
        """Yield `candidate` with `axis` regressed on the earlier axes, split by table size."""
        if axis == 0:
            yield self._fit_tails(candidate, axis)
            return
        rows = self.batch.sketch.select_members(candidate.members)
        *earlier, marginal = (self._get_marginal(candidate, each) for each in range(axis + 1))
        validated = self.batch.validated
        times = validated.correlation_times[candidate.members]
        is_sorted = (times > 1).any() and validated.has_sorted_x[candidate.members]
        predictors = Predictors.from_frame(candidate.frame, rows, earlier, times, is_sorted)
        for indices, transform, held_out in fit_table_and_polynomial_transforms(
            candidate.frame.transforms[axis], predictors, rows, marginal, candidate.frame.x_ndim
        ):
            yield candidate.select_members(indices).replace_axis(axis, transform, held_out)

    def _get_marginal(self, candidate: FrameCandidate, axis: int) -> Marginal:
        marginal = self.batch.marginals[axis]
        if np.array_equal(candidate.members, np.arange(len(self.batch))):
            return marginal
        return marginal.select_members(namespace(marginal.values).asarray(candidate.members))
