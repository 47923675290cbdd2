"""The exposure of an `Observation` under a pointwise density, such as masked cells."""

from dataclasses import dataclass, replace
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.backend import TINY, Array, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.constrained.space import ConstrainedFieldSpace

GAP_SAFETY_FACTOR, MAX_GAP_MARGIN = 100, 0.01
"""Near the minimum EM converges linearly, and an update may gain only a hundredth of what remains.
So the gap gets a margin of this multiple, up to a limit in nats."""


@dataclass(frozen=True)
class MaskTerm:
    """The term Σ totals · ln Z of the energy, where Z(x) is the probability of the observed cells.

    It is concave, so the solver uses its tangent at an estimate of Z, as in the EM algorithm.
    """

    weights: Array
    """Each cell's weight in Z."""
    estimate: Array
    """The estimate of Z, with y axes of length 1."""
    log_scale: Array
    """The logarithm of the factor that `weights` and `estimate` leave out, to avoid overflow."""

    @classmethod
    def from_exposure(
        cls, space: ConstrainedFieldSpace, lattice: Lattice, log_exposure: Array
    ) -> Self:
        """Build the term for `log_exposure`, on `lattice` without padding, at a uniform density."""
        xp, y_axes = namespace(log_exposure), lattice.y_array_axes
        highest = xp.broadcast_to(log_exposure.max(axis=y_axes, keepdims=True), log_exposure.shape)
        weights = lattice.pad(xp.exp(log_exposure - highest)) * space.quadrature_weights + TINY
        log_scale = lattice.pad(highest, "edge").max(axis=y_axes, keepdims=True)
        return cls(weights, weights.sum(axis=y_axes, keepdims=True), log_scale)

    def compute_tangent(self, space: ConstrainedFieldSpace, density: Array) -> Array:
        """Return the tangent's value at `density`, (batch,)."""
        ratio = space.dot_over_y(density, self.weights) / self.estimate
        log_estimate = namespace(ratio).log(self.estimate) + self.log_scale
        return dot(space.totals, log_estimate + ratio - 1, space.lattice.ndim)

    def compute_density_gradient(self, space: ConstrainedFieldSpace) -> Array:
        """Return the tangent's derivative with respect to P in each cell."""
        return space.totals / self.estimate * self.weights

    def compute_tangent_error(self, space: ConstrainedFieldSpace, density: Array) -> Array:
        """Return how far the tangent lies above the term at `density`, (batch,)."""
        ratio = space.dot_over_y(density, self.weights) / self.estimate
        return dot(space.totals, ratio - 1 - namespace(ratio).log(ratio), space.lattice.ndim)

    def update_estimate(self, space: ConstrainedFieldSpace, density: Array, is_due: Array) -> Self:
        """Return the term with Z estimated from `density`, for the members where `is_due`."""
        is_due = append_axes(is_due, space.lattice.ndim)
        observed = space.dot_over_y(density, self.weights)
        return replace(self, estimate=namespace(is_due).where(is_due, observed, self.estimate))


def estimate_mask_gap(tangent_error: Array) -> Array:
    """Return the mask's part of the gap, given `MaskTerm.compute_tangent_error`."""
    return tangent_error + (GAP_SAFETY_FACTOR * tangent_error).clip(None, MAX_GAP_MARGIN)
