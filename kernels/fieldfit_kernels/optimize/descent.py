"""Descent with a fixed learning matrix, the prior or the identity, scaled by Barzilai–Borwein."""

from dataclasses import dataclass
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.objectives.protocols import Iterate, Objective

SHORT_LENGTH_COUNT = 5
"""How many recent short lengths the minimum is taken over."""
INITIAL_THRESHOLD, THRESHOLD_DECREASE, THRESHOLD_INCREASE = 0.5, 0.9, 1.1
"""The threshold on short / long adapts after each step, so that both lengths stay in use."""


@dataclass
class Descent:
    """A is diagonal in the modes. The last step's secant gives the next one's first trial length.

    A secant gives a long and a short length. Where they differ much, the gradient mixes modes of
    high and low curvature, and the minimum of the recent short lengths damps the former.
    """

    inverse_diagonal: Array
    """A⁻¹ in whitened coordinates."""
    length: Array
    """The first trial length of the next step, (batch,)."""
    short_lengths: Array
    """(batch, SHORT_LENGTH_COUNT)."""
    threshold: Array
    """A short length is used when short / long is below this, (batch,)."""
    previous_z: Array | None = None
    previous_gradient: Array | None = None

    @classmethod
    def with_prior_matrix(cls, scale: Array) -> Self:
        """Use A = K, the paper's iteration. `scale` holds the prior's standard deviations."""
        return cls._from_inverse_diagonal(namespace(scale).ones_like(scale))

    @classmethod
    def with_identity_matrix(cls, scale: Array) -> Self:
        """Use A = I, steepest descent in the cells' values, for a prior with `scale`."""
        return cls._from_inverse_diagonal(namespace(scale).where(scale > 0, scale, 1) ** -2)

    @classmethod
    def _from_inverse_diagonal(cls, inverse_diagonal: Array) -> Self:
        xp, batch_size = namespace(inverse_diagonal), len(inverse_diagonal)
        length = 1 / inverse_diagonal.reshape(batch_size, -1).max(axis=1)
        return cls(
            inverse_diagonal,
            length,
            xp.full((batch_size, SHORT_LENGTH_COUNT), xp.inf),
            xp.full(batch_size, INITIAL_THRESHOLD),
        )

    def observe_iterate[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array
    ) -> Array:
        """Update the length from the secant that ends at `iterate`. Return ½|`gradient`|²."""
        xp, ndim = namespace(gradient), gradient.ndim - 1
        if self.previous_z is not None:
            z_change, gradient_change = (
                iterate.z - self.previous_z,
                gradient - self.previous_gradient,
            )
            curvature = dot(z_change, gradient_change, ndim)
            long_length = dot(z_change, z_change / self.inverse_diagonal, ndim) / curvature
            short_length = curvature / dot(
                gradient_change, gradient_change * self.inverse_diagonal, ndim
            )
            newest = xp.where(curvature > 0, short_length, xp.inf)
            self.short_lengths = xp.concatenate(
                [self.short_lengths[:, 1:], newest[:, None]], axis=1
            )
            is_mixed = short_length < self.threshold * long_length
            self.threshold = self.threshold * xp.where(
                is_mixed, THRESHOLD_DECREASE, THRESHOLD_INCREASE
            )
            length = xp.where(is_mixed, self.short_lengths.min(axis=1), long_length)
            self.length = xp.where(curvature > 0, length, self.length)
        return dot(gradient, gradient, ndim) / 2

    def compute_step[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        """Return −length · A⁻¹ `gradient`, and its field."""
        self.previous_z, self.previous_gradient = iterate.z, gradient
        step = self.inverse_diagonal * gradient * append_axes(-self.length, gradient.ndim - 1)
        return step, objective.compute_field(step)
