"""Ridge regression on a `WaveBasis`, with the penalty chosen by generalised maximum likelihood."""

from dataclasses import dataclass

import numpy as np

from fieldfit.frames.estimation.predictors import TABLE_CELL_COUNTS, Predictors
from fieldfit.frames.estimation.wave_basis import WaveBasis, create_waves
from fieldfit.observations.padding import take_rows
from fieldfit_kernels.arrays.batch import dot
from fieldfit_kernels.backend import TINY, Array, namespace
from fieldfit_kernels.binning import bin_points, interpolate
from fieldfit_kernels.lattice import Lattice

RELATIVE_PENALTIES = 10.0 ** np.arange(-5, 4.1, 0.5)
"""The penalties tried, per mean weight of a row: from interpolation to a straight line."""
MIN_RESIDUAL_FRACTION = 1e-12
"""A residual sum of squares below this fraction of the total is rounding error."""
MAX_LEVERAGE = 0.9
"""Bounds the leave-one-out correction of an isolated row."""
RANGE_MARGIN = 0.02
"""Predictions stay within the range of the values, extended by this fraction on each side."""
MAX_OMITTED_SIGNAL_RATIO = 0.1
"""A wave can be omitted if its prior variance is below this fraction of its sampling variance."""
MAX_OMITTED_CHI_SQUARE = 13
"""Noise exceeds this on one of 32 omitted waves in 1% of datasets."""


@dataclass(frozen=True)
class RidgeFit:
    """The regression of one set of values. Arrays over rows have shape (member, row)."""

    table: Array
    """(member, *cell counts)."""
    residuals: Array
    held_out: Array
    """The prediction for each row from the other rows."""
    penalty: Array
    """(member,)."""


class RidgeSolver:
    """Diagonalises the regression for fixed `weights`, so that each further fit is cheap.

    Parameters
    ----------
    weights
        (member, row): inversely proportional to the variance of the values, and 0 on padding.
    """

    def __init__(self, predictors: Predictors, basis: WaveBasis, weights: Array) -> None:
        xp, design, scales = namespace(weights), basis.design, basis.prior_scales
        self.predictors, self.basis, self.weights = predictors, basis, weights
        self._axes = predictors.create_axes(TABLE_CELL_COUNTS[predictors.ndim])
        gram = design.swapaxes(1, 2) @ (design * basis.sum_over_sites(weights)[..., None])
        eigenvalues, eigenvectors = xp.linalg.eigh(gram * (scales[:, None] * scales))
        self._eigenvectors = scales[:, None] * eigenvectors
        self._squared_design = design @ self._eigenvectors
        self._squared_design *= self._squared_design

        self._sample_sizes = xp.asarray(predictors.sample_sizes)[:, None]
        mean_weights = weights.sum(axis=1, keepdims=True) / self._sample_sizes
        self._penalties = mean_weights * xp.asarray(RELATIVE_PENALTIES)
        penalties, eigenvalues = self._penalties[..., None], xp.maximum(eigenvalues, 0)[:, None]
        self._variances = 1 / (eigenvalues + penalties)  # (member, penalty, term)
        self._log_determinants = xp.log1p(eigenvalues / penalties).sum(axis=2)
        self._held_out_weights = (
            weights
            * predictors.held_out_fractions
            * xp.asarray(predictors.correlation_times[:, None])
        )

    def fit(self, values: Array) -> RidgeFit:
        """Regress `values`, (member, row), on the basis."""
        xp, weighted = namespace(values), self.weights * values
        projections = self.basis.sum_over_sites(weighted)[:, None] @ self.basis.design
        projections = (projections @ self._eigenvectors).swapaxes(1, 2)
        total = dot(weighted, values, 1)[:, None]
        unexplained = total - (self._variances @ projections**2)[..., 0]
        unexplained = xp.maximum(unexplained, MIN_RESIDUAL_FRACTION * total) + TINY
        best = (self._sample_sizes * xp.log(unexplained) + self._log_determinants).argmin(axis=1)
        members = xp.arange(len(values))
        variances = self._variances[members, best][..., None]

        is_row = self.weights > 0
        low = xp.where(is_row, values, np.inf).min(axis=1, keepdims=True)
        high = xp.where(is_row, values, -np.inf).max(axis=1, keepdims=True)
        low, high = low - RANGE_MARGIN * (high - low), high + RANGE_MARGIN * (high - low)
        table = self.basis.tabulate(self._eigenvectors @ (projections * variances))
        flat_table = xp.minimum(xp.maximum(table.reshape(len(table), -1), low), high)
        table = flat_table.reshape(table.shape)

        residuals = values - interpolate(self._axes, table, self.predictors.positions)
        leverages = take_rows((self._squared_design @ variances)[..., 0], self.basis.sites)
        leverages = xp.minimum(leverages * self._held_out_weights, MAX_LEVERAGE)
        held_out = xp.minimum(xp.maximum(values - residuals / (1 - leverages), low), high)
        return RidgeFit(table, residuals, held_out, self._penalties[members, best])

    def needs_more_waves(self, fit: RidgeFit, max_wave_count: int) -> Array:
        """Return, for each member, whether waves up to `max_wave_count` would change `fit`.

        They would if the chosen penalty lets the first omitted wave through, or if the residuals
        have a significant projection on any. This applies to one predictor axis only.
        """
        (axis,), first_omitted = self._axes, self.basis.wave_count - 1
        signal_ratio = self.weights.sum(axis=1) / (2 * first_omitted**4 * fit.penalty)
        weighted = self.weights * fit.residuals
        binned = bin_points(Lattice((), (axis,)), self.predictors.positions, weighted)
        waves = create_waves(axis.cell_count, max_wave_count, axis.edge)[:, first_omitted:]
        max_square = ((binned @ namespace(binned).asarray(waves)) ** 2).max(axis=1)
        is_significant = max_square > MAX_OMITTED_CHI_SQUARE * dot(weighted, weighted, 1) / 2
        return is_significant | (signal_ratio > MAX_OMITTED_SIGNAL_RATIO)
