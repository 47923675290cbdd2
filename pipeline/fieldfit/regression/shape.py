"""The density of u, the Student-t CDF of the scaled residual, on [0, 1].

A lattice fit gives p(u | location, scale). *Neighbour terms* then tilt it for each row: they add
to its logarithm the cosine modes of where similar rows' values and residuals fell.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from fieldfit.config.settings import parse_settings
from fieldfit.distributions.stencil import Stencil
from fieldfit.fitting.batch import fit_one
from fieldfit.fitting.dataset import DatasetCache
from fieldfit.fitting.result import FitResult
from fieldfit.regression.process.prediction import NEIGHBOUR_COUNTS
from fieldfit.regression.scale import estimate_group_variances
from fieldfit_kernels.backend import Device

LATTICE_GRID = {"location": 10, "scale": 5, "residual": 48}
"""The residuals are already standardised, so their shape varies slowly with the other two."""
SEGMENT_COUNT = 128
KNOTS = np.linspace(0, 1, SEGMENT_COUNT + 1)
"""A row's density is linear between these values of u."""
KNOT_WEIGHTS = np.convolve(np.diff(KNOTS), [0.5, 0.5])
"""Of the trapezoid rule."""
MODES = np.arange(1, 33)
KNOT_MODES = np.sqrt(2) * np.cos(np.pi * KNOTS[:, None] * MODES)
"""(knot, mode): orthonormal under a uniform u."""
BANDS: np.ndarray = np.array(
    [MODES == 1, MODES == 2, *(np.exp(-MODES / m) * (MODES > 2) for m in (4, 16))], float
)
"""(band, mode): a term has one coefficient for shift, spread, coarse shape and fine shape."""
INITIAL_VARIANCE, EVIDENCE_ITERATIONS, MAX_ITERATIONS = 0.02, 8, 25
LOOKUP_SIZE = 1023
"""Odd, so that a neighbour's residual of 0 is not on the edge of a cell."""
MIN_DENSITY = 1e-3
"""A floor of the lattice's density of u, so that the tails stay those of the Student-t."""


class ShapeInputs(NamedTuple):
    """What the density of u depends on, with a leading row axis."""

    location_ranks: np.ndarray
    scale_ranks: np.ndarray
    offsets: np.ndarray
    """(row, neighbour): the neighbours' targets, standardised as the row's own would be."""
    residuals: np.ndarray
    """(row, neighbour): their own residuals."""
    kriging_weights: np.ndarray
    weights: np.ndarray
    """(row, neighbour): the neighbours' weights in the likelihood."""


@dataclass(frozen=True, eq=False)
class ShapeModel:
    """The lattice fit of u, and the coefficients of the neighbour terms, of shape (term, band)."""

    lattice_fit: FitResult
    coefficients: np.ndarray

    def predict(self, inputs: ShapeInputs, degrees: float) -> np.ndarray:
        """Return the density of each row at `KNOTS`."""
        base = interpolate_lattice(self.lattice_fit, inputs)
        return _tilt(base, _build_terms(inputs, base, degrees), self.coefficients)[0]


def fit_shape(
    inputs: ShapeInputs,
    standardized: np.ndarray,
    weights: np.ndarray,
    degrees: float,
    seed: int,
    device: Device,
) -> ShapeModel:
    """Fit the `standardized` out-of-sample residuals of rows with these `weights`."""
    u = special.stdtr(degrees, standardized)
    table = {"location": inputs.location_ranks, "scale": inputs.scale_ranks, "residual": u}
    settings = {
        "x": ["location", "scale"],
        "y": "residual",
        "weights": "weight" if np.ptp(weights) else None,
        "bounds": dict.fromkeys(table, (0, 1)),
        "grid": LATTICE_GRID,
        "frame": "box",
        "resolution": 0,
        "correlation_time": 1,
        "seed": seed,
    }
    dataset = DatasetCache(lambda: iter([table | {"weight": weights}]), warns=False)
    lattice_fit = fit_one(dataset, parse_settings(settings), device)
    base = interpolate_lattice(lattice_fit, inputs)
    coefficients = _fit_coefficients(base, _build_terms(inputs, base, degrees), u, weights)
    return ShapeModel(lattice_fit, coefficients)


def interpolate_lattice(
    lattice_fit: FitResult, inputs: ShapeInputs, values: np.ndarray | None = None
) -> np.ndarray:
    """Return each row's density at `KNOTS`, for the fit's own lattice values or for `values`."""
    lattice = lattice_fit.distribution.continuous
    values = lattice.values if values is None else values
    to_knots = Stencil.from_positions(lattice.axes[2:], [KNOTS])
    table = np.maximum(to_knots.interpolate(values), MIN_DENSITY)
    to_rows = Stencil.from_positions(lattice.axes[:2], [inputs.location_ranks, inputs.scale_ranks])
    return np.asarray(to_rows.interpolate(np.ascontiguousarray(table), 1))


def _build_terms(inputs: ShapeInputs, base: np.ndarray, degrees: float) -> np.ndarray:
    """Return each term's modes in excess of those of the density `base`: (term, row, mode)."""
    starts = len(KNOTS) * np.arange(len(base))[:, None]
    offsets, residuals = (
        starts + _find_knots(values, degrees) for values in (inputs.offsets, inputs.residuals)
    )
    expected = base * KNOT_WEIGHTS @ KNOT_MODES

    def sum_modes(knots: np.ndarray, weights: np.ndarray) -> np.ndarray:
        histogram = np.bincount(knots[:, : weights.shape[1]].ravel(), weights.ravel(), base.size)
        modes = histogram.reshape(base.shape) @ KNOT_MODES
        return np.asarray(modes - weights.sum(axis=1, keepdims=True) * expected)

    nearest = [inputs.weights[:, :count] for count in NEIGHBOUR_COUNTS]
    uniform = [weights / weights.sum(axis=1, keepdims=True) for weights in nearest]
    kriging = inputs.kriging_weights.clip(0, 1)
    terms = [sum_modes(offsets, weights) for weights in (*uniform, kriging, kriging**2)]
    terms += [sum_modes(residuals, weights) for weights in uniform]
    return np.array([*terms, expected])


def _find_knots(standardized: np.ndarray, degrees: float) -> np.ndarray:
    """Return the index of the knot nearest the u of each value, from a table over z / (1 + |z|)."""
    centres = (2 * np.arange(LOOKUP_SIZE) + 1) / LOOKUP_SIZE - 1
    table = np.rint(SEGMENT_COUNT * special.stdtr(degrees, centres / (1 - abs(centres))))
    cells = (standardized / (1 + abs(standardized)) + 1) * (LOOKUP_SIZE / 2)
    return np.asarray(table.astype(int).take(cells.astype(int), mode="clip"))


def _tilt(
    base: np.ndarray, terms: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tilted density, the modes of the tilt, and the log of its normaliser."""
    field = np.einsum("trm,tm->rm", terms, (coefficients @ BANDS).astype(terms.dtype))
    density = field @ KNOT_MODES.T.astype(terms.dtype)
    peaks = density.max(axis=1, keepdims=True)
    density -= peaks
    np.exp(density, out=density)
    density *= base
    totals = density @ KNOT_WEIGHTS.astype(terms.dtype)
    density /= totals[:, None]
    return density, field, np.log(totals) + peaks[:, 0]


def _fit_coefficients(
    base: np.ndarray, terms: np.ndarray, u: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the MAP coefficients of `terms` for the observed `u`.

    The modes are orthonormal under a nearly uniform density, so the Hessian is nearly the Gram
    matrix of the terms. That gives the evidence of the prior variances, and the preconditioner.
    """
    shape = len(terms), len(BANDS)
    by_mode = terms.transpose(2, 0, 1).copy()
    grams = by_mode * weights @ by_mode.mT
    gram = np.einsum("mst,am,bm->satb", grams, BANDS, BANDS).reshape(np.prod(shape), -1)
    observed = np.sqrt(2) * np.cos(np.pi * u[:, None] * MODES)
    base, terms, quadrature = (
        array.astype(np.float32) for array in (base, terms, KNOT_WEIGHTS[:, None] * KNOT_MODES)
    )

    def compute_likelihood(vector: np.ndarray) -> tuple[float, np.ndarray]:
        density, field, log_totals = _tilt(base, terms, vector.reshape(shape))
        scores = (weights[:, None] * (observed - density @ quadrature)).astype(np.float32)
        gradient = np.einsum("trm,rm->tm", terms, scores) @ BANDS.T
        return weights @ ((field * observed).sum(axis=1) - log_totals), gradient.ravel()

    band_indices = np.indices(shape)[1].ravel()
    projection = compute_likelihood(np.zeros(len(gram)))[1]
    prior = np.full(len(gram), INITIAL_VARIANCE)
    for _ in range(EVIDENCE_ITERATIONS):
        covariance = np.linalg.inv(gram + np.diag(1 / prior))
        solution = covariance @ projection
        prior = estimate_group_variances(solution, covariance, prior, band_indices)[band_indices]
    root = linalg.inv(linalg.cholesky(gram + np.diag(1 / prior)))

    def compute_energy(whitened: np.ndarray) -> tuple[float, np.ndarray]:
        vector = root @ whitened
        likelihood, gradient = compute_likelihood(vector)
        return vector @ (vector / prior) / 2 - likelihood, (vector / prior - gradient) @ root

    options = {"maxiter": MAX_ITERATIONS, "ftol": 1e-4}
    start = np.zeros(len(gram))
    result = optimize.minimize(compute_energy, start, jac=True, method="L-BFGS-B", options=options)
    return np.asarray(root @ result.x).reshape(shape)
