"""Gaussian priors on the field. Each gives the variance of every mode: the spectrum of K⁻¹."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from types import EllipsisType

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.axis import get_eigenvalues
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.lattice import Lattice

MAX_HALF_WAVES_PER_STEP, MIN_VISIBLE_MODES = 1.1, 6
"""Quantized data resolve modes up to about the Nyquist frequency of their step. The first few
modes are always kept, so that a column with few distinct values still gets a shape."""


def _compute_weighted_eigenvalues(lattice: Lattice, weights: Array) -> Sequence[Array]:
    """Return the eigenvalues of −`weights` · ∂² for each axis, to broadcast over the modes."""
    return [
        append_axes(weights[:, array_axis], lattice.ndim)
        * get_eigenvalues(lattice.axes[array_axis], array_axis, namespace(weights))
        for array_axis in lattice.array_axes
    ]


@dataclass(frozen=True)
class Laplacian:
    """A prior with precision K = Σ coefficients[k] · Lᵏ, where L = −Σ axis_weights · ∂².

    Parameters
    ----------
    coefficients
        (batch, power), from the constant term up.
    axis_weights
        (batch, axis).
    """

    coefficients: Array
    axis_weights: Array

    def variances(self, lattice: Lattice) -> Array:
        """Return each mode's variance, (batch, *mode_shape). It is infinite where K is zero."""
        xp = namespace(self.coefficients)
        laplacian = reduce(xp.add, _compute_weighted_eigenvalues(lattice, self.axis_weights))
        precision = xp.zeros_like(laplacian)
        for power in reversed(range(self.coefficients.shape[1])):
            precision *= laplacian
            precision += append_axes(self.coefficients[:, power], lattice.ndim)
        with np.errstate(divide="ignore"):
            return xp.reciprocal(precision, out=precision)


@dataclass(frozen=True)
class MaternPrior:
    """A Matérn prior, whose spectrum is proportional to (2ν + Σ ℓ² k²)^−(ν + ndim/2).

    Parameters
    ----------
    lengths
        The correlation lengths (ℓ) on the unit box, (batch, axis).
    amplitude
        The standard deviation (σ) of the field, (batch,).
    smoothness
        ν, (batch,).
    trend
        The standard deviation added to the first two nonconstant modes along each y axis, which
        frees the overall slope and curvature, (batch,).
    """

    lengths: Array
    amplitude: Array
    smoothness: Array
    trend: Array

    def variances(self, lattice: Lattice) -> Array:
        """Return each mode's variance on `lattice`, of shape (batch, *mode_shape)."""
        variances = self._compute_stationary_spectrum(lattice)[0]
        for modes in _index_trend_modes(lattice):
            variances[modes] += self.trend[:, None] ** 2
        return variances

    def compute_log_variance_jacobian(self, lattice: Lattice) -> Array:
        """Return ∂ ln variance / ∂(ln ℓ₁, …, ln σ, ln ν, ln trend), along a new first axis."""
        xp = namespace(self.lengths)
        variances, base, exponent = self._compute_stationary_spectrum(lattice)
        variance_fraction = variances / variances.sum(axis=lattice.array_axes, keepdims=True)
        derivatives = [
            -2 * exponent * term / base
            for term in _compute_weighted_eigenvalues(lattice, self.lengths**2)
        ]
        smoothness = exponent - lattice.ndim / 2
        derivatives.append(-smoothness * (xp.log(base) + 2 * exponent / base))
        derivatives = [
            derivative
            - (variance_fraction * derivative).sum(axis=lattice.array_axes, keepdims=True)
            for derivative in derivatives
        ]
        by_amplitude, by_trend = xp.full_like(variances, 2.0), xp.zeros_like(variances)
        *by_length, by_smoothness = derivatives
        jacobian = xp.stack([*by_length, by_amplitude, by_smoothness, by_trend])
        for modes in _index_trend_modes(lattice):
            stationary_fraction = variances[modes] / (variances[modes] + self.trend[:, None] ** 2)
            jacobian[modes] *= stationary_fraction
            jacobian[-1][modes] = 2 * (1 - stationary_fraction)
        return jacobian

    def _compute_stationary_spectrum(self, lattice: Lattice) -> tuple[Array, Array, Array]:
        """Return the variances without the trend, and the spectrum's base and exponent."""
        xp = namespace(self.lengths)
        smoothness = append_axes(self.smoothness, lattice.ndim)
        base = reduce(
            xp.add, _compute_weighted_eigenvalues(lattice, self.lengths**2), 2 * smoothness
        )
        exponent = smoothness + lattice.ndim / 2
        min_base = base[(..., *[slice(1)] * lattice.ndim)]
        variances = xp.exp(exponent * xp.log(min_base / base))
        total_variance = append_axes(self.amplitude**2, lattice.ndim) * lattice.volume
        variances *= total_variance / variances.sum(axis=lattice.array_axes, keepdims=True)
        return variances, base, exponent


def limit_bandwidth(variances: Array, lattice: Lattice, steps: np.ndarray) -> Array:
    """Zero `variances`, in place, for the modes that quantized data cannot resolve.

    `steps` holds the quantization steps on the unit box, (batch, axis), on the host. Spreading each
    row over its step gives piecewise constant counts, and those modes would fit only their jumps.
    """
    for array_axis, axis in zip(lattice.array_axes, lattice.axes, strict=True):
        half_waves = abs(axis.count_half_waves(np.arange(axis.mode_count)))
        is_visible = (
            np.outer(steps[:, array_axis], half_waves) * axis.cell_count / axis.mode_count
            < MAX_HALF_WAVES_PER_STEP
        ) | (half_waves < MIN_VISIBLE_MODES)
        if not is_visible.all():
            shape = (
                len(steps),
                *(-1 if other == array_axis else 1 for other in lattice.array_axes),
            )
            variances *= namespace(variances).asarray(is_visible.reshape(shape))
    return variances


def _index_trend_modes(lattice: Lattice) -> list[tuple[EllipsisType | slice | int, ...]]:
    """Return an index of the first two nonconstant modes for each y axis of `lattice`."""
    return [
        (
            ...,
            *(
                slice(1, 3) if array_axis == y_array_axis else 0
                for array_axis in lattice.array_axes
            ),
        )
        for y_array_axis in lattice.y_array_axes
    ]
