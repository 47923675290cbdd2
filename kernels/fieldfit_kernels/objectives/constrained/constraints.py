"""The two ways to enforce ∫ P dy = 1. Here Λ is for each x cell, not for each unit of x."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.objectives.constrained.space import ConstrainedFieldSpace

INITIAL_PENALTY, PENALTY_GROWTH, MAX_PENALTY = 4.0, 2.0, 32.0
"""Multiples of the penalty matrix (W). A higher penalty makes Λ converge in fewer updates, and
worsens the conditioning of the Hessian."""


@dataclass(frozen=True)
class ConstraintLinearization:
    """The normalization constraint to first order around a field."""

    violation: Array
    """e = ∫ P dy − 1, with y axes of length 1."""
    gradient: Array
    """The derivative of e with respect to each cell."""
    rescaling_direction: Array
    """The direction in which normalization moves the field, scaled to change e by 1."""


class Constraint(Protocol):
    """A scheme that enforces normalization."""

    @property
    def penalty(self) -> Array:
        """The multiple of W that the Hessian's block adds for a change in e, (batch,)."""

    def project_point(
        self, space: ConstrainedFieldSpace, z: Array, field: Array
    ) -> tuple[Array, Array]:
        """Return the z and the field at which to evaluate a step that ends at `z` and `field`."""

    def project_tangent(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization, change: Array
    ) -> Array:
        """Apply the derivative of `project_point` to a `change` of the field."""

    def compute_energy(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization
    ) -> Array:
        """Return the scheme's term in the energy."""

    def compute_multiplier(
        self,
        space: ConstrainedFieldSpace,
        linearization: ConstraintLinearization,
        z: Array,
        cell_gradient: Array,
    ) -> Array:
        """Return Λ at `z`, given the data term's `cell_gradient`."""

    def apply_hessian(
        self,
        space: ConstrainedFieldSpace,
        linearization: ConstraintLinearization,
        cell_weights: Array,
        vector: Array,
        field: Array,
    ) -> Array:
        """Return the Hessian's product with `vector`, given that vector's `field`."""

    def update_multipliers(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization, is_due: Array
    ) -> Self:
        """Return the scheme with new multipliers for the members where `is_due` is true."""


@dataclass(frozen=True)
class Elimination:
    """Renormalize after each step, and take Λ = ∫ R dy. The Lagrangian's gradient is then E's."""

    penalty: Array

    @classmethod
    def from_space(cls, space: ConstrainedFieldSpace) -> Self:
        return cls(namespace(space.totals).full(len(space.totals), INITIAL_PENALTY))

    def project_point(
        self, space: ConstrainedFieldSpace, z: Array, field: Array
    ) -> tuple[Array, Array]:
        field = space.normalize_field(field)
        return space.whiten_field(field), field

    def project_tangent(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization, change: Array
    ) -> Array:
        violation = space.dot_over_y(linearization.gradient, change)
        return change - linearization.rescaling_direction * violation

    def compute_energy(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization
    ) -> Array:
        return 0.0

    def compute_multiplier(
        self,
        space: ConstrainedFieldSpace,
        linearization: ConstraintLinearization,
        z: Array,
        cell_gradient: Array,
    ) -> Array:
        total_gradient = cell_gradient + space.apply_prior_precision(z)
        return -space.dot_over_y(linearization.rescaling_direction, total_gradient)

    def apply_hessian(
        self,
        space: ConstrainedFieldSpace,
        linearization: ConstraintLinearization,
        cell_weights: Array,
        vector: Array,
        field: Array,
    ) -> Array:
        tangent = self.project_tangent(space, linearization, field)
        vector, product = vector + space.whiten_field(tangent - field), cell_weights * tangent
        multiplier = self.compute_multiplier(space, linearization, vector, product)
        product += linearization.gradient * multiplier
        return space.project_gradient(product, vector)

    def update_multipliers(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization, is_due: Array
    ) -> Self:
        return self


@dataclass(frozen=True)
class AugmentedLagrangian:
    """Add Λ·e + ½ penalty · e·W e to the energy, for the violation (e), and update Λ.

    W follows the prior's spectrum, so all frequencies of Λ converge at about the same rate.
    """

    multiplier: Array
    """The current estimate of Λ, with y axes of length 1."""
    penalty: Array

    @classmethod
    def from_space(cls, space: ConstrainedFieldSpace) -> Self:
        return cls(space.totals, namespace(space.totals).full(len(space.totals), INITIAL_PENALTY))

    def project_point(
        self, space: ConstrainedFieldSpace, z: Array, field: Array
    ) -> tuple[Array, Array]:
        return z, field

    def project_tangent(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization, change: Array
    ) -> Array:
        return change

    def compute_energy(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization
    ) -> Array:
        violation = linearization.violation
        coefficient = self.multiplier + 0.5 * self._compute_penalty_gradient(space, violation)
        return dot(coefficient, violation, space.lattice.ndim)

    def compute_multiplier(
        self,
        space: ConstrainedFieldSpace,
        linearization: ConstraintLinearization,
        z: Array,
        cell_gradient: Array,
    ) -> Array:
        return self.multiplier + self._compute_penalty_gradient(space, linearization.violation)

    def apply_hessian(
        self,
        space: ConstrainedFieldSpace,
        linearization: ConstraintLinearization,
        cell_weights: Array,
        vector: Array,
        field: Array,
    ) -> Array:
        violation = space.dot_over_y(linearization.gradient, field)
        penalty_gradient = self._compute_penalty_gradient(space, violation)
        product = cell_weights * field + linearization.gradient * penalty_gradient
        return space.project_gradient(product, vector)

    def update_multipliers(
        self, space: ConstrainedFieldSpace, linearization: ConstraintLinearization, is_due: Array
    ) -> Self:
        change = self._compute_penalty_gradient(space, linearization.violation)
        multiplier = self.multiplier + append_axes(is_due, space.lattice.ndim) * change
        penalty = self.penalty * namespace(is_due).where(is_due, PENALTY_GROWTH, 1.0)
        return replace(self, multiplier=multiplier, penalty=penalty.clip(None, MAX_PENALTY))

    def _compute_penalty_gradient(self, space: ConstrainedFieldSpace, violation: Array) -> Array:
        return append_axes(self.penalty, space.lattice.ndim) * space.apply_penalty_matrix(violation)


CONSTRAINTS: dict[str, Callable[[ConstrainedFieldSpace], Constraint]] = {
    "eliminate": Elimination.from_space,
    "multiplier": AugmentedLagrangian.from_space,
}
"""The schemes by name, for `Method.constraint`."""
