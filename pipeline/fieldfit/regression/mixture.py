"""The distributions of y for some rows, once the model has been evaluated at their x."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldfit.regression.components import Components
from fieldfit_kernels.backend import TINY

MAX_ITERATIONS, LEVEL_TOLERANCE = 60, 1e-10
"""Of the search for a quantile of a mixture. The tolerance is relative to the nearer tail."""
NODE_COUNT = 512
"""Of the quadrature of a mean."""


@dataclass(frozen=True, eq=False)
class RowMixture:
    """For each row, atoms plus a mixture of continuous densities that is truncated to `limits`.

    A row has one or more *cases*, which are its imputations. Each member predicts each case. The
    arguments and the results of the methods have the shape (row, value).
    """

    owners: np.ndarray
    """The row of each case, ascending."""
    class_shares: np.ndarray
    """(case, class): the probability of each atom, and then of any continuous part."""
    members: tuple[Components, ...]
    limits: tuple[float, float]

    def select_rows(self, rows: np.ndarray) -> "RowMixture":
        """Return the distributions of `rows`, which may repeat."""
        counts = self._case_counts[rows]
        owners = np.arange(len(rows)).repeat(counts)
        cases = np.arange(len(owners)) + (self._starts[rows] - counts.cumsum() + counts)[owners]
        members = tuple(member.select_rows(cases) for member in self.members)
        return replace(self, owners=owners, class_shares=self.class_shares[cases], members=members)

    @cached_property
    def atom_shares(self) -> np.ndarray:
        """(row, atom)."""
        return self._average_cases(self.class_shares[:, : -1 if self.members else None])

    @cached_property
    def continuous_share(self) -> np.ndarray:
        """(row, 1)."""
        return self._average_cases(self.class_shares[:, -1:] * bool(self.members))

    def compute_density(self, y: np.ndarray) -> np.ndarray:
        """Return the density of the continuous part, which integrates to `continuous_share`."""
        low, high = self.limits
        inside = y.clip(low, high)[self.owners]
        densities = self._mix(lambda member: member.pdf(inside), y)
        return np.where((y >= low) & (y <= high), densities, 0)

    def compute_mass(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the integral of `compute_density` from `starts` to `ends`."""
        first, last = (values.clip(*self.limits)[self.owners] for values in (starts, ends))
        return self._mix(lambda member: member.compute_mass(first, last), ends)

    def compute_mass_below(self, y: np.ndarray) -> np.ndarray:
        """Return the integral of `compute_density` up to `y`."""
        return self.compute_mass(np.full((len(y), 1), -np.inf), y)

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the quantiles of the continuous part, by Newton's method within a bracket."""
        ends = []
        for member, mass in zip(self.members, self._masses, strict=True):
            below = member.compute_tail(np.full(mass.shape, self.limits[0]))
            ends.append(member.quantile(below + mass * levels[self.owners]).clip(*self.limits))
        lower = np.minimum.reduceat(np.min(ends, axis=0), self._starts)
        upper = np.maximum.reduceat(np.max(ends, axis=0), self._starts)
        y = np.where(levels <= 0, lower, np.where(levels >= 1, upper, (lower + upper) / 2))
        is_active = (lower < upper) & (levels > 0) & (levels < 1)
        tolerance = np.maximum(LEVEL_TOLERANCE * np.minimum(levels, 1 - levels), 1e-15)
        for _ in range(MAX_ITERATIONS):
            if not len(rows := np.flatnonzero(is_active.any(axis=1))):
                break
            subset, current = self.select_rows(rows), y[rows]
            shares = subset.continuous_share + TINY
            excess = subset.compute_mass_below(current) / shares - levels[rows]
            low = lower[rows] = np.where(excess < 0, current, lower[rows])
            high = upper[rows] = np.where(excess < 0, upper[rows], current)
            step = current - excess / (subset.compute_density(current) / shares + TINY)
            is_active[rows] &= (abs(excess) > tolerance[rows]) & (step != current)
            step = np.where((step > low) & (step < high), step, (low + high) / 2)
            y[rows] = np.where(is_active[rows], step, current)
        return y

    def compute_moment(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the integral of `function`(y) times `compute_density`, of shape (row, 1)."""
        angles = np.linspace(0, np.pi, 2 * NODE_COUNT + 1)
        points = (1 - np.cos(angles))[None] / 2  # dense in the tails, where y changes quickly

        def integrate(member: Components) -> np.ndarray:
            limits = np.tile(self.limits, (len(self.owners), 1))
            edges = member.integrate_heights(points[:, ::2]).clip(
                *np.hsplit(member.compute_tail(limits), 2)
            )
            y = member.transform_uniform(points[:, 1::2]).clip(*self.limits)
            return np.asarray((np.diff(edges) * function(y)).sum(axis=1, keepdims=True))

        return self._mix(integrate, self.continuous_share)

    def _mix(self, evaluate: Callable[[Components], np.ndarray], like: np.ndarray) -> np.ndarray:
        """Return the weighted mean of `evaluate` over the members and cases, or zeros `like`."""
        if not self.members:
            return np.zeros(like.shape)
        terms = [evaluate(m) / mass for m, mass in zip(self.members, self._masses, strict=True)]
        return self._average_cases(np.mean(terms, axis=0) * self.class_shares[:, -1:])

    @cached_property
    def _masses(self) -> list[np.ndarray]:
        """Each member's probability within `limits`, of shape (case, 1)."""
        low, high = (np.full((len(self.owners), 1), limit) for limit in self.limits)
        return [member.compute_mass(low, high) + TINY for member in self.members]

    @cached_property
    def _case_counts(self) -> np.ndarray:
        return np.bincount(self.owners)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.asarray(self._case_counts.cumsum() - self._case_counts)

    def _average_cases(self, values: np.ndarray) -> np.ndarray:
        if len(self._starts) == len(values):
            return values
        sums = np.add.reduceat(values, self._starts)
        means: np.ndarray = sums / self._case_counts[:, None]
        return means
