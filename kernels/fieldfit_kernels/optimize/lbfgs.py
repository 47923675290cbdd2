"""Limited-memory BFGS. In whitened coordinates its initial Hessian is a multiple of K."""

from dataclasses import dataclass
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.objectives.protocols import Iterate, Objective

HISTORY_SIZE = 8
"""The secant pairs that are kept. Each takes two arrays in the shape of z."""


@dataclass
class Lbfgs:
    """Keeps the last secant pairs in a ring buffer. One without positive curvature is ignored."""

    z_changes: Array
    gradient_changes: Array
    """Like `z_changes`, of shape (batch, HISTORY_SIZE, *mode_shape)."""
    weights: Array
    """The reciprocal of each pair's curvature, (batch, HISTORY_SIZE)."""
    length: Array
    """The multiple of the identity that is the initial inverse Hessian, (batch,)."""
    pair_count: int = 0
    previous_z: Array | None = None
    previous_gradient: Array | None = None

    @classmethod
    def from_scale(cls, scale: Array) -> Self:
        """Return an empty history for z in the shape of `scale`."""
        xp, (batch_size, *mode_shape) = namespace(scale), scale.shape
        z_changes, gradient_changes = (
            xp.zeros((batch_size, HISTORY_SIZE, *mode_shape)) for _ in range(2)
        )
        return cls(
            z_changes, gradient_changes, xp.zeros((batch_size, HISTORY_SIZE)), xp.ones(batch_size)
        )

    def observe_iterate[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array
    ) -> Array:
        """Record the secant pair that ends at `iterate`, and return ½|`gradient`|²."""
        xp, ndim = namespace(gradient), gradient.ndim - 1
        if self.previous_z is not None:
            z_change, gradient_change = (
                iterate.z - self.previous_z,
                gradient - self.previous_gradient,
            )
            curvature, slot = dot(z_change, gradient_change, ndim), self.pair_count % HISTORY_SIZE
            self.z_changes[:, slot], self.gradient_changes[:, slot] = z_change, gradient_change
            self.weights[:, slot] = xp.where(curvature > 0, 1 / curvature, 0)
            length = curvature / dot(gradient_change, gradient_change, ndim)
            self.length = xp.where(curvature > 0, length, self.length)
            self.pair_count += 1
        return dot(gradient, gradient, ndim) / 2

    def compute_step[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        """Return the quasi-Newton step, by the two-loop recursion, and its field."""
        self.previous_z, self.previous_gradient = iterate.z, gradient
        ndim, step, alphas = gradient.ndim - 1, -gradient, {}
        slots = [
            pair_index % HISTORY_SIZE
            for pair_index in range(max(0, self.pair_count - HISTORY_SIZE), self.pair_count)
        ]
        for slot in reversed(slots):
            alphas[slot] = self.weights[:, slot] * dot(self.z_changes[:, slot], step, ndim)
            step -= append_axes(alphas[slot], ndim) * self.gradient_changes[:, slot]
        step *= append_axes(self.length, ndim)
        for slot in slots:
            coefficient = alphas[slot] - self.weights[:, slot] * dot(
                self.gradient_changes[:, slot], step, ndim
            )
            step += append_axes(coefficient, ndim) * self.z_changes[:, slot]
        return step, objective.compute_field(step)
