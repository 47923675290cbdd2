"""Tabulation of lattice values on an output grid: at each x centre, averaged over each y cell.

Positions and weights depend only on the frame and the grid. A tabulator computes them once, and
then maps any number of value arrays, such as posterior draws.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fieldfit.distributions.grid import OutputGrid, OutputGridAxis
from fieldfit.distributions.segments import KnotTable, PartialSegments
from fieldfit.distributions.stencil import Stencil, insert_draw_axes
from fieldfit.frames.extended_frame import transform_y
from fieldfit.frames.frame import Frame
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, namespace

MIN_SLICES, MAX_SLICES = 2, 8
"""The range of the number of midpoint nodes in an output cell of the first of two y. Within it,
the widest output cell has one node for each lattice cell."""


@dataclass(frozen=True)
class AlignedTabulator:
    """For a grid whose y cells are those of the lattice: their values are only rescaled."""

    grid_shape: tuple[int, ...]
    x_stencil: Stencil
    scale: float
    """The reciprocal of the volume of the y box."""

    def __call__(self, *parameters: Array) -> Array:
        (values,) = parameters
        y_ndim = len(self.grid_shape) - len(self.x_stencil.shape)
        rows = self.x_stencil.interpolate(values, y_ndim) * self.scale
        return rows.reshape(*values.shape[: -len(self.grid_shape)], *self.grid_shape)


@dataclass(frozen=True)
class IntegratingTabulator:
    """Integrates exactly along the last y, on *lines* through nodes on the earlier axes.

    The nodes are the x centres, and for two y the midpoints of slices of the first y's cells.
    """

    grid_shape: tuple[int, ...]
    last_axis: Axis
    line_stencil: Stencil
    edges: PartialSegments
    """The cell edges of the last y on each line, of shape ([member,] line or 1, edge)."""
    slice_weights: Array | None
    """For two y, the quadrature weights, of shape ([member,] x centre and y cell, slice, 1)."""
    inverse_volumes: Array
    """The reciprocal of the volume of each y cell, in the data's units."""

    def __call__(self, *parameters: Array) -> Array:
        (values,) = parameters
        xp, batch_shape = namespace(values), values.shape[: -len(self.grid_shape)]
        table = KnotTable.from_cells(self.last_axis, self.line_stencil.interpolate(values, 1))
        heights, (*line_shape, knot_count) = table.heights.ravel(), table.heights.shape

        def align(array: Array) -> Array:
            return insert_draw_axes(array, len(batch_shape), 2)

        line_starts = xp.arange(0, heights.size, knot_count).reshape(*line_shape, 1)
        index = line_starts + align(self.edges.index)
        integrals = table.integrals.take(index)
        for offset, weight in enumerate((self.edges.lower_weight, self.edges.upper_weight)):
            term = heights[offset:].take(index)
            term *= align(weight)
            integrals += term
        masses = xp.maximum(integrals[..., 1:] - integrals[..., :-1], 0)
        if self.slice_weights is not None:
            masses = masses.reshape(*batch_shape, *self.slice_weights.shape[-3:-1], -1)
            masses = (masses * insert_draw_axes(self.slice_weights, len(batch_shape), 3)).sum(-2)
        masses = masses.reshape(*batch_shape, *self.grid_shape)
        masses *= self.inverse_volumes
        return masses


type LatticeTabulator = AlignedTabulator | IntegratingTabulator


def build_lattice_tabulator(
    frame: Frame, axes: Sequence[Axis], grid: OutputGrid, xp: Any
) -> LatticeTabulator:
    """Prepare tabulation on `grid` for a lattice with `axes` in `frame`, in the namespace `xp`."""
    y_axes = list(grid.values())[frame.x_ndim :]
    grid_shape = tuple(axis.cell_count for axis in grid.values())
    x = _upload_x_centres(frame, grid, xp)
    nodes = frame.forward(x)[0]
    if _is_aligned(frame, axes, y_axes):
        volume = math.prod(float(axis.edges[-1] - axis.edges[0]) for axis in y_axes)
        stencil = Stencil.from_positions(axes[: frame.x_ndim], nodes)
        return AlignedTabulator(grid_shape, stencil, 1 / volume)
    slice_weights = None
    if len(y_axes) == 2:
        edges = _transform_edges(frame, x, nodes, y_axes[0], xp)
        sliced, slice_weights = _slice_cells([*x, *nodes], edges, axes[-2].cell_count)
        x, nodes = sliced[: len(x)], sliced[len(x) :]
    edges = _transform_edges(frame, x, nodes, y_axes[-1], xp)
    volumes = reduce(np.multiply.outer, (np.diff(axis.edges) for axis in y_axes))
    return IntegratingTabulator(
        grid_shape,
        axes[-1],
        Stencil.from_positions(axes[:-1], nodes),
        PartialSegments.from_positions(axes[-1].cell_count, edges),
        slice_weights,
        xp.asarray(1 / volumes),
    )


def transform_x_centres(frame: Frame, grid: OutputGrid, xp: Any) -> list[Array]:
    """Return the positions of all x centres of `grid` on each x axis, as ([member,] centre)."""
    return frame.forward(_upload_x_centres(frame, grid, xp))[0]


def _upload_x_centres(frame: Frame, grid: OutputGrid, xp: Any) -> list[Array]:
    x_axes = list(grid.values())[: frame.x_ndim]
    centres = np.meshgrid(*(axis.centres for axis in x_axes), indexing="ij")
    return [_upload_points(frame, values.ravel(), xp) for values in centres]


def _upload_points(frame: Frame, values: np.ndarray, xp: Any) -> Array:
    """Return `values` in the namespace `xp`, with a member axis if `frame` is a batch."""
    is_batch = getattr(frame.transforms[0].origin, "ndim", 0)
    return xp.asarray(values[None] if is_batch else values)


def _is_aligned(frame: Frame, axes: Sequence[Axis], y_axes: Sequence[OutputGridAxis]) -> bool:
    return all(
        y_axis.is_lattice
        and y_axis.cell_count == axis.cell_count
        and not (transform.cdf or transform.extrapolation)
        and (transform.low, transform.high) == (y_axis.edges[0], y_axis.edges[-1])
        for y_axis, axis, transform in zip(
            y_axes, axes[frame.x_ndim :], frame.transforms[frame.x_ndim :], strict=True
        )
    )


def _transform_edges(
    frame: Frame, x: Sequence[Array], nodes: Sequence[Array], axis: OutputGridAxis, xp: Any
) -> Array:
    """Return the positions of the edges of `axis` at `nodes`, as ([member,] node or 1, edge)."""
    x, nodes = ([array[..., None] for array in arrays] for arrays in (x, nodes))
    edges = _upload_points(frame, axis.edges[None], xp)
    return transform_y(frame, x, nodes, edges)[0].clip(0, 1)


def _slice_cells(x: Sequence[Array], edges: Array, cell_count: int) -> tuple[list[Array], Array]:
    """Return the nodes and weights of a midpoint rule between `edges`, at each position of `x`.

    Each member has its own number of slices, and its surplus nodes have weight 0.
    """
    xp, member_shape = namespace(edges), edges.shape[:-2]
    widths = xp.diff(edges)[..., None]
    slice_counts = xp.ceil(widths.max(axis=(-3, -2), keepdims=True) * cell_count)
    slice_counts = slice_counts.clip(MIN_SLICES, MAX_SLICES)
    fractions = (xp.arange(int(slice_counts.max())) + 0.5) / slice_counts
    *nodes, weights = xp.broadcast_arrays(
        *(position[..., None, None] for position in x),
        edges[..., :-1, None] + xp.minimum(fractions, 1) * widths,
        (fractions < 1) * widths / slice_counts,
    )
    weights = weights.reshape(*member_shape, -1, weights.shape[-1], 1)
    return [node.reshape(*member_shape, -1) for node in nodes], weights
