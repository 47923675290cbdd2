"""A conditional density on the unit box, linear between the cell centres of a lattice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldfit.distributions.segments import KnotTable, PartialSegments, get_knots
from fieldfit.distributions.stencil import Stencil
from fieldfit.frames.cdf_transform import invert_linear_mass
from fieldfit.frames.frame import get_cell_centres
from fieldfit_kernels.axis import Axis

MIN_QUADRATURE_NODES = {1: 512, 2: 64}
"""Along each y axis, by the number of y. A frame's inverse is steep near the ends of the box, so
the mean needs more nodes than a coarse lattice has cells."""


@dataclass(frozen=True)
class UnitDensity:
    """The queries of one density. `x` holds positions on the x axes, each of shape (row, 1)."""

    axes: tuple[Axis, ...]
    x_ndim: int
    values: np.ndarray

    def cdf(self, x: Sequence[np.ndarray], positions: np.ndarray) -> np.ndarray:
        """Integrate along the one y axis from 0 to `positions`, which broadcast with `x`."""
        return np.where(positions >= 1, 1, self.integrate_last_axis(x, positions).clip(0, 1))

    def quantile(self, x: Sequence[np.ndarray], levels: np.ndarray) -> np.ndarray:
        """Return the positions at which `cdf` reaches `levels`."""
        stencil, knots = self._locate(x), get_knots(self.axes[-1].cell_count, np)
        index = _search_rows(stencil, self._knot_table.integrals, levels) - 1
        index = index.clip(0, len(knots) - 2)
        integral, lower, upper = self._read_segments(stencil, index)
        start, end = knots[index], knots[index + 1]
        slope = (upper - lower) / (end - start)
        length = invert_linear_mass((levels - integral).clip(0), lower, slope)
        inside = np.minimum(start + length, end)
        positions: np.ndarray = np.where(levels >= 1, 1, inside)
        return positions

    def sample(
        self, x: Sequence[np.ndarray], shape: tuple[int, int], rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return random positions of `shape` (row, count) on each y axis.

        The density is a mixture of triangles on the cell centres: draw a cell, then an offset.
        """
        y_shape = self.values.shape[self.x_ndim :]
        cells = np.unravel_index(self.search_cells(x, rng.random(shape)), y_shape)
        positions = []
        for axis, cell in zip(self.axes[self.x_ndim :], cells, strict=True):
            position = (cell + 0.5 + rng.triangular(-1, 0, 1, shape)) / axis.cell_count
            reflected = 1 - abs(1 - abs(position))
            positions.append(position % 1 if axis.edge == "periodic" else reflected)
        return positions

    def search_cells(self, x: Sequence[np.ndarray], levels: np.ndarray) -> np.ndarray:
        """Return the first flattened y cell at which the cumulative mass reaches `levels`."""
        table = self._cumulative_masses
        return _search_rows(self._locate(x), table, levels).clip(max=table.shape[-1] - 1)

    def read_cell_masses(
        self, x: Sequence[np.ndarray], index: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mass below the cells `index` of the one y, and the mass in them."""
        cell_count = self.axes[-1].cell_count
        stencil = self._locate(x).append_index(index, cell_count)
        masses = stencil.interpolate(self.values) / cell_count
        return stencil.interpolate(self._cumulative_masses) - masses, masses

    def integrate_last_axis(
        self, earlier: Sequence[np.ndarray], positions: np.ndarray
    ) -> np.ndarray:
        """Integrate from 0 to `positions` on the last axis, at positions on the `earlier` ones."""
        segments = PartialSegments.from_positions(self.axes[-1].cell_count, positions)
        stencil = Stencil.from_positions(self.axes[:-1], earlier)
        integral, lower, upper = self._read_segments(stencil, segments.index)
        return np.asarray(integral + segments.lower_weight * lower + segments.upper_weight * upper)

    @cached_property
    def quadrature_nodes(self) -> tuple[np.ndarray, ...]:
        """The nodes of a midpoint rule on each y axis, shaped to broadcast."""
        y_axes, nodes = self.axes[self.x_ndim :], []
        for axis in y_axes:
            half_cell_count = 2 * axis.cell_count
            refinement = math.ceil(MIN_QUADRATURE_NODES[len(y_axes)] / half_cell_count)
            nodes.append(get_cell_centres(refinement * half_cell_count))
        return np.ix_(*nodes)

    def compute_node_masses(self, x: Sequence[np.ndarray]) -> np.ndarray:
        """Return the probability around each of `quadrature_nodes`, of shape (row, *nodes)."""
        y_axes = self.axes[self.x_ndim :]
        masses = self._locate([position.ravel() for position in x]).interpolate(
            self.values, len(y_axes)
        )
        for number, (axis, nodes) in enumerate(zip(y_axes, self.quadrature_nodes, strict=True), 1):
            stencil = Stencil.from_positions([axis], [nodes.ravel()])
            refined = stencil.interpolate(np.moveaxis(masses, number, 0), len(y_axes))
            masses = np.moveaxis(refined, 0, number) / nodes.size
        return np.asarray(masses)

    def _locate(self, x: Sequence[np.ndarray]) -> Stencil:
        return Stencil.from_positions(self.axes[: self.x_ndim], x)

    def _read_segments(self, stencil: Stencil, index: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the integral up to the segments at `index`, and their lower and upper heights."""
        table = self._knot_table
        lower, upper = (
            stencil.append_index(i, table.heights.shape[-1]) for i in (index, index + 1)
        )
        return (
            lower.interpolate(table.integrals),
            lower.interpolate(table.heights),
            upper.interpolate(table.heights),
        )

    @cached_property
    def _knot_table(self) -> KnotTable:
        return KnotTable.from_cells(self.axes[-1], np.ascontiguousarray(self.values))

    @cached_property
    def _cumulative_masses(self) -> np.ndarray:
        """The running sum of the probability over the flattened y cells, for each x cell."""
        flat = self.values.reshape(*self.values.shape[: self.x_ndim], -1)
        return np.ascontiguousarray(flat.cumsum(axis=-1) / flat.shape[-1])


def _search_rows(stencil: Stencil, table: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Count the entries below `levels` in the ascending rows of `table`, interpolated along x."""
    if not stencil.axes:
        return np.searchsorted(table, levels)
    size, count = table.shape[-1], np.zeros(levels.shape, int)
    for bit in reversed(range(size.bit_length())):
        candidate = np.minimum(count + 2**bit, size)
        entry = stencil.append_index(candidate - 1, size).interpolate(table)
        count = np.where(entry < levels, candidate, count)
    return count
