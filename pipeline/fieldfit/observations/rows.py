"""Weighted points, of one dataset or of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.observations.padding import Selection
from fieldfit_kernels.backend import Array, namespace, to_host


@dataclass(frozen=True)
class Rows:
    """Arrays of shape (member, row), or (row,) for one dataset. They may be read-only views.

    A member's rows come first. Padding repeats one of them, with a count and a weight of 0.
    """

    values: tuple[Array, ...]
    """An array for each axis."""
    counts: Array
    """How often each row was observed."""
    weights: Array
    """Each row's factor in the log likelihood, which includes its count."""
    sides: Array | None = None
    """Under `censored`: 1 if the true y is above the last of `values`, −1 if below, or else 0."""
    errors: tuple[Array, ...] = ()
    """Under `error`: for each y, the standard deviation of its measurement error."""

    @property
    def columns(self) -> tuple[Array, ...]:
        """All that was recorded of each row: `values`, `errors` and `sides`."""
        return (*self.values, *self.errors, *(() if self.sides is None else (self.sides,)))

    def replace_arrays(self, columns: Sequence[Array], counts: Array, weights: Array) -> "Rows":
        """Return rows with the same kinds of `columns` as these."""
        axis_count, sides = len(self.values), None if self.sides is None else columns[-1]
        errors = tuple(columns[axis_count : axis_count + len(self.errors)])
        return Rows(tuple(columns[:axis_count]), counts, weights, sides, errors)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: Array | slice) -> "Rows":
        """Index the leading axis."""
        return self._map_arrays(lambda array: array[index])

    def replace_weights(self, weights: Array) -> "Rows":
        """Return the same points with other weights."""
        return replace(self, weights=weights)

    def select_members(self, members: Array) -> "Rows":
        """Return the rows of the members with these indices."""
        return self[namespace(self.weights).asarray(members)]

    def get_member(self, member: int) -> "Rows":
        """Return one member's rows on the host, without padding."""
        rows = self._map_arrays(lambda array: to_host(array[member]))
        return rows[: np.count_nonzero(rows.weights)]

    def filter_rows(self, mask: Array) -> "Rows":
        """Return the rows of each member for which `mask` is true and the weight is positive."""
        selection = Selection.from_mask(mask & (self.weights > 0))
        counts = selection.take_weights(self.counts)
        weights = counts if self.weights is self.counts else selection.take_weights(self.weights)
        return self.replace_arrays(list(map(selection.take, self.columns)), counts, weights)

    def compute_ranges(self) -> np.ndarray:
        """Return the minimum and the maximum, of shape (member, axis, 2), on the host.

        A member with no rows has the range (+inf, -inf).
        """
        xp = namespace(self.weights)
        ends = [end for values in self.values for end in (values.min(axis=1), values.max(axis=1))]
        table = to_host(xp.stack([self.weights[:, 0], *ends], axis=1))
        ranges = table[:, 1:].reshape(len(table), -1, 2)
        return np.where(table[:, :1, None] > 0, ranges, [np.inf, -np.inf])

    def _map_arrays(self, function: Callable[[Array], Array]) -> "Rows":
        counts = function(self.counts)
        weights = counts if self.weights is self.counts else function(self.weights)
        return self.replace_arrays(list(map(function, self.columns)), counts, weights)
