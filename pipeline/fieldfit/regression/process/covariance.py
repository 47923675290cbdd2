"""The covariance of the process. `Hyperparameters` gives its formula.

Correlations are in single precision, which halves the memory traffic that bounds their cost.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fieldfit.regression.process.encoding import Features
from fieldfit.regression.process.hyperparameters import Hyperparameters
from fieldfit_kernels.arrays.cholesky import MAX_DIAGONAL_ERROR
from fieldfit_kernels.backend import Array, get_scipy_module, is_on_host, namespace

MAX_SHALLOW_RATE = 20.0
"""Up to this rate, exp(rate · feature) is finite in single precision. Other columns are *steep*."""
OFFSET_VARIANCE = 1.0
"""The prior variance of the constant term."""
MIN_NOISE, MIN_FACTOR = 1e-5, 1e-7
"""Floors of the noise variance and of each factor of the product term, which are divisors."""
JITTERS = (2e-6, 1e-4, 1e-2, 1.0)
"""Added to the diagonal in turn, relative to the prior variance, until it can be factorized. The
first covers the rounding errors of single precision."""
HOST_TILE_SIZE, DEVICE_TILE_SIZE = 2**16, 2**24
"""The correlations computed in one pass. On a CPU, four such arrays fit in the level 2 cache."""


class Embedding(NamedTuple):
    """The coordinates of rows under given hyperparameters. The rows may have several axes."""

    smooth: Array
    """(*row, dimension): in units of the Matérn kernel's length."""
    rough: Array
    """(column, *row): exp(rate · feature), or rate · feature if steep, or the level's code."""
    amplitude: Array
    noise: Array
    """(*row,): the variance."""

    def select_rows(self, rows: Array | slice) -> "Embedding":
        """Index the first row axis with `rows`."""
        rough = namespace(self.rough).ascontiguousarray(self.rough[:, rows])
        return Embedding(self.smooth[rows], rough, self.amplitude[rows], self.noise[rows])


class ColumnTerm(NamedTuple):
    """One column's part in the product and additive terms, for each pair of rows."""

    weighted: Array
    """w e."""
    factor: Array
    """1 − w + w e."""


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance function for given `parameters`, which are on the host."""

    parameters: Hyperparameters
    indicator_columns: np.ndarray

    @cached_property
    def weights(self) -> np.ndarray:
        """w, of shape (column,)."""
        return np.asarray(1 / (1 + np.exp(-self.parameters.weight_logits)))

    @cached_property
    def rank_shares(self) -> np.ndarray:
        """The share of the ranks in each numeric coordinate of the smooth term."""
        return np.asarray(1 / (1 + np.exp(-self.parameters.rank_logits)))

    @cached_property
    def is_steep(self) -> np.ndarray:
        """For each numeric column, whether its rate exceeds `MAX_SHALLOW_RATE`."""
        return np.asarray(self.parameters.log_rates > np.log(MAX_SHALLOW_RATE))

    @cached_property
    def additive_ratios(self) -> np.ndarray:
        """a / w, of shape (column,)."""
        return np.asarray(np.exp(self.parameters.log_additive_variances) / self.weights)

    @cached_property
    def variance(self) -> float:
        """The correlation of a row with itself, which is not normalised to 1."""
        own = self.parameters
        terms = [own.log_smooth_variance, own.log_product_variance, own.log_additive_variances]
        return float(np.exp(np.concatenate(terms)).sum())

    def find_roughest_column(self) -> int:
        """Return the numeric column along which the correlation falls fastest, or else 0."""
        own, count = self.parameters, len(self.is_steep)
        rough = np.exp(own.log_additive_variances) + np.exp(own.log_product_variance) * self.weights
        smooth = np.exp(own.log_smooth_variance + own.log_scales)
        return (
            int(np.argmax(rough[:count] * np.exp(own.log_rates) + smooth[:count])) if count else 0
        )

    def embed(self, features: Features) -> Embedding:
        """Return the coordinates of `features`, on their device."""
        xp, numeric_count = namespace(features.linear), features.linear.shape[1]
        own = self.parameters.replace_values(xp.asarray(self.parameters.to_vector()))
        indicators = features.indicators.astype(float)
        mapped = xp.concatenate([features.whitened, indicators], axis=1) @ own.metric
        level_scales = np.exp(self.parameters.log_scales[numeric_count + self.indicator_columns])
        smooth = [self.scale_columns(features) + mapped, indicators * xp.asarray(level_scales)]
        scaled, is_steep = self.apply_rates(features), xp.asarray(self.is_steep)
        rough = [xp.where(is_steep, scaled, xp.exp(scaled * ~is_steep)), features.codes]
        basis = xp.concatenate([features.modes, indicators], axis=1)
        return Embedding(
            smooth=xp.concatenate(smooth, axis=1),
            rough=xp.ascontiguousarray(xp.concatenate(rough, axis=1).T, np.float32),
            amplitude=xp.exp(basis @ own.amplitude_coefficients),
            noise=xp.exp(own.log_noise + basis @ own.noise_coefficients) + MIN_NOISE,
        )

    def apply_rates(self, features: Features) -> Array:
        """Return the numeric columns in units of their exponential kernels' lengths."""
        rates = namespace(features.linear).asarray(np.exp(self.parameters.log_rates))
        return (features.linear + features.ranked) / 2 * rates

    def scale_columns(self, features: Features) -> Array:
        """Return the numeric coordinates of the smooth term, before `metric` is added."""
        xp, shares = namespace(features.linear), self.rank_shares
        scales = np.exp(self.parameters.log_scales[: len(shares)])
        blended = features.linear + (features.ranked - features.linear) * xp.asarray(shares)
        return blended * xp.asarray(scales)

    def compute_correlations(self, left: Embedding, right: Embedding) -> Array:
        """Return the covariances without amplitudes, offset and noise: ([batch,] left, right)."""
        xp, is_symmetric = namespace(left.noise), left is right and left.noise.ndim == 1
        result = xp.empty((*left.noise.shape, right.noise.shape[-1]), np.float32)
        tile_size = HOST_TILE_SIZE if is_on_host(result) else DEVICE_TILE_SIZE
        step = max(1, tile_size * len(result) // max(1, result.size))
        left_factor, right_factor = factorize_distances(left.smooth, right.smooth)
        for start in range(0, len(result), step):
            rows = slice(start, start + step)
            columns = rows if result.ndim > 2 else slice(start if is_symmetric else 0, None)
            tile, _ = self.compute_smooth_term(left_factor[rows] @ right_factor[columns].mT)
            pairs = left.rough[:, rows, ..., None], right.rough[:, columns][..., None, :]
            for term in self.compute_rough_terms(*pairs):
                tile += term
            if is_symmetric:
                result[rows, columns], result[columns, rows] = tile, tile.T
            else:
                result[rows] = tile
        return result

    def compute_smooth_term(self, squared_distances: Array) -> tuple[Array, Array]:
        """Return the smooth term, and −6 times its derivative by `squared_distances`."""
        xp = namespace(squared_distances)
        squared = xp.abs(squared_distances.astype(np.float32))
        distance = xp.sqrt(squared)
        decay = xp.exp(float(self.parameters.log_smooth_variance[0]) - distance)
        distance += 1
        distance *= decay
        squared *= decay
        squared *= 1 / 3
        squared += distance
        return squared, distance

    def compute_rough_terms(
        self, left: Array, right: Array, record: list[ColumnTerm] | None = None
    ) -> tuple[Array, Array]:
        """Return the product and additive terms of coordinates that broadcast: (column, *pair).

        If `record` is given, each column's arrays are appended to it.
        """
        xp, shape = namespace(left), np.broadcast_shapes(left.shape[1:], right.shape[1:])
        product = xp.full(shape, np.exp(self.parameters.log_product_variance[0]), np.float32)
        additive = xp.zeros(shape, np.float32)
        for column, weight in enumerate(self.weights.tolist()):
            if column >= len(self.is_steep):
                weighted = (left[column] == right[column]).astype(np.float32)
            elif self.is_steep[column]:
                weighted = xp.exp(-xp.abs(left[column] - right[column]))
            else:
                # exp(−|a − b|) is the lesser of eᵃ and eᵇ over the greater, at half the cost.
                weighted = xp.minimum(left[column], right[column])
                weighted /= xp.maximum(left[column], right[column])
            weighted *= weight
            additive += weighted * float(self.additive_ratios[column])
            factor = weighted + (1 - weight + MIN_FACTOR)
            product *= factor
            if record is not None:
                record.append(ColumnTerm(weighted, factor))
        return product, additive

    def invert(self, correlations: Array, amplitude: Array, noise: Array) -> Array:
        """Return the precision matrix (Q) of rows with these `correlations`."""
        diagonal = namespace(noise).arange(len(noise))
        for jitter in JITTERS:
            matrix = correlations * amplitude
            matrix *= amplitude[:, None]
            matrix += OFFSET_VARIANCE
            matrix[diagonal, diagonal] += noise + jitter * self.variance * amplitude**2
            if (precision := _invert_positive_definite(matrix)) is not None:
                return precision
        raise FloatingPointError(f"The covariance of {len(noise)} rows is not finite.")


def factorize_distances(left: Array, right: Array) -> tuple[Array, Array]:
    """Return A and B such that A Bᵀ is 5 times the squared distances between the points."""
    xp = namespace(left)
    left_norms, right_norms = ((each * each).sum(axis=-1, keepdims=True) for each in (left, right))
    return (
        xp.concatenate([left, left_norms, xp.ones_like(left_norms)], axis=-1),
        5 * xp.concatenate([-2 * right, xp.ones_like(right_norms), right_norms], axis=-1),
    )


def _invert_positive_definite(matrix: Array) -> Array | None:
    """Return the inverse of `matrix`, which is overwritten, or None if it is not definite."""
    if is_on_host(matrix):
        factor, status = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if status:
            return None
        triangle = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
        np.fill_diagonal(triangle, triangle.diagonal() / 2)
        return np.add(triangle, triangle.T, order="C")
    xp = namespace(matrix)
    factor = xp.linalg.cholesky(matrix)
    # cuSOLVER reports no error here, and its output after a failure is unspecified.
    if not (abs((factor * factor).sum(axis=1) / matrix.diagonal() - 1) < MAX_DIAGONAL_ERROR).all():
        return None
    linalg = get_scipy_module(matrix, "linalg")
    inverse_factor = linalg.solve_triangular(factor, xp.eye(len(matrix)), lower=True)
    return inverse_factor.T @ inverse_factor
