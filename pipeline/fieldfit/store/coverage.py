"""How well the store's axes suit a density: the mass that they cover, and that they blur."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from fieldfit.distributions.base import Distribution
from fieldfit.distributions.grid import OutputGridAxis

UNRESOLVED_PEAK_RATIO = 1.5
"""A cell is an unresolved peak if its density is this many times the mean of its neighbours'. For
a Gaussian that takes cells of about one standard deviation, which lower its peak by up to 17%."""
SLICE_CELLS = 2**17
"""Tables are measured together up to this many cells, so that temporaries stay in the cache."""


@dataclass(frozen=True)
class AtomTable:
    """The point masses of one run."""

    values: NDArray[np.float64]
    masses: NDArray[np.float64]
    """At the centres of the x cells, with a last axis of `values`."""


def tabulate_atoms(
    distribution: Distribution, x_axes: Sequence[OutputGridAxis]
) -> AtomTable | None:
    """Return the point masses of `distribution` on `x_axes`, if it has any."""
    if not len(distribution.atom_values):
        return None
    grids = np.meshgrid(*(axis.centres for axis in x_axes), indexing="ij")
    masses = distribution.compute_atom_shares([grid.ravel() for grid in grids])
    x_shape = [len(axis.centres) for axis in x_axes]
    return AtomTable(distribution.atom_values, masses.reshape(*x_shape, -1))


def measure_tables(
    tables: Sequence[NDArray[np.float64]],
    atoms: Sequence[AtomTable | None],
    y_axes: Sequence[OutputGridAxis],
) -> tuple[list[float], list[float]]:
    """Return the covered mass and the unresolved mass of each table.

    The first is the probability on the y cells, at the x where it is smallest. The second is the
    probability in unresolved peaks other than point masses, at the x where it is largest.
    """
    volumes = compute_cell_volumes(y_axes).ravel()
    covered_masses, unresolved_masses = list[float](), list[float]()
    slice_size = max(1, SLICE_CELLS // tables[0].size)
    for start in range(0, len(tables), slice_size):
        part = slice(start, start + slice_size)
        stacked = np.array(tables[part], np.float64)
        shape = (len(stacked), -1, len(volumes))
        covered_masses += np.einsum("rxy,y->rx", stacked.reshape(shape), volumes).min(1).tolist()
        for table, atom_table in zip(stacked, atoms[part], strict=True):
            subtract_atoms(table, atom_table, y_axes[-1])
        unresolved = np.zeros(len(stacked))
        for position, axis in enumerate(y_axes, -len(y_axes)):
            if not axis.is_lattice:
                peaks = select_peaks(stacked, position, UNRESOLVED_PEAK_RATIO).reshape(shape)
                unresolved = np.maximum(unresolved, np.einsum("rxy,y->rx", peaks, volumes).max(1))
        unresolved_masses += unresolved.tolist()
    return covered_masses, unresolved_masses


def compute_cell_volumes(axes: Sequence[OutputGridAxis]) -> NDArray[np.float64]:
    return np.asarray(reduce(np.multiply.outer, [np.diff(axis.edges) for axis in axes]))


def subtract_atoms(
    table: NDArray[np.float64], atoms: AtomTable | None, y_axis: OutputGridAxis
) -> None:
    """Remove the point masses from the cells of `table` that hold them, in place."""
    if atoms is None:
        return
    edges = y_axis.edges
    for value, masses in zip(atoms.values, np.moveaxis(atoms.masses, -1, 0), strict=True):
        if edges[0] <= value <= edges[-1]:
            cell = np.searchsorted(edges[1:-1], value, "right")
            table[..., cell] -= masses / (edges[cell + 1] - edges[cell])


def select_peaks(tables: NDArray[np.float64], axis: int, ratio: float) -> NDArray[np.float64]:
    """Return `tables` where they exceed `ratio` times their neighbours along `axis`, else 0."""
    from scipy.ndimage import correlate1d

    threshold = correlate1d(tables, [ratio / 2, 0, ratio / 2], axis=axis, mode="nearest")
    return np.asarray(np.multiply(tables, tables > threshold, out=threshold))
