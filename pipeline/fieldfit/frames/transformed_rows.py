"""The rows of a batch of datasets in one kind of frame, and their counts on any lattice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldfit.frames.axis_transform import LocationScale
from fieldfit.frames.frame import Frame, get_cell_centres, has_step
from fieldfit.observations import PreparedBatch, Rows
from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.backend import TINY, Array, namespace, to_host
from fieldfit_kernels.binning import Coordinate, bin_points, select_coordinate
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.observation import Observation

SIDES = (0, -1, 1)
"""The order in which observed rows and the two kinds of limit are binned."""
MIN_EXPOSURE = 1e-9
"""A fully masked cell keeps this fraction of the mean exposure, so that its logarithm is finite."""


@dataclass(frozen=True)
class BinnedRows:
    """The data term of some members on one lattice. The arrays are on the rows' device."""

    counts: Array
    """(member, *lattice.shape), without the censored rows and those on point masses."""
    observation: Observation
    """The errors, the limits, and the exposure from masks, `exposure` and local weights."""
    log_jacobian: Array
    """(member,): the weighted sum over the rows of the frame's log Jacobian and of the log
    exposure, which the energy omits."""


class _TransformedChunk(NamedTuple):
    coordinates: Sequence[Coordinate]
    weights: Array
    """(member, row)."""
    log_jacobian: Array
    classes: Array | None
    """Under `censored` or `error`, each row's flat index into (error group, `SIDES`)."""


@dataclass(frozen=True, eq=False)
class TransformedRows:
    """Some members of a batch, each with its own frame of one kind.

    Attributes
    ----------
    batch
        The rows of all the members.
    members
        Ascending indices into `batch`, on the host.
    frame
        The frames of `members`, on the rows' device.
    cost
        (member,), on the host: the nats to subtract from the log evidence, for the parameters of
        the frame that were fitted to the same rows.
    location_scales
        For each axis with a location-scale table, its leave-one-out values at the sketch's rows.
    """

    batch: PreparedBatch
    members: np.ndarray
    frame: Frame
    cost: np.ndarray
    location_scales: tuple[LocationScale | None, ...]

    @cached_property
    def step_widths(self) -> np.ndarray:
        """(member, axis), on the host: the mean width of a recorded interval on the unit box."""
        widths = np.zeros((len(self.members), len(self.frame.transforms)))
        for axis, transform in enumerate(self.frame.transforms):
            if has_step(transform):
                (start, end), weights = self._sketch.coordinates[axis], self._sketch.weights
                widths[:, axis] = to_host(((end - start) * weights).sum(1) / weights.sum(1))
        return widths

    def bin_rows(self, lattice: Lattice, indices: np.ndarray | None = None) -> BinnedRows:
        """Bin the entries `indices` of `members`, or all of them, on `lattice`.

        `indices` are on the host, and may repeat.
        """
        xp = namespace(self.frame.transforms[0].origin)
        selection = expansion = slice(None)
        if indices is not None:
            distinct, inverse = np.unique(indices, return_inverse=True)
            if len(distinct) < len(self.members):
                selection = xp.asarray(distinct)
            if not np.array_equal(distinct, indices):
                expansion = xp.asarray(inverse)
        counts = log_jacobian = xp.zeros(())
        for chunk in self._get_chunks():
            counts = counts + self._bin_chunk(lattice, chunk, selection)
            log_jacobian = log_jacobian + chunk.log_jacobian[selection]
        observation = Observation()
        if self.batch.validated.settings.is_indirect:
            counts, observation = self._split_classes(counts, selection)
        if self.batch.validated.has_mask or self.batch.weight_scale:
            log_exposure = self._compute_log_exposure(lattice)[selection]
            log_jacobian = log_jacobian + dot(counts, log_exposure, lattice.ndim)
            observation = replace(observation, log_exposure=log_exposure)
        observation = observation.map_arrays(lambda array: array[expansion])
        return BinnedRows(counts[expansion], observation, log_jacobian[expansion])

    def _bin_chunk(self, lattice: Lattice, chunk: _TransformedChunk, selection: Array) -> Array:
        """Return counts (member, *shape), or (member, group, side, *shape) if rows have classes."""
        coordinates = [select_coordinate(each, selection) for each in chunk.coordinates]
        weights, settings = chunk.weights[selection], self.batch.validated.settings
        if chunk.classes is None:
            return bin_points(lattice, coordinates, weights)
        shape = max(settings.error_group_count, 1), len(SIDES) if settings.censored else 1
        classes, class_count = chunk.classes[selection], shape[0] * shape[1]
        parts = [
            bin_points(lattice, coordinates, weights * (classes == index))
            for index in range(class_count)
        ]
        return namespace(weights).stack(parts, axis=1).reshape(-1, *shape, *lattice.shape)

    def _split_classes(self, counts: Array, selection: Array) -> tuple[Array, Observation]:
        """Return the uncensored counts and the observation, from the result of `_bin_chunk`."""
        settings, observed = self.batch.validated.settings, counts[:, :, 0]
        observation = Observation(censored_counts=counts[:, :, 1:] if settings.censored else None)
        if settings.error:
            deviations = self._select_members(self.batch.error_groups.deviations)
            widths = deviations * self.frame.compute_central_slopes()[:, None]
            observation = replace(observation, blur_widths=widths[selection], group_counts=observed)
        return observed.sum(axis=1), observation

    def _get_chunks(self) -> Iterable[_TransformedChunk]:
        # A box frame may never need the sketch, so it does not ask for it.
        if self.frame.name != "box" and self.batch.validated.sketch.is_complete:
            return [self._sketch]
        return self._iter_chunks() if self.batch.validated.is_streamed else self._cached_chunks

    @cached_property
    def _sketch(self) -> _TransformedChunk:
        return self._transform_rows(self.batch.sketch, self.location_scales)

    @cached_property
    def _cached_chunks(self) -> list[_TransformedChunk]:
        return list(self._iter_chunks())

    def _iter_chunks(self) -> Iterator[_TransformedChunk]:
        return (self._transform_rows(rows, None) for rows in self.batch.iter_chunks())

    def _transform_rows(
        self, rows: Rows, location_scales: Sequence[LocationScale | None] | None
    ) -> _TransformedChunk:
        *values, weights = map(self._select_members, (*rows.values, rows.weights))
        coordinates, log_jacobians = self.frame.transform_observations(values, location_scales)
        classes = None
        if rows.errors:
            classes = self._select_members(self.batch.error_groups.assign_rows(rows.errors))
        if rows.sides is not None:
            sides = self._select_members(rows.sides)
            log_jacobians = log_jacobians * (sides == 0)  # a limit has a probability, not a density
            side_indices = sum(index * (sides == side) for index, side in enumerate(SIDES))
            classes = side_indices if classes is None else len(SIDES) * classes + side_indices
        log_jacobian = (weights * log_jacobians).sum(axis=1)
        return _TransformedChunk(coordinates, weights, log_jacobian, classes)

    def _compute_log_exposure(self, lattice: Lattice) -> Array:
        xp = namespace(self.frame.transforms[0].origin)
        log_exposure = xp.zeros((len(self.members), *lattice.shape))
        if self.batch.validated.has_mask:
            log_exposure += xp.log(self._bin_exposure(lattice))
        if self.batch.weight_scale:
            grids = np.meshgrid(*map(get_cell_centres, lattice.shape), indexing="ij", sparse=True)
            centres = [xp.asarray(grid[None]) for grid in grids]
            x_transforms = self.frame.transforms[: self.frame.x_ndim]
            values = [t.inverse(c, None) for t, c in zip(x_transforms, centres, strict=False)]
            values = [
                xp.broadcast_to(column, log_exposure.shape).reshape(len(self.members), -1)
                for column in (*values, *self.frame.inverse(centres))
            ]
            scale = self.batch.weight_scale.select_members(self.members)
            log_scale = scale.compute_log_scale(values) * xp.asarray(scale.is_used)[:, None]
            log_exposure -= log_scale.reshape(log_exposure.shape)
        return log_exposure

    def _bin_exposure(self, lattice: Lattice) -> Array:
        """Return the mean exposure of the rows in each cell, relative to that of unmasked rows."""
        xp = namespace(self.frame.transforms[0].origin)
        total, unmasked_count = xp.zeros((2, len(self.members)))
        exposure, present = xp.zeros((2, len(self.members), *lattice.shape))
        for chunk in self.batch.validated.iter_mask_chunks():
            values, is_inside = self._clip_to_lattice(list(map(self._select_members, chunk.values)))
            coordinates, _ = self.frame.transform_observations(values)
            row_exposure = self._select_members(chunk.exposure) * is_inside
            total += row_exposure.sum(axis=1)
            unmasked_count += (row_exposure > 0).sum(axis=1)
            exposure += bin_points(lattice, coordinates, row_exposure)
            present += bin_points(
                lattice, coordinates, self._select_members(chunk.present) * is_inside
            )
        exposure /= append_axes(total / unmasked_count, lattice.ndim)
        return xp.where(present > 0, xp.maximum(exposure / (present + TINY), MIN_EXPOSURE), 1.0)

    def _clip_to_lattice(self, values: Sequence[Array]) -> tuple[list[Array], Array]:
        """Clip x to the range of the rows and y to its bounds. Also say which rows were inside."""
        xp, clipped, is_inside = namespace(values[0]), [], True
        for axis, (transform, column) in enumerate(zip(self.frame.transforms, values, strict=True)):
            low, high = transform.low, transform.high
            if axis < self.frame.x_ndim:
                low, high = xp.asarray(self.batch.ranges[self.members, axis].T[..., None])
            clipped.append(xp.minimum(xp.maximum(column, low), high))
            is_inside = (clipped[-1] == column) & is_inside
        return clipped, is_inside

    def _select_members(self, array: Array) -> Array:
        if len(self.members) == len(array):
            return array
        return array[namespace(array).asarray(self.members)]
