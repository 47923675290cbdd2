"""From points on the unit box to counts on the lattice, and from the lattice back to points.

Points have shape (point,) for one problem, or (member, point) for a batch. On a GPU a batch takes
one launch, and the result is the same on every run.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, is_on_host, namespace
from fieldfit_kernels.cuda import binning as cuda
from fieldfit_kernels.lattice import Lattice

HOST_CHUNK_SIZE = 2**14
"""Points handled at once on a CPU, so that the temporary arrays stay in its cache."""
MAX_LOOPED_COLUMNS = 3
"""NumPy broadcasts slowly along a last axis this short, so a CPU takes its columns one by one."""
MIN_INTERVAL_WIDTH = 1e-3
"""The minimum width of an interval, in cells. A narrower one would be lost to cancellation."""
RELATIVE_COUNT_CUTOFF = 1e-12
"""After a cumulative sum, counts below this fraction of the largest are rounding error."""

Taps = list[tuple[Array, Array]]
"""Pairs of arrays over the points: a cell index, and the fraction assigned to that cell."""
Coordinate = Array | tuple[Array, Array]
"""A position for each point, or the two ends of an interval."""


def bin_points(lattice: Lattice, coordinates: Sequence[Coordinate], weights: Array) -> Array:
    """Return the counts (c) of weighted points, of shape ([member,] *`lattice.shape`).

    Parameters
    ----------
    lattice
        The cells to count in.
    coordinates
        One entry for each axis, with arrays in the shape of `weights`. A position is split
        linearly between the nearest cell centres. An interval (low, high) is spread uniformly, by
        exact overlap with the cells, and must lie within [0, 1] unless its axis is periodic.
    weights
        ([member,] point), on the same device as `coordinates`.
    """
    if weights.ndim == 1:
        batch = [select_coordinate(coordinate, None) for coordinate in coordinates]
        return bin_points(lattice, batch, weights[None])[0]
    xp, axes = namespace(weights), lattice.axes
    shape = [
        _count_difference_cells(axis) if isinstance(coordinate, tuple) else axis.cell_count
        for axis, coordinate in zip(axes, coordinates, strict=True)
    ]
    if is_on_host(weights):
        counts = _scatter_on_host(axes, coordinates, weights, shape)
    else:
        counts = cuda.scatter(_describe_axes(axes), coordinates, weights, shape, MIN_INTERVAL_WIDTH)
    if tuple(shape) == lattice.shape:
        return counts
    for array_axis, (axis, coordinate) in enumerate(zip(axes, coordinates, strict=True), 1):
        if isinstance(coordinate, tuple):
            unwrapped = xp.moveaxis(counts.cumsum(axis=array_axis), array_axis, 0)[:-2]
            periods = unwrapped.reshape(-1, axis.cell_count, *unwrapped.shape[1:])
            counts = xp.moveaxis(periods.sum(0), 0, array_axis)
    largest = counts.max(axis=tuple(range(1, counts.ndim)), keepdims=True)
    return xp.ascontiguousarray(xp.where(counts > RELATIVE_COUNT_CUTOFF * largest, counts, 0))


def interpolate(axes: Sequence[Axis], values: Array, positions: Sequence[Array]) -> Array:
    """Interpolate linearly between cell centres: the adjoint of binning positions.

    Parameters
    ----------
    axes
        The axes to interpolate along.
    values
        ([member,] *cell counts of axes, *trailing_shape).
    positions
        For each axis, the points' positions on the unit interval: (point,), or for a batch
        (member, point) or (1, point).

    Returns
    -------
    Array
        ([member,] point, *trailing_shape).
    """
    if positions[0].ndim == 1:
        return interpolate(axes, values[None], [position[None] for position in positions])[0]
    xp, trailing_shape = namespace(values), values.shape[1 + len(axes) :]
    points_shape = len(values), positions[0].shape[1]
    positions = [
        position if len(position) == len(values) else xp.broadcast_to(position, points_shape)
        for position in positions
    ]
    table = xp.ascontiguousarray(values.reshape(len(values), -1, math.prod(trailing_shape)), float)
    if is_on_host(values):
        result = _gather_on_host(axes, table, positions)
    else:
        result = cuda.gather(_describe_axes(axes), table, positions)
    return result.reshape(*points_shape, *trailing_shape)


def search_sorted(ascending: Array, values: Array) -> Array:
    """Count the entries of `ascending`, ([member,] entry), that are less than each of `values`.

    For a batch, `values` has shape (member, ...) or (1, ...). The bisection has no branches, which
    make `np.searchsorted` three times slower on unsorted values.
    """
    xp, entry_count = namespace(ascending), ascending.shape[-1]
    bit_count = entry_count.bit_length()
    padded = xp.full((*ascending.shape[:-1], 2**bit_count), np.inf)
    padded[..., :entry_count] = ascending
    starts = xp.arange(0, padded.size, 2**bit_count).reshape(-1, *[1] * (values.ndim - 1))
    index = starts + xp.zeros(values.shape, int)
    for bit in reversed(range(bit_count)):
        index += 2**bit * (padded.reshape(-1)[2**bit - 1 :].take(index) < values)
    return index - starts


def sum_by_index(indices: Array, weights: Array, size: int) -> Array:
    """Apply a weighted `bincount` to each member: from (member, point) to (member, `size`)."""
    member_count = len(weights)
    if is_on_host(weights):
        if member_count > 1:
            indices = indices + size * np.arange(member_count)[:, None]
        sums = np.bincount(indices.ravel(), weights.ravel(), member_count * size)
        return sums.reshape(member_count, size)
    cell_count = 2 ** size.bit_length()  # a power of two, so that the cell centres are exact
    centres = (indices + 0.5) / cell_count
    return bin_points(Lattice((), (Axis(cell_count),)), [centres], weights)[:, :size]


def select_coordinate(coordinate: Coordinate, index: Array) -> Coordinate:
    """Index a position, or both ends of an interval."""
    if isinstance(coordinate, tuple):
        return coordinate[0][index], coordinate[1][index]
    return coordinate[index]


def coarsen(counts: Array, shape: Sequence[int]) -> Array:
    """Sum `counts` into the fewer cells of `shape` along its last axes, by exact overlap."""
    xp = namespace(counts)
    for array_axis, cell_count in zip(range(-len(shape), 0), shape, strict=True):
        fine = xp.moveaxis(counts, array_axis, 0)
        if len(fine) % cell_count == 0:
            merged = sum(
                fine[start :: len(fine) // cell_count] for start in range(len(fine) // cell_count)
            )
        else:
            edges = xp.arange(cell_count + 1) * (len(fine) / cell_count)
            cell = xp.minimum(edges.astype(int), len(fine) - 1)
            excess_fraction = (cell + 1 - edges).reshape(-1, *[1] * (fine.ndim - 1))
            merged = xp.diff(fine.cumsum(axis=0)[cell] - excess_fraction * fine[cell], axis=0).clip(
                0, None
            )
        counts = xp.moveaxis(merged, 0, array_axis)
    return xp.ascontiguousarray(counts)


def _describe_axes(axes: Sequence[Axis]) -> list[cuda.AxisCells]:
    return [cuda.AxisCells(axis.cell_count, axis.edge == "periodic") for axis in axes]


def _count_difference_cells(axis: Axis) -> int:
    """Return the length that holds the interval taps of `axis`: two periods if it is periodic."""
    return axis.cell_count * (2 if axis.edge == "periodic" else 1) + 2


def _scatter_on_host(
    axes: Sequence[Axis], coordinates: Sequence[Coordinate], weights: Array, shape: Sequence[int]
) -> Array:
    counts = np.zeros((len(weights), *shape))
    for chunk in _iter_chunks(*weights.shape):
        taps = [
            _compute_interval_taps(axis, coordinate[0][chunk], coordinate[1][chunk])
            if isinstance(coordinate, tuple)
            else _compute_linear_taps(axis, coordinate[chunk])
            for axis, coordinate in zip(axes, coordinates, strict=True)
        ]
        taps[0] = [(cell, fraction * weights[chunk]) for cell, fraction in taps[0]]
        for index, fraction in _combine_taps(taps, shape):
            np.add.at(counts[chunk[0]].reshape(-1), index.ravel(), fraction.ravel())
    return counts


def _gather_on_host(axes: Sequence[Axis], table: Array, positions: Sequence[Array]) -> Array:
    """Interpolate `table`, of shape (member, cell, column), to shape (member, point, column)."""
    column_count = table.shape[-1]
    result = np.zeros((*positions[0].shape, column_count))
    for chunk in _iter_chunks(*positions[0].shape):
        taps = [
            _compute_linear_taps(axis, position[chunk])
            for axis, position in zip(axes, positions, strict=True)
        ]
        cells = table[chunk[0]].reshape(-1, column_count)
        for index, fraction in _combine_taps(taps, [axis.cell_count for axis in axes]):
            terms = cells.take(index, axis=0)
            if column_count <= MAX_LOOPED_COLUMNS:
                for column in range(column_count):
                    terms[..., column] *= fraction
            else:
                terms *= fraction[..., None]
            result[chunk] += terms
    return result


def _iter_chunks(member_count: int, point_count: int) -> Iterator[tuple[slice, slice]]:
    """Cut an array of shape (member, point) into blocks of about `HOST_CHUNK_SIZE` entries."""
    member_step = max(1, HOST_CHUNK_SIZE // max(point_count, 1))
    for member in range(0, member_count, member_step):
        for point in range(0, point_count, HOST_CHUNK_SIZE):
            yield slice(member, member + member_step), slice(point, point + HOST_CHUNK_SIZE)


def _compute_linear_taps(axis: Axis, position: Array) -> Taps:
    """Split each `position` linearly between the two nearest cell centres of `axis`."""
    xp = namespace(position)
    fractional_index = position * axis.cell_count - 0.5
    if axis.edge == "periodic":
        floor = xp.floor(fractional_index)
        left = floor.astype(int) % axis.cell_count
        right = (left + 1) % axis.cell_count
    else:
        fractional_index = fractional_index.clip(0, axis.cell_count - 1)
        floor = xp.minimum(xp.floor(fractional_index), axis.cell_count - 2)
        left = floor.astype(int)
        right = left + 1
    fractional_index -= floor
    return [(left, 1 - fractional_index), (right, fractional_index)]


def _compute_interval_taps(axis: Axis, low: Array, high: Array) -> Taps:
    """Return the first differences of a uniform density from `low` to `high` on `axis`."""
    width = ((high - low) * axis.cell_count).clip(MIN_INTERVAL_WIDTH, axis.cell_count)
    start = low * axis.cell_count
    start = (
        start % axis.cell_count
        if axis.edge == "periodic"
        else np.minimum(start, axis.cell_count - width)
    )
    taps = []
    for end, height in ((start, 1 / width), (start + width, -1 / width)):
        cell = end.astype(int)
        next_cell_part = (end - cell) * height
        taps += [(cell, height - next_cell_part), (cell + 1, next_cell_part)]
    return taps


def _combine_taps(taps: Sequence[Taps], shape: Sequence[int]) -> Taps:
    """Combine the taps of each axis into taps on the flattened array of shape (member, *shape)."""
    combined, member_count = taps[0], len(taps[0][0][0])
    if member_count > 1:
        starts = shape[0] * np.arange(member_count)[:, None]
        combined = [(starts + index, fraction) for index, fraction in combined]
    for axis_taps, cell_count in zip(taps[1:], shape[1:], strict=True):
        offsets = [(index * cell_count, fraction) for index, fraction in combined]
        combined = [
            (offset + cell, fraction * axis_fraction)
            for offset, fraction in offsets
            for cell, axis_fraction in axis_taps
        ]
    return combined
