"""The likelihood of blurred or censored rows at one field, and its derivatives.

Arrays over recorded cells have shape (..., batch, group, *shape). Those over censoring limits have
an axis for the side before the lattice's. q are the recorded cells' probabilities given x, and J is
the Jacobian of the unnormalized ln q with respect to the field.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes, dot, sum_trailing_axes
from fieldfit_kernels.arrays.softmax import softmax
from fieldfit_kernels.backend import TINY, Array, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.observation import (
    Observation,
    apply_blur,
    spread_beyond_limits,
    sum_beyond_limits,
)

BLUR_FLOOR = 1e-14
"""The transforms leave a rounding error of about 1e-16 in a blurred probability. This is added so
that it stays positive."""
MIN_INTERVAL_PROBABILITY = 1e-150
"""Keeps a count divided by an interval's probability finite."""


@dataclass(frozen=True)
class RecordedCells:
    """What an `Observation` makes of the true probabilities `mass`."""

    lattice: Lattice
    mass: Array
    """(..., batch, 1, *shape)."""
    blurred: Array
    """`mass` after the blur of each group."""
    probabilities: Array
    """q: `blurred` times the exposure, normalized at each x."""
    log_normalizers: Array
    """The logarithm of that normalizer, with y axes of length 1."""
    counts: Array
    """The uncensored counts."""
    totals: Array
    """All rows of each group at each x, with y axes of length 1."""
    blur_widths: Array | None
    censored_counts: Array | None

    @classmethod
    def from_mass(
        cls, lattice: Lattice, mass: Array, counts: Array, observation: Observation
    ) -> Self:
        """Apply `observation` to `mass`, (..., batch, *shape). `counts` sums the groups."""
        xp, y_ndim = namespace(mass), len(lattice.y)
        mass = blurred = xp.expand_dims(mass, -lattice.ndim - 1)
        counts = counts[:, None]
        if observation.blur_widths is not None:
            blurred = xp.maximum(apply_blur(lattice, observation.blur_widths, mass), 0) + BLUR_FLOOR
            counts = observation.group_counts
        if observation.log_exposure is None:
            normalizers = append_axes(sum_trailing_axes(blurred, y_ndim), y_ndim)
            probabilities, log_normalizers = blurred / normalizers, xp.log(normalizers)
        else:
            log_products = xp.log(blurred + TINY) + observation.log_exposure[:, None]
            probabilities, log_normalizers = softmax(log_products, y_ndim)
        all_counts = counts
        if observation.censored_counts is not None:
            all_counts = counts + observation.censored_counts.sum(axis=2)
        return cls(
            lattice=lattice,
            mass=mass,
            blurred=blurred,
            probabilities=probabilities,
            log_normalizers=log_normalizers,
            counts=counts,
            totals=append_axes(sum_trailing_axes(all_counts, y_ndim), y_ndim),
            blur_widths=observation.blur_widths,
            censored_counts=observation.censored_counts,
        )

    @cached_property
    def cell_weights(self) -> Array:
        """The expected uncensored counts: those of all rows, less the censored rows' share."""
        expected = self.totals * self.probabilities
        if self.censored_counts is None:
            return expected
        return (expected - self._distribute_over_intervals(1.0)).clip(0, None)

    def compute_log_likelihood(self) -> Array:
        """Return the log likelihood on the unit box, less Σ counts · log exposure, (..., batch)."""
        xp, ndim, y_ndim = namespace(self.mass), self.lattice.ndim, len(self.lattice.y)
        uncensored_totals = append_axes(sum_trailing_axes(self.counts, y_ndim), y_ndim)
        log_means = self.log_normalizers - math.log(self.lattice.y_size)
        result = dot(self.counts, xp.log(self.blurred + TINY), ndim + 1)
        result -= dot(uncensored_totals, log_means, ndim + 1)
        if self.censored_counts is not None:
            result += dot(self.censored_counts, xp.log(self._interval_probabilities), ndim + 2)
        return result

    def compute_residuals(self) -> Array:
        """Return the derivative of minus the log likelihood by the unnormalized ln q."""
        residuals = self.totals * self.probabilities - self.counts
        if self.censored_counts is not None:
            residuals -= self._distribute_over_intervals(1.0)
        return residuals

    def apply_jacobian(self, fields: Array) -> Array:
        """Return J δ for the changes δ in `fields`, (..., batch, *shape)."""
        changes = namespace(fields).expand_dims(fields, -self.lattice.ndim - 1)
        if self.blur_widths is None:
            return changes
        return apply_blur(self.lattice, self.blur_widths, self.mass * changes) / self.blurred

    def apply_jacobian_adjoint(self, values: Array) -> Array:
        """Return Jᵀ `values`, of shape (..., batch, *shape)."""
        if self.blur_widths is not None:
            values = self.mass * apply_blur(self.lattice, self.blur_widths, values / self.blurred)
        return values.sum(axis=-self.lattice.ndim - 1)

    def apply_information(self, changes: Array) -> Array:
        """Multiply `changes` of the unnormalized ln q by the information matrix."""
        centred = self._centre(changes)
        if self.censored_counts is None:
            return self.cell_weights * centred
        interval_part = self._distribute_over_intervals(self._average_over_intervals(centred))
        return self._centre_adjoint(self.cell_weights * centred + interval_part)

    def apply_information_root(self, noise: Array) -> Array:
        """Give white `noise` the information matrix as its covariance.

        `noise` has an axis before the lattice's, for a cell and for the two sides of its limit.
        """
        xp, lattice_axes = namespace(noise), (slice(None),) * self.lattice.ndim
        values = xp.sqrt(self.cell_weights) * noise[(..., 0, *lattice_axes)]
        if self.censored_counts is not None:
            limit_noise = noise[(..., slice(1, None), *lattice_axes)]
            values += self._distribute_over_intervals(
                limit_noise / xp.sqrt(self.censored_counts + TINY)
            )
        return self._centre_adjoint(values)

    def compute_information_gradient(self, fields: Array) -> Array:
        """Return ∂(δᵀ F δ)/∂φ for each change δ in `fields`, where F = Jᵀ (information) J."""
        changes = self.apply_jacobian(fields)
        centred = self._centre(changes)
        # δᵀ F δ is the variance of J δ over all rows, less that within the censored intervals.
        by_log_q = self._centre_adjoint(self.totals * self.probabilities * centred**2)
        if self.censored_counts is not None:
            means = self._average_over_intervals(centred)
            mean_squares = self._average_over_intervals(centred**2)
            by_log_q -= centred**2 * self._distribute_over_intervals(1.0)
            by_log_q += 2 * centred * self._distribute_over_intervals(means)
            by_log_q -= self._distribute_over_intervals(2 * means**2 - mean_squares)
        if self.blur_widths is None:
            return self.apply_jacobian_adjoint(by_log_q)
        # J averages δ over the true cells behind each recorded one, with weights that follow φ.
        by_changes = 2 * self.apply_information(changes)
        indirect = fields * self.apply_jacobian_adjoint(by_changes)
        return indirect + self.apply_jacobian_adjoint(by_log_q - by_changes * changes)

    @cached_property
    def _interval_probabilities(self) -> Array:
        return sum_beyond_limits(self.probabilities, self.lattice.ndim) + MIN_INTERVAL_PROBABILITY

    def _average_over_intervals(self, values: Array) -> Array:
        """Return the mean of `values` under q, on each side of each limit."""
        sums = sum_beyond_limits(self.probabilities * values, self.lattice.ndim)
        return sums / self._interval_probabilities

    def _distribute_over_intervals(self, values: Array) -> Array:
        """Spread each censored row's entry of `values` over its interval, in proportion to q."""
        densities = self.censored_counts / self._interval_probabilities * values
        return self.probabilities * spread_beyond_limits(densities, self.lattice.ndim)

    def _centre(self, values: Array) -> Array:
        y_ndim = len(self.lattice.y)
        return values - append_axes(dot(self.probabilities, values, y_ndim), y_ndim)

    def _centre_adjoint(self, values: Array) -> Array:
        y_ndim = len(self.lattice.y)
        return values - self.probabilities * append_axes(sum_trailing_axes(values, y_ndim), y_ndim)
