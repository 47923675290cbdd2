"""The uncertainty of a frame's location and scale, which the field's posterior does not contain.

If the location and scale absorb all the dependence on x, the field hardly varies with x, and its
draws are as narrow in a gap as among the rows. So each draw is also shifted and stretched along y
by a random error. That error is the posterior deviation of a smoothing spline, as rough as the
fitted location or log scale, given the Fisher information of the rows at each x.
"""

from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Self

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform, LocationScale
from fieldfit.frames.batching import map_transform_arrays
from fieldfit.frames.frame import Frame, get_cell_centres
from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import TINY, Array, namespace

BASIS_SIZES = {1: 96, 2: 16, 3: 6}
"""The spline's basis functions along each earlier axis, by the number of those axes."""
PENALTIES = 10.0 ** np.arange(-12, 1, 0.25)
"""Roughness penalties of equal prior probability, relative to the total precision of the rows."""
DIFFERENCE_STEP = 0.05
"""The finite difference, in units of the scale, that gives the Fisher information."""
MAX_LOG_SCALE_ERROR = 2.0
MIN_RELATIVE_PRECISION = 1e-9
"""Keeps the least-squares problems regular where there are no rows."""


@dataclass(frozen=True)
class _Resampler:
    """Moves densities on the lattice to where another location and scale of one axis put them."""

    axis: int
    transform: AxisTransform
    location_scale: LocationScale
    """At the cells of the earlier axes, (1, *earlier_shape, 1)."""
    cell_values: Array
    """The column's value at each cell, (1, *earlier_shape, cell_count)."""
    log_slope: Array

    def resample(self, values: Array, shift: Array, log_stretch: Array) -> Array:
        """Return `values`, (draw, *cells), with errors that are shaped as `location_scale`."""
        xp, axis = namespace(values), 1 + self.axis
        location, log_scale = self.location_scale
        log_stretch = log_stretch.clip(-MAX_LOG_SCALE_ERROR, MAX_LOG_SCALE_ERROR)
        positions, log_slope = self.transform.forward(
            self.cell_values, LocationScale(location + shift, log_scale + log_stretch)
        )
        cell_count, later_ndim = values.shape[axis], values.ndim - axis - 1
        coordinate = append_axes((positions * cell_count - 0.5).clip(0, cell_count - 1), later_ndim)
        lower_index = xp.minimum(coordinate.astype(int), cell_count - 2)
        log_values = xp.log(values + TINY)
        lower, upper = (xp.take_along_axis(log_values, lower_index + side, axis) for side in (0, 1))
        log_values = lower + (coordinate - lower_index) * (upper - lower)
        log_values += append_axes(log_slope - self.log_slope, later_ndim)
        normalized_axes = tuple(range(axis, values.ndim))
        resampled = xp.exp(log_values - log_values.max(axis=normalized_axes, keepdims=True)) + TINY
        total, new_total = (a.sum(axis=normalized_axes, keepdims=True) for a in (values, resampled))
        return resampled * (total / new_total)


@dataclass(frozen=True)
class _SplineError:
    """The posterior of a smoothing spline about its mean, as a sum of independent terms."""

    terms: np.ndarray
    """(cell, term)."""
    deviations: np.ndarray
    """(penalty, term)."""
    penalty_probabilities: np.ndarray

    @classmethod
    def from_fit(
        cls, fitted: np.ndarray, precision: np.ndarray, linear: np.ndarray, basis: np.ndarray
    ) -> Self:
        """Return the error of `fitted`, given each cell's `precision`.

        The columns of `linear` are unpenalized. The first is the constant, whose error is left out
        because the field has it. The columns of `basis` have equal roughness.
        """
        root_precision = np.sqrt(precision / precision.mean() + MIN_RELATIVE_PRECISION)
        orthonormal, triangular = np.linalg.qr(root_precision[:, None] * linear)
        linear = linear @ np.linalg.inv(triangular)
        basis = basis - linear @ (orthonormal.T * root_precision @ basis)
        weighted = basis.T * precision
        eigenvalues, eigenvectors = np.linalg.eigh(weighted @ basis)
        eigenvalues = eigenvalues.clip(0)
        total_precision = (weighted * basis.T).sum() + MIN_RELATIVE_PRECISION * precision.sum()
        penalties = PENALTIES[:, None] * total_precision
        # The deviance that new rows are expected to have, if `fitted` is the truth.
        signal = (weighted @ (fitted - fitted.mean()) @ eigenvectors) ** 2 + eigenvalues
        deviance = np.log1p(eigenvalues / penalties) - signal / (eigenvalues + penalties)
        deviance = deviance.sum(axis=1)
        odds = np.exp((deviance.min() - deviance) / 2)
        slope_precision = np.full((len(penalties), linear.shape[1] - 1), precision.mean())
        deviations = np.c_[slope_precision, eigenvalues + penalties] ** -0.5
        # An eigenvector's sign is arbitrary, and would make the draws depend on rounding.
        eigenvectors *= np.sign(np.cos(np.arange(len(eigenvectors))) @ eigenvectors)
        return cls(np.c_[linear[:, 1:], basis @ eigenvectors], deviations, odds / odds.sum())

    def sample(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return errors of shape (draw, cell)."""
        deviations = rng.choice(self.deviations, draw_count, p=self.penalty_probabilities)
        return np.asarray(deviations * rng.standard_normal(deviations.shape) @ self.terms.T)


class LocationScaleUncertainty:
    """Random errors of the location and the scale of one y axis.

    Parameters
    ----------
    frame, axis
        A fit's frame, and an axis of it that has a location and a scale.
    values, counts
        The fit's density and counts on its lattice.
    xp
        The namespace of the draws to perturb.
    """

    def __init__(
        self, frame: Frame, axis: int, values: np.ndarray, counts: np.ndarray, xp: ModuleType
    ) -> None:
        transform = frame.transforms[axis]
        *earlier, own = (p[None] for p in np.ix_(*map(get_cell_centres, values.shape[: axis + 1])))
        location_scale = frame.evaluate_location_scale(earlier)
        assert location_scale
        cell_values = transform.inverse(own, location_scale)
        log_slope = transform.forward(cell_values, location_scale)[1]
        on_host = _Resampler(axis, transform, location_scale, cell_values, log_slope)
        self._resampler = _Resampler(
            axis,
            map_transform_arrays(transform, xp.asarray),
            LocationScale(*map(xp.asarray, location_scale)),
            xp.asarray(cell_values),
            xp.asarray(log_slope),
        )

        normalized_axes = tuple(range(axis - values.ndim, 0))
        mass = values[None] / (values.sum(axis=normalized_axes, keepdims=True) + TINY) + TINY
        row_counts = counts.sum(axis=normalized_axes)
        linear, basis = _build_spline_basis(frame, values.shape[:axis])
        zero = np.zeros_like(location_scale.log_scale)
        self._errors = []
        for fitted, shift, log_stretch in (
            (location_scale.location, DIFFERENCE_STEP * np.exp(location_scale.log_scale), zero),
            (location_scale.log_scale, zero, zero + DIFFERENCE_STEP),
        ):
            above, below = (on_host.resample(mass, shift * s, log_stretch * s) for s in (0.5, -0.5))
            information = (mass * np.log(above / below) ** 2).sum(axis=normalized_axes)
            precision = row_counts * information / (shift + log_stretch)[..., 0] ** 2
            self._errors.append(
                _SplineError.from_fit(fitted.ravel(), precision.ravel(), linear, basis)
            )

    def perturb(self, values: Array, rng: np.random.Generator) -> Array:
        """Return the densities `values`, (draw, *cells), each under a random error."""
        shape = (len(values), *self._resampler.location_scale.location.shape[1:])
        errors = np.array([error.sample(len(values), rng).reshape(shape) for error in self._errors])
        return self._resampler.resample(values, *namespace(values).asarray(errors))


def _build_spline_basis(frame: Frame, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return linear functions, and functions of equal roughness, as columns over `shape`."""
    linear, bases, roughnesses = [np.ones(shape)], [], []
    centres = np.ix_(*map(get_cell_centres, shape))
    for transform, positions in zip(frame.transforms, centres, strict=False):
        axis = Axis(positions.size, "periodic" if transform.is_periodic else "free")
        basis_size = min(BASIS_SIZES[len(shape)], axis.mode_count)
        bases.append(axis.to_cells(np.eye(basis_size, axis.mode_count), -1).T)
        roughnesses.append(axis.compute_eigenvalues()[:basis_size])
        if transform.location_scale is None:
            positions = transform.standardize(transform.inverse(positions, None))[0]
        if not transform.is_periodic:
            linear.append(np.broadcast_to(positions, shape))
    roughness = reduce(np.add.outer, roughnesses).ravel()[1:]
    basis = reduce(np.kron, bases)[:, 1:] * (roughness.min() / roughness)
    return np.stack(linear, axis=-1).reshape(-1, len(linear)), basis
