"""Weighted marginal distributions of a batch, and their quantiles. Each is sorted once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldfit.observations.padding import Selection, search_sorted, sum_by_index, take_rows
from fieldfit_kernels.backend import Array, namespace

type Levels = Sequence[float] | Array
"""Probabilities of shape (level,) or (member, level), on the host or on the device."""

ONE_SIGMA_LEVELS = (0.16, 0.5, 0.84)
"""The levels of a Gaussian's median, and of one standard deviation on either side."""


@dataclass(frozen=True)
class Marginal:
    """The distinct values of each member in ascending order, with the total weight of each."""

    values: Array
    """(member, value). Padding repeats the greatest value."""
    masses: Array
    """(member, value). Positive, and 0 on padding."""

    @cached_property
    def sizes(self) -> Array:
        """(member,): the number of distinct values."""
        return (self.masses > 0).sum(axis=1)

    def compute_quantiles(self, levels: Levels) -> Array:
        """Return quantiles of shape (member, level), continuous in the values and the masses.

        Each value lies at the midpoint of its step of the CDF, and quantiles are linear between.
        """
        xp, knots = namespace(self.values), self._midpoint_levels
        levels = xp.asarray(levels, dtype=float)
        levels = xp.broadcast_to(levels, (len(knots), levels.shape[-1]))
        last = xp.maximum(self.sizes - 1, 0)[:, None]
        above = search_sorted(knots, levels, "right")
        lower, upper = xp.minimum(xp.maximum(above - 1, 0), last), xp.minimum(above, last)
        start_level, start_value = take_rows(knots, lower), take_rows(self.values, lower)
        level_gap = xp.where(upper > lower, take_rows(knots, upper) - start_level, 1.0)
        slope = (take_rows(self.values, upper) - start_value) / level_gap
        return slope * (levels - start_level) + start_value

    def compute_median_and_spread(self) -> tuple[Array, Array]:
        """Return the median and a robust standard deviation, each of shape (member,)."""
        low, median, high = self.compute_quantiles(ONE_SIGMA_LEVELS).T
        return median, (high - low) / 2

    def select_members(self, members: Array) -> "Marginal":
        """Return the marginals of the members with these indices."""
        return Marginal(self.values[members], self.masses[members])

    def filter_values(self, mask: Array) -> "Marginal":
        """Return the values for which `mask` is true."""
        selection = Selection.from_mask(mask & (self.masses > 0))
        return Marginal(selection.take(self.values), selection.take_weights(self.masses))

    @cached_property
    def _midpoint_levels(self) -> Array:
        xp = namespace(self.masses)
        cumulative = xp.cumsum(self.masses, axis=1)
        total = cumulative[:, -1:]
        return (cumulative - self.masses / 2) / xp.where(total > 0, total, 1.0)


def compute_marginal(values: Array, weights: Array) -> Marginal:
    """Sort `values` of shape (member, row) and merge equal ones. Rows of weight 0 are ignored."""
    (values,), (masses,) = merge_equal_rows(values, [values], [weights])
    return Marginal(values, masses)


def merge_equal_rows(
    keys: Array, columns: Sequence[Array], weights: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Sort rows by `keys`, and merge neighbours that agree in all `columns` by adding `weights`.

    All arrays have shape (member, row). Rows for which `weights[0]` is 0 become padding, which
    repeats the last row.
    """
    xp = namespace(keys)
    columns, weights = _sort_rows(keys, columns, weights)
    is_row = weights[0] > 0
    is_repeat = is_row.copy()
    is_repeat[:, 0] = False
    for column in columns:
        is_repeat[:, 1:] &= column[:, 1:] == column[:, :-1]
    if not is_repeat.any():
        return columns, weights
    is_first = is_row & ~is_repeat
    selection, indices = Selection.from_mask(is_first), xp.maximum(is_first.cumsum(axis=1) - 1, 0)
    width = selection.is_entry.shape[1]
    return (
        [selection.take(column) for column in columns],
        [sum_by_index(indices, part, width) for part in weights],
    )


def _sort_rows(
    keys: Array, columns: Sequence[Array], weights: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    xp, is_row = namespace(keys), weights[0] > 0
    has_padding = not is_row.all()
    padded_keys = xp.where(is_row, keys, np.inf) if has_padding else keys
    if len(columns) == len(weights) == 1 and columns[0] is keys and (weights[0] == is_row).all():
        # Unit weights need no permutation, and sort is several times faster than argsort.
        columns = [xp.sort(padded_keys, axis=1)]
        if has_padding:
            is_row = xp.arange(keys.shape[1]) < is_row.sum(axis=1, keepdims=True)
            columns, weights = [xp.where(is_row, columns[0], keys)], [is_row.astype(float)]
    else:
        order = xp.argsort(padded_keys, axis=1)
        columns = [take_rows(column, order) for column in columns]
        weights = [take_rows(part, order) for part in weights]
    if has_padding:
        is_row = weights[0] > 0
        last = xp.maximum(is_row.sum(axis=1, keepdims=True) - 1, 0)
        columns = [xp.where(is_row, column, take_rows(column, last)) for column in columns]
    return list(columns), list(weights)


def compute_quantiles(values: Array, weights: Array, levels: Levels) -> Array:
    """Return weighted quantiles of shape (member, level). Keep a `Marginal` to ask repeatedly.

    >>> compute_quantiles(np.array([[3.0, 1.0, 2.0]]), np.array([[1.0, 1.0, 0.0]]), [0.25, 0.5])
    array([[1., 2.]])
    """
    return compute_marginal(values, weights).compute_quantiles(levels)


def compute_median_and_spread(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted median and a robust standard deviation, each of shape (member,)."""
    return compute_marginal(values, weights).compute_median_and_spread()
