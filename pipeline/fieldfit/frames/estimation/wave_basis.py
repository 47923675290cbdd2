"""The basis of the ridge regression: products of cosine waves and a linear term along each axis.

Rows in one cell of the table share a row of the design matrix, at their mean position. Such an
occupied cell is a *site*, so the matrices do not grow with the number of rows.
"""

from dataclasses import dataclass
from functools import cache, reduce
from typing import Self

import numpy as np

from fieldfit.frames.estimation.predictors import TABLE_CELL_COUNTS, Predictors
from fieldfit.frames.frame import get_cell_centres
from fieldfit.observations.padding import take_rows
from fieldfit_kernels.backend import Array, namespace, to_host
from fieldfit_kernels.binning import interpolate, sum_by_index

WAVE_COUNTS = {1: (3, 4, 6, 8, 12, 16, 24, 32, 48, 64), 2: tuple(range(3, 15)), 3: (3, 4, 5)}
"""The possible numbers of functions along each axis, by the number of axes. Members with equal
numbers are fitted together."""
ROWS_PER_TERM = 3
"""The basis has about one term for this many rows, so that leverages stay well below 1."""
MAX_GRAM_OPERATIONS = 5e7
"""The limit on sites × terms², which keeps a Gram matrix to a few milliseconds."""
WAVE_MARGIN = 0.1
"""The fraction of the cosines' interval beyond each end of the axis, so that a fit can have a slope
at the ends."""
LINEAR_TERM_ORDER, MIN_ROUGHNESS = 0.1, 1e-4
"""A term's penalty is its squared wave number, squared. These leave the constant and the linear
terms all but free."""


@dataclass(frozen=True)
class WaveBasis:
    """The basis functions of a batch, on the table and at the sites."""

    axis_bases: tuple[Array, ...]
    """For each axis, (member, cell, function)."""
    sites: Array
    """(member, row): each row's index among its member's sites."""
    design: Array
    """(member, site, term)."""
    prior_scales: Array
    """(term,): the prior standard deviation of each coefficient, up to a common factor."""

    @classmethod
    def from_predictors(cls, predictors: Predictors, wave_count: int) -> Self:
        """Build the basis with `wave_count` functions along each axis."""
        xp, is_row = namespace(predictors.weights), (predictors.weights > 0).astype(float)
        cells, is_occupied = _find_occupied_cells(predictors)
        site_numbers = is_occupied.cumsum(axis=1)
        sites = xp.maximum(take_rows(site_numbers, cells) - 1, 0)
        site_count = int(site_numbers[:, -1].max())
        row_counts = xp.maximum(sum_by_index(sites, is_row, site_count), 1)
        axes = predictors.create_axes(TABLE_CELL_COUNTS[predictors.ndim])
        axis_bases, factors = [], []
        for axis, position, linear_term in zip(
            axes, predictors.positions, predictors.linear_terms, strict=True
        ):
            basis = xp.empty((*linear_term.shape, wave_count))
            basis[...] = xp.asarray(create_waves(axis.cell_count, wave_count, axis.edge))
            if axis.edge != "periodic":
                basis[..., -1] = linear_term
            site_positions = sum_by_index(sites, position * is_row, site_count) / row_counts
            axis_bases.append(basis)
            factors.append(interpolate([axis], basis, [site_positions]))
        prior_scales = xp.asarray(_compute_roughness(predictors.periodic_flags, wave_count) ** -0.5)
        return cls(tuple(axis_bases), sites, reduce(_multiply_factors, factors), prior_scales)

    @property
    def wave_count(self) -> int:
        return int(self.axis_bases[0].shape[2])

    def sum_over_sites(self, values: Array) -> Array:
        """Sum `values`, (member, row), to shape (member, site)."""
        return sum_by_index(self.sites, values, self.design.shape[1])

    def tabulate(self, coefficients: Array) -> Array:
        """Evaluate `coefficients`, (member, term), on the table: (member, *cell counts)."""
        table = coefficients
        for basis in self.axis_bases:
            table = (basis @ table.reshape(len(basis), basis.shape[2], -1)).swapaxes(1, 2)
        return table.reshape(len(table), *(basis.shape[1] for basis in self.axis_bases))


def choose_wave_counts(predictors: Predictors) -> np.ndarray:
    """Return, on the host, the number of functions along each axis that each member supports."""
    site_counts = to_host(_find_occupied_cells(predictors)[1].sum(axis=1))
    term_counts = np.minimum(
        predictors.sample_sizes / ROWS_PER_TERM, np.sqrt(MAX_GRAM_OPERATIONS / site_counts)
    )
    choices = np.array(WAVE_COUNTS[predictors.ndim])
    return np.asarray(
        choices[np.searchsorted(choices[:-1], np.floor(term_counts ** (1 / predictors.ndim)))]
    )


@cache
def create_waves(cell_count: int, wave_count: int, edge: str) -> np.ndarray:
    """Return a constant and the smoothest waves at the cell centres, of shape (cell, wave)."""
    centres, index = get_cell_centres(cell_count), np.arange(wave_count)
    if edge == "periodic":
        half_turns = np.outer(centres, index + index % 2) - (index % 2) / 2
    else:
        half_turns = np.outer(WAVE_MARGIN + (1 - 2 * WAVE_MARGIN) * centres, index)
    return np.asarray(np.cos(np.pi * half_turns))


def _find_occupied_cells(predictors: Predictors) -> tuple[Array, Array]:
    """Return each row's flat cell index, and whether each cell, (member, cell), holds a row."""
    cell_count = TABLE_CELL_COUNTS[predictors.ndim]
    indices = [
        (position * cell_count).astype(int).clip(0, cell_count - 1)
        for position in predictors.positions
    ]
    cells = reduce(lambda flat, index: flat * cell_count + index, indices)
    is_row = (predictors.weights > 0).astype(float)
    return cells, sum_by_index(cells, is_row, cell_count**predictors.ndim) > 0


def _multiply_factors(first: Array, second: Array) -> Array:
    return (first[..., None] * second[..., None, :]).reshape(*first.shape[:2], -1)


@cache
def _compute_roughness(periodic_flags: tuple[bool, ...], wave_count: int) -> np.ndarray:
    """Return each term's penalty. In a product, a linear term counts as the smoothest wave."""
    axis_orders = [
        np.append(np.arange(wave_count - 1), wave_count - 1 if is_periodic else LINEAR_TERM_ORDER)
        for is_periodic in periodic_flags
    ]
    orders = np.array(np.meshgrid(*axis_orders, indexing="ij"), float).reshape(len(axis_orders), -1)
    is_product = (orders > 0).sum(axis=0) > 1
    orders[(orders == LINEAR_TERM_ORDER) & is_product] = 1
    return np.asarray(np.maximum((orders**2).sum(axis=0) ** 2, MIN_ROUGHNESS))
