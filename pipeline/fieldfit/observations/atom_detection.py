"""Detection of point masses (atoms), such as zero rainfall or a sensor's upper limit."""

from collections.abc import Sequence

import numpy as np

from fieldfit.observations.padding import (
    Selection,
    find_members,
    pad_rows,
    search_sorted,
    take_rows,
)
from fieldfit.observations.quantiles import Marginal
from fieldfit.observations.quantization import TIED_MASS
from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import Array, namespace, to_host

MIN_ATOM_SHARE, MIN_ATOM_ROWS = 0.03, 8
"""A point mass holds this share and this number of the rows. A smaller one may be a chance tie."""
MIN_ATOM_RATIO = 8
"""It also holds this many times the rows of each neighbour and of the median value, which the
values of a rounded continuous distribution do not."""
MIN_ZERO_TO_NEIGHBOUR, MIN_ZERO_TO_MEDIAN = 0.6, 4
"""A minimum of 0 needs only these ratios, since trace amounts crowd the next step. Rounding a flat
density gives 0 half the rows of its neighbour, and an even scale gives it the median's."""
MAX_BOUND_GAP = 0.5
"""An atom at an end of the rows bounds the others if it is within this share of their range. One
further away, such as a code for "missing", says nothing of their support."""
BOUND_DIGITS = 3
"""Half a detected step is rounded to this many digits, so that datasets share their bounds."""
MIN_CONTINUOUS_VALUES = 5
"""With fewer other values than this, all of them tied, the whole column is discrete."""


def detect_point_masses(marginal: Marginal, is_periodic: bool = False) -> np.ndarray:
    """Return, on the host, each member's point masses: (member, atom), padded with +inf.

    `marginal` weighs each value by its number of rows.

    >>> detect_point_masses(Marginal(np.arange(7.0)[None], np.array([[20.0, 1, 1, 1, 1, 1, 1]])))
    array([[0.]])
    """
    xp, member_count = namespace(marginal.masses), len(marginal.masses)
    thresholds = xp.maximum(MIN_ATOM_SHARE * marginal.masses.sum(axis=1), MIN_ATOM_ROWS)
    members = find_members(marginal.masses.max(axis=1) >= thresholds)
    if not len(members):
        return np.empty((member_count, 0))
    subset = marginal.select_members(members)
    masses, sizes = subset.masses, subset.sizes
    median_rank = masses.shape[1] - sizes + (sizes - 1) // 2  # padding sorts first
    median_masses = take_rows(xp.sort(masses, axis=1), median_rank[:, None])
    padded = pad_rows(masses, 1, 1)
    backgrounds = xp.maximum(xp.maximum(padded[:, :-2], padded[:, 2:]), median_masses)
    is_atom = masses >= MIN_ATOM_RATIO * backgrounds
    is_atom[:, 0] |= (
        (subset.values[:, 0] == 0)
        & (not is_periodic)  # a circle has no minimum
        & (masses[:, 0] >= MIN_ZERO_TO_NEIGHBOUR * padded[:, 2])
        & (masses[:, 0] >= MIN_ZERO_TO_MEDIAN * median_masses[:, 0])
    )
    is_atom &= masses >= thresholds[members, None]
    other_counts, other_masses = sizes - is_atom.sum(axis=1), (masses * ~is_atom).sum(axis=1)
    is_mixed = (other_counts >= MIN_CONTINUOUS_VALUES) | (other_masses < TIED_MASS * other_counts)
    is_atom &= is_mixed[:, None]
    if not is_atom.any():
        return np.empty((member_count, 0))
    selection = Selection.from_mask(is_atom)
    atoms = to_host(xp.where(selection.is_entry, selection.take(subset.values), np.inf))
    point_masses = np.full((member_count, atoms.shape[1]), np.inf)
    point_masses[members] = atoms
    return point_masses


def match_point_masses(marginal: Marginal, atoms: Sequence[float]) -> np.ndarray:
    """Return the declared `atoms` as each member's rows spell them, of shape (member, atom)."""
    xp, columns = namespace(marginal.values), []
    for atom in atoms:
        nearest = abs(marginal.values - atom).argmin(axis=1)[:, None]
        columns.append(take_rows(marginal.values, nearest)[:, 0])
    values = to_host(xp.stack(columns, axis=1))
    with np.errstate(over="ignore"):  # a float32 column holds 0.1 as 0.10000000149
        return np.where(values == np.array(atoms, np.float32), values, atoms)


def infer_bounds(
    point_masses: np.ndarray, ranges: np.ndarray, steps: np.ndarray, bounds: tuple[float, float]
) -> np.ndarray:
    """Return the bounds of each member's continuous part, of shape (member, 2).

    An atom at or beyond an end of the continuous `ranges` is a limit, such as no rain or a full
    gauge. If y is rounded, the half step next to the atom is recorded as the atom, and is excluded.

    >>> infer_bounds(np.array([[0.0]]), np.array([[0.1, 30]]), np.array([0.1]), (-np.inf, np.inf))
    array([[0.05,  inf]])
    """
    inferred = np.tile(np.array(bounds), (len(ranges), 1))
    for member in np.flatnonzero(np.isfinite(point_masses).any(axis=1)):
        atoms, half_step = point_masses[member], float(f"{steps[member] / 2:.{BOUND_DIGITS}g}")
        atoms = atoms[np.isfinite(atoms)]
        for side, sign in ((0, 1), (-1, -1)):
            gap = sign * (ranges[member, side] - atoms[side])
            if 0 < gap <= MAX_BOUND_GAP * np.ptp(ranges[member]) + 2 * half_step:
                inferred[member, side] = atoms[side] + sign * (half_step if gap > half_step else 0)
    return inferred


def get_point_mass_indices(values: Array, point_masses: np.ndarray) -> Array:
    """Return the index in `point_masses` of each of `values` (member, row), or -1 if it is none."""
    xp = namespace(values)
    atoms = pad_rows(xp.asarray(point_masses), 0, 1, np.inf)
    indices = search_sorted(atoms, values)
    return xp.where(take_rows(atoms, indices) == values, indices, -1)


def remove_point_masses(rows: Rows, point_masses: np.ndarray) -> Rows:
    """Return the rows whose last axis is not on one of `point_masses`."""
    if not point_masses.size:
        return rows
    return rows.filter_rows(get_point_mass_indices(rows.values[-1], point_masses) < 0)
