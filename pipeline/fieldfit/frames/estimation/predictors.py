"""The inputs of a regression on the unit box: the rows' positions, and how independent they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldfit.frames.cdf_transform import align_members
from fieldfit.frames.estimation.standardization import standardize_marginal
from fieldfit.frames.frame import Frame, get_cell_centres
from fieldfit.observations import Marginal, Rows, compute_marginal
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, namespace, to_host

TABLE_CELL_COUNTS = {1: 512, 2: 64, 3: 24}
"""The cells along each axis of a regression's table, by the number of axes. Each wave of the basis
has at least four cells to its half period."""
MAX_LINEAR_TERM = 8
"""A standardised column is clipped to this, so that an outlier cannot dominate the slope."""


@dataclass(frozen=True)
class Predictors:
    """The earlier axes of a frame, on which the location and the scale of the next one depend."""

    positions: tuple[Array, ...]
    """For each axis, (member, row)."""
    periodic_flags: tuple[bool, ...]
    linear_terms: tuple[Array, ...]
    """For each axis, its standardised column at the table's cell centres, (member, cell)."""
    weights: Array
    """(member, row), 0 on padding."""
    held_out_fractions: Array
    """(member, row): the fraction of a row's weight that is left out to predict it."""
    sample_sizes: np.ndarray
    """(member,), on the host: the number of independent rows."""
    correlation_times: np.ndarray
    """(member,), on the host: the number of rows for each independent one."""
    is_sorted: np.ndarray
    """(member,), on the host: whether correlated rows are also neighbours along an axis."""

    @classmethod
    def from_frame(
        cls,
        frame: Frame,
        rows: Rows,
        marginals: Sequence[Marginal],
        correlation_times: np.ndarray | float = 1.0,
        is_sorted: np.ndarray | bool = False,
    ) -> Self:
        """Take as predictors the first `len(marginals)` axes of `frame`, at `rows`."""
        xp, ndim = namespace(rows.weights), len(marginals)
        positions = frame.forward(rows.values[:ndim])[0]
        centres = xp.asarray(get_cell_centres(TABLE_CELL_COUNTS[ndim]))[None]
        linear_terms = []
        for transform, position, marginal in zip(
            frame.transforms, positions, marginals, strict=False
        ):
            if transform.location_scale is None:
                column = transform.standardize(transform.inverse(centres, None))[0]
                column_marginal = standardize_marginal(transform, marginal)
            else:
                column, column_marginal = centres, compute_marginal(position, rows.weights)
            linear_terms.append(_create_linear_term(column, column_marginal))
        return cls(
            positions=tuple(positions),
            periodic_flags=tuple(transform.is_periodic for transform in frame.transforms[:ndim]),
            linear_terms=tuple(linear_terms),
            weights=rows.weights,
            held_out_fractions=1 / xp.maximum(rows.counts, 1),
            sample_sizes=to_host(xp.minimum(rows.weights.sum(axis=1), rows.counts.sum(axis=1))),
            correlation_times=np.broadcast_to(np.maximum(correlation_times, 1), len(rows)),
            is_sorted=np.broadcast_to(is_sorted, len(rows)),
        )

    @property
    def ndim(self) -> int:
        return len(self.positions)

    def create_axes(self, cell_count: int) -> tuple[Axis, ...]:
        """Return the axes of a table with `cell_count` cells along each."""
        edges = self.periodic_flags
        return tuple(Axis(cell_count, "periodic" if flag else "reflect") for flag in edges)

    def select_members(self, members: np.ndarray) -> "Predictors":
        """Return the predictors of `members`, which are ascending and distinct."""
        if len(members) == len(self.weights):
            return self
        index = namespace(self.weights).asarray(members)
        return Predictors(
            positions=tuple(position[index] for position in self.positions),
            periodic_flags=self.periodic_flags,
            linear_terms=tuple(term[index] for term in self.linear_terms),
            weights=self.weights[index],
            held_out_fractions=self.held_out_fractions[index],
            sample_sizes=self.sample_sizes[members],
            correlation_times=self.correlation_times[members],
            is_sorted=self.is_sorted[members],
        )


def _create_linear_term(column: Array, marginal: Marginal) -> Array:
    """Standardise `column` by the spread of `marginal`, and make it constant beyond the rows."""
    xp = namespace(column)
    column = xp.minimum(xp.maximum(column, marginal.values[:, :1]), marginal.values[:, -1:])
    median, spread = (align_members(part, column) for part in marginal.compute_median_and_spread())
    standardized = (column - median) / xp.where(spread > 0, spread, 1.0)
    return standardized.clip(-MAX_LINEAR_TERM, MAX_LINEAR_TERM)
