"""A mass function on the integers, for one or two y."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldfit.distributions.base import Tabulator
from fieldfit.distributions.grid import OutputGrid
from fieldfit.distributions.integer_bins import IntegerBins
from fieldfit.distributions.lattice import LatticeDistribution, count_rows
from fieldfit.distributions.stencil import Stencil, insert_draw_axes
from fieldfit.distributions.tabulate import transform_x_centres
from fieldfit_kernels.backend import Array, namespace

LEVEL_TOLERANCE = 1e-13
"""A level this close above a value of the CDF counts as it, so that `quantile` inverts `cdf`."""


@dataclass(frozen=True, eq=False, repr=False)
class DiscreteDistribution:
    """A `Distribution` of whole numbers. The protocol documents the methods.

    `logpdf` is the log probability of the nearest integer, so the pdf is the histogram of the
    mass function, and integrates to 1.
    """

    continuous: LatticeDistribution
    """The density of the bin indices, with one cell for each. Only its cell values are used."""
    bins: tuple[IntegerBins, ...]
    """For each y."""

    @property
    def x_ndim(self) -> int:
        return self.continuous.x_ndim

    @property
    def y_ndim(self) -> int:
        return len(self.bins)

    @property
    def is_periodic(self) -> tuple[bool, ...]:
        return self.continuous.is_periodic

    @property
    def recording_steps(self) -> tuple[float, ...]:
        return *self.continuous.recording_steps[: self.x_ndim], *[1.0] * self.y_ndim

    @property
    def atom_values(self) -> np.ndarray:
        return np.empty(0)

    @property
    def parameters(self) -> tuple[Array, ...]:
        return self.continuous.parameters

    @property
    def batch_key(self) -> Hashable:
        return "discrete", self.continuous.batch_key

    @property
    def sharing_key(self) -> Hashable:
        return self.continuous.sharing_key, id(self.bins)

    @classmethod
    def stack_members(cls, members: Sequence[Self], parameters: Sequence[Array]) -> Self:
        continuous = LatticeDistribution.stack_members([m.continuous for m in members], parameters)
        by_axis = zip(*(member.bins for member in members), strict=True)
        xp = namespace(continuous.values)
        return cls(continuous, tuple(IntegerBins.stack(bins, xp) for bins in by_axis))

    def replace_parameters(self, *parameters: Array) -> Self:
        return type(self)(self.continuous.replace_parameters(*parameters), self.bins)

    def compute_atom_shares(self, x: Sequence[Array]) -> Array:
        return self.continuous.compute_atom_shares(x)

    def logpdf(self, columns: Sequence[Array]) -> Array:
        xp, indices, log_shares = namespace(columns[-1]), [], []
        for bins, y in zip(self.bins, columns[self.x_ndim :], strict=True):
            integers = xp.floor(y + 0.5)
            index, located = bins.locate(integers)
            indices.append(index.astype(float))
            log_shares.append(located.compute_log_share(integers))
        log_masses = self.continuous.logpdf([*columns[: self.x_ndim], *indices])
        return log_masses + insert_draw_axes(sum(log_shares), self.continuous.batch_ndim)

    def probability(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        is_whole = np.all([y == np.floor(y) for y in columns[self.x_ndim :]], axis=0)
        return np.asarray(np.exp(self.logpdf(columns)) * is_whole)

    def cdf(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        integers, x = np.floor(columns[-1]), self.continuous.frame.forward(columns[:-1])[0]
        index, located = self.bins[0].locate(integers)
        below, mass = self.continuous.unit_density.read_cell_masses(x, index)
        return np.asarray((below + mass * located.compute_share_below(integers + 1)).clip(0, 1))

    def quantile(self, x: Sequence[np.ndarray], levels: np.ndarray) -> np.ndarray:
        unit_density, positions = self.continuous.unit_density, self.continuous.transform_x(x)
        lowered = levels * (1 - LEVEL_TOLERANCE)
        index = unit_density.search_cells(positions, np.where(levels < 1, lowered, np.inf))
        below, mass = unit_density.read_cell_masses(positions, index)
        shares = (lowered - below) / np.maximum(mass, np.finfo(float).tiny)
        return self.bins[0].take(index).compute_quantile(np.where(levels < 1, shares.clip(0, 1), 1))

    def mean(self, x: Sequence[np.ndarray]) -> np.ndarray:
        values = self.continuous.values
        bin_means = np.ix_(*(bins.compute_means() for bins in self.bins))
        y_axes = tuple(range(self.x_ndim, values.ndim))
        table = np.stack([(values * means).mean(axis=y_axes) for means in bin_means], axis=-1)
        stencil = self._locate_x(self.continuous.frame.forward(x)[0])
        return np.asarray(stencil.interpolate(table, 1))

    def sample(self, x: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
        shape, positions = (count_rows(x), count), self.continuous.transform_x(x)
        flat_index = self.continuous.unit_density.search_cells(positions, rng.random(shape))
        indices = np.unravel_index(flat_index, [len(bins) for bins in self.bins])
        pairs = zip(self.bins, indices, strict=True)
        return np.stack([bins.take(i).compute_quantile(rng.random(shape)) for bins, i in pairs], -1)

    def build_tabulator(self, grid: OutputGrid) -> Tabulator:
        """Return a tabulator that spreads the mass of each integer k over [k − ½, k + ½]."""
        xp, grid_axes = namespace(self.continuous.values), list(grid.values())
        stencil = self._locate_x(transform_x_centres(self.continuous.frame, grid, xp))
        matrices = []
        for bins, axis in zip(self.bins, grid_axes[self.x_ndim :], strict=True):
            edges = xp.asarray(axis.edges)
            column = IntegerBins(*(a[..., None] for a in (bins.starts, bins.sizes, bins.slopes)))
            shares = xp.diff(column.compute_share_below(edges + 0.5))
            matrices.append(shares / xp.diff(edges))  # ([member,] bin, cell)

        def tabulate(*parameters: Array) -> Array:
            (values,) = parameters
            table = stencil.interpolate(values, self.y_ndim) / math.prod(map(len, self.bins))
            *first, last = (insert_draw_axes(matrix, table.ndim - 2, 2) for matrix in matrices)
            table = first[0].swapaxes(-1, -2) @ table @ last if first else table @ last
            batch_shape = values.shape[: -len(grid_axes)]
            return table.reshape(*batch_shape, *(axis.cell_count for axis in grid_axes))

        return tabulate

    def _locate_x(self, positions: Sequence[Array]) -> Stencil:
        return Stencil.from_positions(self.continuous.axes[: self.x_ndim], positions)
