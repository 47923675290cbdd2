"""The objective of a pointwise density: a prior, a likelihood, a constraint scheme and a mask."""

from dataclasses import dataclass, replace
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes, dot, multiply_add
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.constrained.constraints import (
    CONSTRAINTS,
    Constraint,
    ConstraintLinearization,
)
from fieldfit_kernels.objectives.constrained.likelihood import (
    Likelihood,
    LikelihoodTerms,
    NonnegativeLikelihood,
    UnconstrainedLikelihood,
    compute_log_magnitude,
)
from fieldfit_kernels.objectives.constrained.masked import MaskTerm, estimate_mask_gap
from fieldfit_kernels.objectives.constrained.space import ConstrainedFieldSpace
from fieldfit_kernels.objectives.hessian_blocks import LatticeHessian
from fieldfit_kernels.objectives.mode_set import ModeSet
from fieldfit_kernels.objectives.protocols import Iterate, NormalizedIterate
from fieldfit_kernels.observation import Observation
from fieldfit_kernels.parametrizations import POINTWISE

MAX_DUAL_REDUCTION = 30
"""A step may divide a dual variable by at most this factor, so that it keeps its sign."""


@dataclass(frozen=True)
class ConstrainedIterate(Iterate):
    """A field that need not satisfy the constraints. Its energy includes their terms."""

    cell_gradient: Array
    """The derivative of the likelihood and the mask term with respect to each cell."""
    terms: LikelihoodTerms
    linearization: ConstraintLinearization


@dataclass(frozen=True)
class ConstrainedHessian(LatticeHessian):
    """The Hessian of the Lagrangian. Its data term is diagonal in the cells, so `mass` is None."""

    space: ConstrainedFieldSpace
    constraint: Constraint
    iterate: ConstrainedIterate
    likelihood_curvature: Array
    """The likelihood's own part of `cell_weights`."""

    def matvec(self, vector: Array) -> tuple[Array, Array]:
        """Return the product with `vector`, and the vector's field."""
        field = self.space.compute_field(vector)
        product = self.constraint.apply_hessian(
            self.space, self.iterate.linearization, self.cell_weights, vector, field
        )
        return product, field

    def predict_dual(self, field_step: Array) -> Array:
        """Return the likelihood's gradient after `field_step` to first order, keeping its sign."""
        gradient = self.iterate.terms.gradient
        change = self.constraint.project_tangent(self.space, self.iterate.linearization, field_step)
        predicted = gradient + self.likelihood_curvature * change
        return namespace(gradient).minimum(predicted, gradient / MAX_DUAL_REDUCTION)

    def compute_block(self, modes: ModeSet) -> Array:
        """Include a penalty on changes of ∫ P dy, which keeps steps close to the constraint."""
        xp, jacobian = namespace(self.scale), self._compute_violation_jacobian(modes)
        penalty = append_axes(self.constraint.penalty, self.lattice.ndim)
        weighted = self.space.apply_penalty_matrix(jacobian) * penalty
        left, right = (
            xp.ascontiguousarray(array.reshape(*array.shape[:2], -1).transpose(1, 0, 2))
            for array in (jacobian, weighted)
        )
        matrix = super().compute_block(modes)
        matrix += left @ right.transpose(0, 2, 1)
        return matrix

    def _compute_violation_jacobian(self, modes: ModeSet) -> Array:
        """Return ∂(∫ P dy)/∂z for `modes`, of shape (mode, batch, *x shape, *ones)."""
        lattice, xp, moments = (
            self.lattice,
            namespace(self.scale),
            self.iterate.linearization.gradient,
        )
        for array_axis in lattice.y_array_axes:
            mode_count = modes.box_shape[array_axis]
            moments = lattice.axes[array_axis].to_modes(moments, array_axis, mode_count)
        jacobian = xp.moveaxis(moments[(..., *modes.indices[len(lattice.x) :])], -1, 0)
        scale = append_axes(modes.gather(self.scale).T, lattice.ndim)
        jacobian = append_axes(jacobian, len(lattice.y)) * scale
        for index, axis in enumerate(lattice.x):
            basis = axis.to_cells(xp.eye(modes.box_shape[index], axis.mode_count), -1)
            basis = basis[modes.indices[index]].reshape(len(modes), *[1] * (1 + index), -1)
            jacobian = jacobian * append_axes(basis, lattice.ndim - 1 - index)
        return jacobian


@dataclass(frozen=True)
class PointwiseObjective:
    """E = −Σ counts · ln P(φ) + ½|z|², subject to ∫ P dy = 1 and P ≥ 0.

    It implements `ConstrainedObjective`. Its fields and counts include the padding of free axes.
    """

    space: ConstrainedFieldSpace
    likelihood: Likelihood
    constraint: Constraint
    counts: Array
    mask: MaskTerm | None

    @classmethod
    def from_counts(
        cls,
        lattice: Lattice,
        counts: Array,
        variances: Array,
        observation: Observation,
        parametrization: str,
        constraint: str,
    ) -> Self:
        """Build the objective from the arguments of `solve` and the names in its `Method`."""
        if not observation.is_local:
            raise ValueError(
                f"Blur and censoring need parametrization='softmax', not {parametrization!r}."
            )
        pointwise, log_exposure = POINTWISE[parametrization], observation.log_exposure
        space = ConstrainedFieldSpace.from_counts(lattice, pointwise, counts, variances)
        counts = lattice.pad(counts)
        likelihood: Likelihood
        if term := pointwise.get_nonnegative_term(counts, space.quadrature_weights > 0):
            likelihood = NonnegativeLikelihood.from_counts(term.counts, term.is_constrained)
        else:
            likelihood = UnconstrainedLikelihood(pointwise.density, counts)
        mask = (
            None if log_exposure is None else MaskTerm.from_exposure(space, lattice, log_exposure)
        )
        return cls(space, likelihood, CONSTRAINTS[constraint](space), counts, mask)

    @property
    def scale(self) -> Array:
        """The prior's standard deviation for each mode."""
        return self.space.scale

    def compute_field(self, z: Array) -> Array:
        """Return the field of `z`."""
        return self.space.compute_field(z)

    def compute_uniform_z(self) -> Array:
        """Return the z of a density that is uniform, as far as zero edges allow."""
        ones = namespace(self.counts).ones_like(self.counts)
        return self.space.whiten_field(self.space.normalize_field(ones))

    def evaluate(self, z: Array, field: Array | None = None) -> ConstrainedIterate:
        """Evaluate the energy at `z`, after the scheme's projection. `field` saves a transform."""
        space = self.space
        field = space.compute_field(z) if field is None else field
        z, field = self.constraint.project_point(space, z, field)
        density, derivative, _ = space.parametrization.density(field)
        terms = self.likelihood.evaluate(field)
        linearization = self._linearize_constraint(field, density, derivative)
        constraint_energy = self.constraint.compute_energy(space, linearization)
        energy = terms.value + space.compute_prior_energy(z) + constraint_energy
        cell_gradient = terms.gradient
        if self.mask:
            energy += self.mask.compute_tangent(space, density)
            cell_gradient = cell_gradient + self.mask.compute_density_gradient(space) * derivative
        return ConstrainedIterate(z, field, energy, cell_gradient, terms, linearization)

    def compute_gradient(self, iterate: ConstrainedIterate) -> Array:
        """Return the gradient of the Lagrangian with respect to z at `iterate`."""
        cell_gradient = multiply_add(
            self._compute_multiplier(iterate), iterate.linearization.gradient, iterate.cell_gradient
        )
        return self.space.project_gradient(cell_gradient, iterate.z)

    def compute_curvature(
        self, iterate: ConstrainedIterate, predicted_dual: Array | None = None
    ) -> ConstrainedHessian:
        """Return the Lagrangian's Hessian at `iterate`, with negative cell weights set to zero."""
        space, likelihood_curvature = self.space, iterate.terms.curvature
        if predicted_dual is not None:
            likelihood_curvature = self.likelihood.compute_newton_curvature(
                iterate.terms, predicted_dual
            )
        _, _, second_derivative = space.parametrization.density(iterate.field)
        density_gradient = self._compute_multiplier(iterate) * space.quadrature_weights
        if self.mask:
            density_gradient = density_gradient + self.mask.compute_density_gradient(space)
        cell_weights = likelihood_curvature + density_gradient * second_derivative
        return ConstrainedHessian(
            lattice=space.lattice,
            scale=space.scale,
            cell_weights=cell_weights.clip(0, None),
            mass=None,
            space=space,
            constraint=self.constraint,
            iterate=iterate,
            likelihood_curvature=likelihood_curvature,
        )

    def project_feasible(self, iterate: ConstrainedIterate) -> tuple[NormalizedIterate, Array]:
        """Return a valid field near `iterate`, with its true energy, and the gap, (batch,)."""
        space, xp = self.space, namespace(iterate.z)
        field = space.normalize_field(iterate.terms.feasible_field)
        z, density = space.whiten_field(field), space.parametrization.density(field)[0]
        log_likelihood = dot(self.counts, compute_log_magnitude(density), space.lattice.ndim)
        energy = space.compute_prior_energy(z) - log_likelihood
        if self.mask:
            energy += self.mask.compute_tangent(space, density)
        value_offset, barrier_gap = self.likelihood.compute_gap_terms(iterate.terms, iterate.field)
        gap = xp.abs(energy - iterate.energy + value_offset) + barrier_gap
        if self.mask:
            tangent_error = self.mask.compute_tangent_error(space, density)
            energy, gap = energy - tangent_error, gap + estimate_mask_gap(tangent_error)
        return NormalizedIterate(z, field, energy, density * space.quadrature_weights), gap

    def update_multipliers(self, iterate: ConstrainedIterate, gap: Array, is_due: Array) -> Self:
        """Return the objective with new multipliers for the members where `is_due` is true."""
        space, mask = self.space, self.mask
        if mask:
            field = space.normalize_field(iterate.terms.feasible_field)
            density = space.parametrization.density(field)[0]
            mask_gap = estimate_mask_gap(mask.compute_tangent_error(space, density))
            gap = (gap - mask_gap).clip(0, None)
            mask = mask.update_estimate(space, density, is_due)
        return replace(
            self,
            mask=mask,
            likelihood=self.likelihood.update_multipliers(iterate.terms, gap, is_due),
            constraint=self.constraint.update_multipliers(space, iterate.linearization, is_due),
        )

    def compute_normalization_multiplier(self, iterate: NormalizedIterate) -> Array:
        """Return ∫ R dy at `iterate` for each x cell, with R = N − (P/P′) K φ."""
        space = self.space
        direction = space.parametrization.compute_rescaling_direction(iterate.field)
        return space.totals - space.dot_over_y(direction, space.apply_prior_precision(iterate.z))

    def _compute_multiplier(self, iterate: ConstrainedIterate) -> Array:
        return self.constraint.compute_multiplier(
            self.space, iterate.linearization, iterate.z, iterate.cell_gradient
        )

    def _linearize_constraint(
        self, field: Array, density: Array, derivative: Array
    ) -> ConstraintLinearization:
        space, weights = self.space, self.space.quadrature_weights
        gradient = namespace(field).broadcast_to(derivative * weights, field.shape)
        direction = space.compute_rescaling_direction(field)
        return ConstraintLinearization(
            violation=space.dot_over_y(density, weights) - 1,
            gradient=gradient,
            rescaling_direction=direction / space.dot_over_y(gradient, direction),
        )
