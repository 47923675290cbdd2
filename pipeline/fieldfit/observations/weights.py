"""Relative weights, scaled so that they add up to the effective number of rows at each x."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fieldfit.observations.padding import search_sorted, sum_by_index, take_rows
from fieldfit.observations.quantiles import compute_quantiles
from fieldfit.observations.rows import Rows
from fieldfit.observations.sketch import build_sketch
from fieldfit_kernels.backend import Array, namespace, to_host

MAX_GROUPS_PER_AXIS = 1000
"""Bounds the table of factors, since counts can make the number of rows arbitrarily large."""
LEVEL_OFFSET = 1e-4
"""Moves each cut off the row that it could otherwise equal, where rounding would pick the group."""


@dataclass(frozen=True)
class WeightScaling:
    """Kish's factor Σw/Σw² for each group of rows with similar x."""

    cuts: Sequence[Array]
    """For each x axis, the boundaries of the groups: (member, cut), padded with +inf."""
    factors: Array
    """(member, group)."""
    total_weights: np.ndarray
    """(member,), on the host: the sum of the scaled weights."""

    def scale_weights(self, rows: Rows) -> Rows:
        """Return `rows` with each weight multiplied by the factor of its group."""
        factors = take_rows(self.factors, _find_groups(rows, self.cuts))
        return rows.replace_weights(rows.weights * factors)


def fit_weight_scaling(
    iter_chunks: Callable[[], Iterator[Rows]], ranges: np.ndarray, x_ndim: int
) -> WeightScaling:
    """Return the scaling of the rows from `iter_chunks`, whose first `x_ndim` axes are x."""
    cuts: list[Array] = []
    if x_ndim:
        unweighted = (rows.replace_weights(rows.counts) for rows in iter_chunks())
        cuts = _compute_cuts(build_sketch(unweighted, ranges).rows, x_ndim)
    # Weights are divided by their maximum, so that their squares neither overflow nor underflow.
    chunk_maxima = [rows.weights.max(axis=1, keepdims=True) for rows in iter_chunks()]
    xp = namespace(chunk_maxima[0])
    maxima = xp.stack(chunk_maxima).max(axis=0)
    group_count = math.prod(axis_cuts.shape[1] + 1 for axis_cuts in cuts)
    sums, squares = xp.zeros((2, len(maxima), group_count))
    for rows in iter_chunks():
        groups, weights = _find_groups(rows, cuts), rows.weights / maxima
        unit_weights = weights / xp.where(rows.counts > 0, rows.counts, 1.0)
        sums += sum_by_index(groups, weights, group_count)
        squares += sum_by_index(groups, weights * unit_weights, group_count)
    factors = sums / xp.where(squares > 0, squares, 1.0)
    return WeightScaling(cuts, factors / maxima, to_host((factors * sums).sum(axis=1)))


def _compute_cuts(unweighted: Rows, x_ndim: int) -> list[Array]:
    """Cut the x axes of each member into groups of about 2√n rows."""
    xp, row_counts = namespace(unweighted.weights), to_host(unweighted.weights.sum(axis=1))
    group_counts = np.floor((np.sqrt(row_counts) / 2) ** (1 / x_ndim)).clip(1, MAX_GROUPS_PER_AXIS)
    numbers = np.arange(1, max(group_counts.max(), 2))
    levels = (numbers - LEVEL_OFFSET) / group_counts[:, None]
    is_cut = xp.asarray(numbers < group_counts[:, None])
    return [
        xp.where(is_cut, compute_quantiles(values, unweighted.weights, levels), np.inf)
        for values in unweighted.values[:x_ndim]
    ]


def _find_groups(rows: Rows, cuts: Sequence[Array]) -> Array:
    groups = namespace(rows.weights).zeros(rows.weights.shape, int)
    for axis_cuts, values in zip(cuts, rows.values, strict=False):
        groups = groups * (axis_cuts.shape[1] + 1) + search_sorted(axis_cuts, values)
    return groups
