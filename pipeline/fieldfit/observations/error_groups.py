"""Groups of rows with similar measurement errors. The lattice is blurred once for each group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fieldfit.observations.quantiles import compute_marginal
from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import TINY, Array, namespace

ITERATION_COUNT = 8
"""Rounds of k-means. Later ones move the groups by less than they are wide."""
NEGLIGIBLE_ERROR_RATIO = 0.1
"""Errors below this fraction of their median are compared by difference, and others by ratio."""


@dataclass(frozen=True)
class ErrorGroups:
    """A k-means clustering of the rows by asinh(error / unit)."""

    units: Array
    """(member, 1, y)."""
    centres: Array
    """(member, group, y), in the units of that function."""
    deviations: Array
    """(member, group, y): the root mean square error of each group, in the data's units."""

    @classmethod
    def from_rows(cls, rows: Rows, group_count: int) -> Self:
        """Cluster the `errors` of `rows`. A group may be empty."""
        xp, weights = namespace(rows.weights), rows.weights
        errors, levels = (
            xp.stack(rows.errors, axis=-1),
            xp.linspace(0, 1, 2 * group_count + 1)[1::2],
        )
        units, starts = [], []
        for column in rows.errors:
            marginal = compute_marginal(column, weights)
            low, high = marginal.values[:, :1], marginal.values[:, -1:]
            median = marginal.compute_quantiles([0.5])
            unit = NEGLIGIBLE_ERROR_RATIO * xp.where(
                median > 0, median, xp.where(high > 0, high, 1)
            )
            # Halfway between equal shares and equal steps, so that rare large errors get a group.
            steps = (1 - levels) * xp.arcsinh(low / unit) + levels * xp.arcsinh(high / unit)
            starts.append((steps + xp.arcsinh(marginal.compute_quantiles(levels) / unit)) / 2)
            units.append(unit)
        unit_table, centres = xp.stack(units, axis=-1), xp.stack(starts, axis=-1)
        features = xp.arcsinh(errors / unit_table)
        for _ in range(ITERATION_COUNT):
            shares = _compute_shares(_find_nearest(features, centres), weights, group_count)
            centres = xp.where(shares.any(axis=2, keepdims=True), shares @ features, centres)
        shares = _compute_shares(_find_nearest(features, centres), weights, group_count)
        deviations = xp.where(
            shares.any(axis=2, keepdims=True),
            xp.sqrt(shares @ xp.sinh(features) ** 2),
            xp.sinh(centres),
        )
        return cls(unit_table, centres, unit_table * deviations)

    def assign_rows(self, errors: Sequence[Array]) -> Array:
        """Return the group of each row, (member, row), from its `errors` for each y."""
        xp = namespace(self.units)
        return _find_nearest(xp.arcsinh(xp.stack(list(errors), axis=-1) / self.units), self.centres)


def _find_nearest(features: Array, centres: Array) -> Array:
    """Return the index of the nearest of `centres` to each row of `features`."""
    return ((centres**2).sum(axis=-1)[:, None] - 2 * features @ centres.swapaxes(1, 2)).argmin(-1)


def _compute_shares(groups: Array, weights: Array, group_count: int) -> Array:
    """Return each row's share of each group's weight, of shape (member, group, row)."""
    is_member = groups[:, None] == namespace(groups).arange(group_count)[:, None]
    group_weights = weights[:, None] * is_member
    return group_weights / (group_weights.sum(axis=2, keepdims=True) + TINY)
