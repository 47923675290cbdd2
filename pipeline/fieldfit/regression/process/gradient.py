"""The gradient of a leave-one-out loss on one block of rows.

With Q the precision matrix and α = Q t, the LOO residual of row i is αᵢ / Qᵢᵢ, and its variance
is 1 / Qᵢᵢ (Rasmussen and Williams, section 5.4.2).
"""

from functools import lru_cache
from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np

from fieldfit.regression.process.covariance import (
    MIN_NOISE,
    ColumnTerm,
    Covariance,
    factorize_distances,
)
from fieldfit.regression.process.encoding import Features
from fieldfit.regression.process.hyperparameters import GroupPrior, Hyperparameters
from fieldfit_kernels.backend import Array, namespace, to_host


class LossGradient(NamedTuple):
    """The partial derivatives of a `Loss`."""

    by_residuals: np.ndarray
    by_variances: np.ndarray
    by_parameters: np.ndarray


class Loss(Protocol):
    """A weighted negative log likelihood of LOO predictions, on the host. `rows` index its data."""

    @property
    def prior(self) -> GroupPrior:
        """The prior of its `parameters`."""

    def compute_targets(self, parameters: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the values (t) that the process models, of shape (row, output)."""

    def differentiate(
        self, parameters: np.ndarray, rows: np.ndarray, residuals: np.ndarray, variances: np.ndarray
    ) -> LossGradient:
        """Return the derivatives for `residuals` (row, output) and `variances` (row,)."""

    def backpropagate(
        self, parameters: np.ndarray, rows: np.ndarray, by_targets: np.ndarray
    ) -> np.ndarray:
        """Return the derivative by `parameters` that acts through `compute_targets`."""


def compute_gradient(
    covariance: Covariance, features: Features, loss: Loss, rows: np.ndarray
) -> Hyperparameters:
    """Return the gradient of `loss` on `rows`, whose number must be odd, on the host."""
    xp, parameters = namespace(features.linear), covariance.parameters
    block = features.select_rows(xp.asarray(rows))
    points, pairs = covariance.embed(block), _index_pairs(len(rows), xp)
    left, right = factorize_distances(points.smooth, points.smooth)
    smooth, smooth_slope = covariance.compute_smooth_term((left @ right.T).take(pairs.in_matrix))
    columns: list[ColumnTerm] = []
    product, additive = covariance.compute_rough_terms(
        points.rough[:, None], _shift_cyclically(points.rough), columns
    )
    correlations = pairs.to_matrix(smooth + product + additive, covariance.variance)
    precision = covariance.invert(correlations, points.amplitude, points.noise)

    by_matrix, by_loss = _differentiate_loss(precision, loss, parameters.loss_parameters, rows)
    by_log_noise = by_matrix.diagonal() * (points.noise - MIN_NOISE)
    amplitude = points.amplitude.astype(np.float32)
    by_matrix *= amplitude
    by_matrix *= amplitude[:, None]
    by_log_amplitude = 2 * (by_matrix * correlations).sum(axis=1)
    by_variance = float(by_matrix.diagonal().sum(dtype=float))
    by_pair = 2 * by_matrix.take(pairs.in_matrix)

    springs = pairs.to_matrix(by_pair * smooth_slope, 0.0).astype(float)
    by_points = -5 / 3 * (springs.sum(axis=1)[:, None] * points.smooth - springs @ points.smooth)
    by_scales, by_ranks, by_metric = _differentiate_smooth(covariance, block, by_points)
    by_product = by_pair * product
    by_weights, by_rates, by_additive = _differentiate_rough(
        covariance, block, columns, by_pair, by_product
    )
    basis = xp.concatenate([block.modes, block.indicators.astype(float)], axis=1)
    return Hyperparameters(
        log_smooth_variance=_sum_products(by_pair, smooth)
        + by_variance * np.exp(parameters.log_smooth_variance),
        log_scales=by_scales,
        rank_logits=by_ranks,
        metric=by_metric,
        log_product_variance=_sum_products(by_pair, product)
        + by_variance * np.exp(parameters.log_product_variance),
        weight_logits=by_weights,
        log_rates=by_rates,
        log_additive_variances=by_additive
        + by_variance * np.exp(parameters.log_additive_variances),
        log_noise=to_host(by_log_noise.sum(keepdims=True)),
        noise_coefficients=to_host(by_log_noise @ basis),
        amplitude_coefficients=to_host(by_log_amplitude.astype(float) @ basis),
        loss_parameters=by_loss,
    )


class _PairIndex(NamedTuple):
    """Lists each pair of an odd number of rows once: entry (k, i) pairs i with i + k + 1, cyclic.

    This halves the elementwise work on a symmetric matrix, and needs no gather for each column.
    """

    in_matrix: Array
    """(shift, row): the flat index of each pair in the matrix."""
    in_pairs: Array
    """(row, row): the flat index of each entry among the pairs; −1 on the diagonal."""

    def to_matrix(self, values: Array, diagonal: float) -> Array:
        """Return the symmetric matrix with `values` for the pairs and a constant `diagonal`."""
        xp = namespace(values)
        padded = xp.concatenate([values.ravel(), xp.full(1, diagonal, values.dtype)])
        return padded.take(self.in_pairs)


@lru_cache(maxsize=2)
def _index_pairs(row_count: int, xp: ModuleType) -> _PairIndex:
    shifts, first = np.indices((row_count // 2, row_count))
    second = (first + shifts + 1) % row_count
    in_pairs = np.full((row_count, row_count), -1)
    in_pairs[first, second] = in_pairs[second, first] = shifts * row_count + first
    return _PairIndex(xp.asarray(first * row_count + second), xp.asarray(in_pairs))


def _shift_cyclically(values: Array) -> Array:
    """Return a view of `values` (column, row) at the second row of each pair of `_PairIndex`."""
    xp, row_count = namespace(values), values.shape[1]
    extended = xp.concatenate([values[:, 1:], values[:, : row_count // 2]], axis=1)
    return xp.lib.stride_tricks.sliding_window_view(extended, row_count, axis=1)


def _sum_products(left: Array, right: Array) -> float:
    return float(left.ravel() @ right.ravel())


def _differentiate_loss(
    precision: Array, loss: Loss, parameters: np.ndarray, rows: np.ndarray
) -> tuple[Array, np.ndarray]:
    """Return the derivatives by the covariance matrix and by the `parameters` of `loss`."""
    xp = namespace(precision)
    alpha = precision @ xp.asarray(loss.compute_targets(parameters, rows))
    variances = 1 / to_host(precision.diagonal())
    residuals = to_host(alpha) * variances[:, None]
    partial = loss.differentiate(parameters, rows, residuals, variances)
    by_targets = precision @ xp.asarray(partial.by_residuals * variances[:, None])
    by_log_variances = (partial.by_residuals * residuals).sum(axis=1)
    by_log_variances += partial.by_variances * variances
    # Q diag(·) Q − (by_targets αᵀ + α by_targetsᵀ) / 2, as one product.
    scaled = precision * xp.asarray(by_log_variances * variances)
    left = xp.concatenate([scaled, -by_targets / 2, -alpha / 2], axis=1, dtype=np.float32)
    right = xp.concatenate([precision, alpha, by_targets], axis=1, dtype=np.float32)
    by_parameters = loss.backpropagate(parameters, rows, to_host(by_targets))
    return left @ right.T, partial.by_parameters + by_parameters


def _differentiate_smooth(
    covariance: Covariance, block: Features, by_points: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the derivatives by `log_scales`, `rank_logits` and `metric`."""
    xp, shares = namespace(by_points), covariance.rank_shares
    scales, indicators = np.exp(covariance.parameters.log_scales), block.indicators.astype(float)
    by_numeric, by_levels = by_points[:, : len(shares)], by_points[:, len(shares) :]
    level_sums = to_host((by_levels * indicators).sum(axis=0))
    level_columns = len(shares) + covariance.indicator_columns
    by_scales = scales * np.bincount(level_columns, level_sums, len(scales))
    by_scales[: len(shares)] = to_host((by_numeric * covariance.scale_columns(block)).sum(axis=0))
    by_shares = to_host((by_numeric * (block.ranked - block.linear)).sum(axis=0))
    by_metric = xp.concatenate([block.whitened, indicators], axis=1).T @ by_numeric
    return by_scales, by_shares * scales[: len(shares)] * shares * (1 - shares), to_host(by_metric)


def _differentiate_rough(
    covariance: Covariance,
    block: Features,
    columns: list[ColumnTerm],
    by_pair: Array,
    by_product: Array,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the derivatives by `weight_logits`, `log_rates` and the additive terms' pairs."""
    xp, numeric_count = namespace(by_pair), len(covariance.rank_shares)
    by_pair, by_product = by_pair.ravel(), by_product.ravel()
    first = xp.ascontiguousarray(covariance.apply_rates(block).T, np.float32)
    second, sums, moments = _shift_cyclically(first), [], []
    for index, column in enumerate(columns):
        weighted, share = (array.ravel() for array in column)
        xp.divide(weighted, share, out=share)
        sums += [share @ by_product, weighted @ by_pair]
        if index < numeric_count:
            distance = xp.abs(first[index] - second[index]).ravel()
            share *= distance
            weighted *= distance
            moments += [share @ by_product, weighted @ by_pair]
    in_product, in_additive = to_host(xp.stack(sums + moments)).astype(float).reshape(-1, 2).T
    count, ratios = len(columns), covariance.additive_ratios
    by_weights = in_product[:count] - covariance.weights * float(by_product.sum(dtype=float))
    by_rates = -in_product[count:] - ratios[:numeric_count] * in_additive[count:]
    return by_weights, by_rates, ratios * in_additive[:count]
