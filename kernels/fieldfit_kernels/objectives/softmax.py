"""The energy (E) of multinomial counts on one lattice, under the softmax parametrization."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.arrays.softmax import apply_softmax_hessian, softmax
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.hessian_blocks import LatticeHessian
from fieldfit_kernels.objectives.protocols import NormalizedIterate
from fieldfit_kernels.observation import Observation


@dataclass(frozen=True)
class SoftmaxHessian(LatticeHessian):
    """The Hessian of E with respect to z: the identity, plus the whitened data term (H)."""

    def matvec(self, vector: Array) -> tuple[Array, Array]:
        """Return the product with `vector`, (..., batch, *mode_shape), and the vector's field."""
        field = self.lattice.to_cells(vector, self.scale)
        weighted = apply_softmax_hessian(field, self.mass, self.cell_weights, len(self.lattice.y))
        return self.lattice.to_modes(weighted, self.scale, vector), field

    def compute_trace_gradient(self, fields: Array) -> Array:
        """Return ∂/∂φ of Σ δᵀ H δ over the changes δ in `fields`, (count, batch, *shape).

        `fields` is overwritten.
        """
        y_ndim = len(self.lattice.y)
        fields -= append_axes(dot(self.mass, fields, y_ndim), y_ndim)
        variance = namespace(fields).square(fields, out=fields).sum(axis=0)
        variance -= append_axes(dot(self.mass, variance, y_ndim), y_ndim)
        return self.cell_weights * variance


@dataclass(frozen=True)
class SoftmaxObjective:
    """E = −Σ counts · ln P + ½|z|², where P = e^φ / ∫ e^φ dy and φ = Σ scale · z · ψ.

    It implements `Objective`. Its methods also take z with more axes before the batch axis.
    """

    lattice: Lattice
    counts: Array
    """(batch, *shape)."""
    totals: Array
    """The counts summed over y, with y axes of length 1."""
    scale: Array
    """The prior's standard deviation for each mode, (batch, *mode_shape)."""
    observation: Observation = dataclasses.field(default_factory=Observation)
    """P is multiplied by its exposure and renormalized. `ObservedObjective` uses the rest of it."""

    @classmethod
    def from_counts(cls, lattice: Lattice, counts: Array, variances: Array) -> Self:
        """Build the objective of `counts` under a prior with `variances`, (batch, *mode_shape)."""
        totals = counts.sum(axis=lattice.y_array_axes, keepdims=True)
        return cls(lattice, counts, totals, compute_scale(lattice, variances))

    def compute_field(self, z: Array) -> Array:
        """Return the field φ of `z`."""
        return self.lattice.to_cells(z, self.scale)

    def evaluate(self, z: Array, field: Array | None = None) -> NormalizedIterate:
        """Evaluate the energy at `z`. Passing its `field` saves a transform."""
        ndim = self.lattice.ndim
        field = self.compute_field(z) if field is None else field
        observed_field = field
        if self.observation.log_exposure is not None:
            observed_field = field + self.observation.log_exposure
        mass, log_total = softmax(observed_field, len(self.lattice.y))
        log_mean = log_total - math.log(self.lattice.y_size)
        data_term = dot(self.totals, log_mean, ndim) - dot(self.counts, field, ndim)
        return NormalizedIterate(z, field, data_term + 0.5 * dot(z, z, ndim), mass)

    def compute_gradient(self, iterate: NormalizedIterate) -> Array:
        """Return the gradient of E with respect to z at `iterate`."""
        cell_gradient = self.totals * iterate.mass
        cell_gradient -= self.counts
        return self.lattice.to_modes(cell_gradient, self.scale, iterate.z)

    def compute_curvature(self, iterate: NormalizedIterate) -> SoftmaxHessian:
        """Return the exact Hessian at `iterate`."""
        return SoftmaxHessian(self.lattice, self.scale, self.totals * iterate.mass, iterate.mass)


def compute_scale(lattice: Lattice, variances: Array) -> Array:
    """Return the standard deviations of a prior with `variances`, on the modes that change P."""
    scale = namespace(variances).sqrt(variances)
    if all(axis.edge != "zero" for axis in lattice.y):
        scale[(..., *[0] * len(lattice.y))] = 0  # a field that is constant in y changes no P
    return scale
