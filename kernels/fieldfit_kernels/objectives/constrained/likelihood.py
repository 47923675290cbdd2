"""The data term −Σ counts · ln P(φ) of a pointwise density, with or without the bound φ ≥ 0."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from fieldfit_kernels.arrays.batch import append_axes, dot, sum_trailing_axes
from fieldfit_kernels.backend import TINY, Array, namespace

INITIAL_PENALTY, PENALTY_GROWTH = 30.0, 2.0
"""The penalty starts at this multiple of a cell's count plus the mean count. It grows while the
gap is larger than the pseudocounts explain."""
GAP_ROUNDING = 1e-11
"""In nats. A gap below this is rounding error, and must not raise the penalty."""
PSEUDOCOUNT_FRACTION = 0.2
"""The pseudocounts add up to this fraction of the gap, and at first of the counts."""
MIN_MEAN_COUNT = 1e-30
"""Keeps the penalty positive for a member without data."""


@dataclass(frozen=True)
class LikelihoodTerms:
    """The data term of each member, and its derivatives with respect to each cell."""

    value: Array
    """(batch,)."""
    gradient: Array
    curvature: Array
    """The diagonal of the Hessian, which has no other entries."""
    feasible_field: Array
    """The field, adjusted to satisfy the bound."""


class Likelihood(Protocol):
    """A data term that is a sum over cells."""

    def evaluate(self, field: Array) -> LikelihoodTerms:
        """Return the value and the derivatives at `field`."""

    def compute_newton_curvature(self, terms: LikelihoodTerms, predicted_dual: Array) -> Array:
        """Return the curvature for a Newton step, given the last step's predicted gradient."""

    def compute_gap_terms(self, terms: LikelihoodTerms, field: Array) -> tuple[Array, Array]:
        """Return how far the value lies above the Lagrangian's, and that above a lower bound."""

    def update_multipliers(self, terms: LikelihoodTerms, gap: Array, is_due: Array) -> Self:
        """Return the term with new multipliers for the members where `is_due` is true."""


@dataclass(frozen=True)
class UnconstrainedLikelihood:
    """The plain data term, for a parametrization in which every field has a positive density."""

    density: Callable[[Array], tuple[Array, Array, Array]]
    counts: Array

    def evaluate(self, field: Array) -> LikelihoodTerms:
        density, derivative, second_derivative = self.density(field)
        density = density + TINY
        value = -dot(self.counts, namespace(field).log(density), field.ndim - 1)
        log_derivative = derivative / density
        curvature = self.counts * (log_derivative**2 - second_derivative / density)
        return LikelihoodTerms(value, -self.counts * log_derivative, curvature, field)

    def compute_newton_curvature(self, terms: LikelihoodTerms, predicted_dual: Array) -> Array:
        return terms.curvature

    def compute_gap_terms(self, terms: LikelihoodTerms, field: Array) -> tuple[Array, Array]:
        return 0.0, 0.0

    def update_multipliers(self, terms: LikelihoodTerms, gap: Array, is_due: Array) -> Self:
        return self


@dataclass(frozen=True)
class NonnegativeLikelihood:
    """−Σ c ln φ subject to φ ≥ 0 in the constrained cells, by the method of multipliers.

    Clipping φ itself would leave kinks, whose prior energy can far exceed what the step gained.
    So a copy (u) is clipped, and coupled to the field by a multiplier (λ) and a penalty (ρ):

        min over u ≥ 0 of −c ln u + λ (u − φ) + ½ ρ (u − φ)².

    That is finite for every φ, and its curvature is at most ρ. An empty cell has u = 0 while
    φ < λ/ρ. Pseudocounts, which shrink with the gap, smooth that corner for Newton's method.
    """

    counts: Array
    is_constrained: Array
    regularized_counts: Array
    """The counts of the constrained cells, raised to at least the pseudocount."""
    multiplier: Array
    penalty: Array

    @classmethod
    def from_counts(cls, counts: Array, is_constrained: Array) -> Self:
        """Build the term of `counts`, with the multipliers of a uniform density."""
        ndim = counts.ndim - 1
        mean = append_axes(sum_trailing_axes(counts, ndim), ndim) / counts[0].size + MIN_MEAN_COUNT
        regularized = (
            namespace(counts).maximum(counts, PSEUDOCOUNT_FRACTION * mean) * is_constrained
        )
        penalty = INITIAL_PENALTY * (mean + counts)
        return cls(counts, is_constrained, regularized, multiplier=regularized, penalty=penalty)

    def evaluate(self, field: Array) -> LikelihoodTerms:
        xp, ndim = namespace(field), field.ndim - 1
        # u solves u² − shifted · u − product = 0. This form of the roots avoids cancellation.
        shifted = field - self.multiplier / self.penalty
        product = self.regularized_counts / self.penalty
        root_distance = xp.sqrt(shifted**2 + 4 * product) + TINY
        large_root = (xp.abs(shifted) + root_distance) / 2
        small_root, is_positive = product / large_root, shifted > 0
        u = xp.where(self.is_constrained, xp.where(is_positive, large_root, small_root), field)
        dual = xp.where(is_positive, small_root, large_root) * self.penalty * self.is_constrained
        value = dot(self.multiplier + dual, u - field, ndim) / 2
        value -= dot(self.regularized_counts, compute_log_magnitude(u), ndim)
        return LikelihoodTerms(value, -dual, dual / root_distance, u)

    def compute_newton_curvature(self, terms: LikelihoodTerms, predicted_dual: Array) -> Array:
        """A primal-dual step. With its primal curvature, a cell near the bound would overshoot."""
        xp = namespace(predicted_dual)
        inverse = 1 / self.penalty + xp.abs(terms.feasible_field / predicted_dual)
        return xp.fmax(terms.curvature, self.is_constrained / inverse)

    def compute_gap_terms(self, terms: LikelihoodTerms, field: Array) -> tuple[Array, Array]:
        ndim, pseudocounts = field.ndim - 1, self.regularized_counts - self.counts
        coupling = dot(self.multiplier + terms.gradient, terms.feasible_field - field, ndim) / 2
        barrier = dot(pseudocounts, compute_log_magnitude(terms.feasible_field), ndim)
        return coupling - barrier, sum_trailing_axes(pseudocounts, ndim)

    def update_multipliers(self, terms: LikelihoodTerms, gap: Array, is_due: Array) -> Self:
        xp, ndim = namespace(is_due), self.counts.ndim - 1
        barrier_gap = sum_trailing_axes(self.regularized_counts - self.counts, ndim)
        needs_penalty = is_due & (gap > 2 * barrier_gap + GAP_ROUNDING)
        pseudocount = xp.where(is_due, PSEUDOCOUNT_FRACTION * gap / self.counts[0].size, xp.inf)
        regularized = xp.maximum(self.counts, append_axes(pseudocount, ndim))
        return replace(
            self,
            regularized_counts=xp.minimum(self.regularized_counts, regularized),
            multiplier=xp.where(append_axes(is_due, ndim), -terms.gradient, self.multiplier),
            penalty=self.penalty * append_axes(xp.where(needs_penalty, PENALTY_GROWTH, 1.0), ndim),
        )


def compute_log_magnitude(values: Array) -> Array:
    """Return ln |`values`|, which is kept finite at zero so that a count of zero cancels it."""
    xp = namespace(values)
    return xp.log(xp.abs(values) + TINY)
