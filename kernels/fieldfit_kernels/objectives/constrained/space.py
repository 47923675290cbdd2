"""The fields of a pointwise density: their prior, and their projection onto ∫ P dy = 1."""

from dataclasses import dataclass
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.parametrizations import Pointwise

MIN_RELATIVE_SCALE = 1e-9
"""Rescaling adds rounding error to every mode, which whitening divides by the mode's scale. So no
scale may be below this fraction of the largest."""
TAPER_NEWTON_STEPS = 6
"""Newton steps that normalize a tapered field. A fixed count needs no round trip from a GPU."""


@dataclass(frozen=True)
class ConstrainedFieldSpace:
    """Fields on a lattice that includes the padding of free axes.

    The padding along y holds no probability. The padding along x is normalized like any other x
    without data, which keeps a smooth field smooth when it is renormalized.
    """

    lattice: Lattice
    parametrization: Pointwise
    scale: Array
    """The prior's standard deviation for each mode, (batch, *mode_shape)."""
    whitening_scale: Array
    """v / scale, where v is the volume of a cell."""
    is_penalized: Array
    """False for a mode of infinite variance. Its scale then only sets the unit of z."""
    quadrature_weights: Array
    """Each cell's weight in ∫ dy."""
    taper: Array | None
    """The fraction of a rescaling that each cell takes, where a zero edge must stay at zero."""
    x_precision: Array
    """The prior's precision for each mode along x, of a field that is constant along y."""
    totals: Array
    """The counts summed over y, with y axes of length 1."""

    @classmethod
    def from_counts(
        cls, lattice: Lattice, parametrization: Pointwise, counts: Array, variances: Array
    ) -> Self:
        """Build the space for `counts` on `lattice`, under a prior with `variances`."""
        xp, padded, batch_size = namespace(counts), lattice.with_padding, len(counts)
        is_penalized = ~xp.isinf(variances)
        scale = xp.sqrt(xp.where(is_penalized, variances, 1) / lattice.volume)
        max_scale = scale.max(axis=lattice.array_axes, keepdims=True)
        scale = xp.maximum(scale, MIN_RELATIVE_SCALE * max_scale)
        y_lattice = Lattice((), lattice.y)
        weights = y_lattice.pad(xp.full((batch_size, *y_lattice.shape), 1 / lattice.y_size))
        weights = weights.reshape(batch_size, *[1] * len(lattice.x), *y_lattice.mode_shape)
        taper = None
        has_zero_edge = any(axis.edge == "zero" for axis in lattice.y)
        # If P(0) = 0, a uniform rescaling already leaves a zero edge at zero.
        if has_zero_edge and parametrization.density(xp.zeros(()))[0]:
            first_mode = xp.zeros((batch_size, *y_lattice.mode_shape))
            first_mode[(..., *[0] * len(lattice.y))] = 1
            taper = Lattice((), padded.y).to_cells(first_mode).reshape(weights.shape)
        return cls(
            lattice=padded,
            parametrization=parametrization,
            scale=scale,
            whitening_scale=1 / (scale * padded.size),
            is_penalized=is_penalized,
            quadrature_weights=weights,
            taper=taper,
            x_precision=scale[(..., *[slice(1)] * len(lattice.y))] ** -2,
            totals=lattice.pad(counts).sum(axis=lattice.y_array_axes, keepdims=True),
        )

    def compute_field(self, z: Array) -> Array:
        """Return the field of `z`."""
        return self.lattice.to_cells(z, self.scale)

    def whiten_field(self, field: Array) -> Array:
        """Return the z of `field`."""
        return self.lattice.to_modes(field, self.whitening_scale)

    def project_gradient(self, cell_gradient: Array, z: Array) -> Array:
        """Turn `cell_gradient` into a gradient with respect to z, and add the prior's at `z`."""
        return self.lattice.to_modes(cell_gradient, self.scale, z * self.is_penalized)

    def apply_prior_precision(self, z: Array) -> Array:
        """Return v K φ for the field of `z`: the prior term's gradient in the cells."""
        return self.lattice.to_cells(z * self.is_penalized, self.whitening_scale)

    def compute_prior_energy(self, z: Array) -> Array:
        """Return ½|`z`|² over the penalized modes, (batch,)."""
        return 0.5 * dot(z, z * self.is_penalized, self.lattice.ndim)

    def dot_over_y(self, first: Array, second: Array) -> Array:
        """Return Σ `first` · `second` over y, with y axes of length 1."""
        return append_axes(dot(first, second, len(self.lattice.y)), len(self.lattice.y))

    def compute_rescaling_direction(self, field: Array) -> Array:
        """Return the direction in which `normalize_field` moves `field`."""
        direction = self.parametrization.compute_rescaling_direction(field)
        return direction if self.taper is None else direction * self.taper

    def normalize_field(self, field: Array) -> Array:
        """Rescale the density of `field` at each x so that ∫ P dy = 1."""
        parametrization, weights = self.parametrization, self.quadrature_weights
        if self.taper is not None:
            for _ in range(TAPER_NEWTON_STEPS):  # Newton's method on ln ∫ P dy
                density = parametrization.density(field)[0]
                integral = self.dot_over_y(density, weights)
                mean_taper = self.dot_over_y(density, weights * self.taper) / integral
                field = parametrization.rescaled(field, integral ** (-self.taper / mean_taper))
        integral = self.dot_over_y(parametrization.density(field)[0], weights)
        factor = 1 / namespace(field).where(integral > 0, integral, 0)
        return parametrization.rescaled(field, factor)

    def apply_penalty_matrix(self, violation: Array) -> Array:
        """Return W e for e = `violation`. Changing ∫ P dy by e(x) costs about ½ e·W e of energy."""
        x_lattice = Lattice(self.lattice.x, (Axis(1),) * len(self.lattice.y))
        coefficients = x_lattice.to_modes(violation) * self.x_precision
        prior_part = x_lattice.to_cells(coefficients) / x_lattice.size**2
        mean_total = self.totals.mean(axis=self.lattice.array_axes, keepdims=True)
        return prior_part + (self.totals + mean_total) * violation
