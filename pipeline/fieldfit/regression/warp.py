"""The monotonic map t = g(y) under which y is close to a Gaussian process, and its loss."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from fieldfit.regression.process.gradient import LossGradient
from fieldfit.regression.process.hyperparameters import GroupPrior

QUANTILE_COUNT, MAX_NORMAL_SCORE = 40, 2.3
"""The knots follow quantiles of y at equally spaced normal scores. Beyond them, g is linear."""
MIN_TAIL_ROWS = 3
"""Beyond each end knot, so that an outlier or two in a small table do not stretch the knots."""
KNOTS_PER_QUANTILE = 8
"""Subdivides the quantiles, so that the jumps of g′, and of the density, are invisible."""
WARP_MODE_COUNT = 4
"""ln g′ is a trend plus this many cosine modes over the knots."""
MAX_TARGET_EXCESS = 1.0
"""The process sees y clipped to this many spans of the knots beyond them, so that an outlier does
not shift the mean of its neighbours without limit."""


@dataclass(frozen=True, eq=False)
class Warp:
    """A piecewise linear map, which is 0 at the middle knot."""

    knots: np.ndarray
    unit: float
    """The spread of y. With `coefficients` of 0, the slope is its inverse."""
    coefficients: np.ndarray

    @classmethod
    def from_values(cls, y: np.ndarray) -> Self:
        """Return the linear map that standardises `y`, which must not be constant."""
        levels = special.ndtr(np.linspace(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE, QUANTILE_COUNT))
        tail = min(MIN_TAIL_ROWS / len(y), 0.25)
        quantiles = np.unique(np.quantile(y, levels.clip(tail, 1 - tail)))
        quantiles = quantiles if len(quantiles) > 1 else np.array([y.min(), y.max()])
        indices = np.linspace(0, len(quantiles) - 1, KNOTS_PER_QUANTILE * len(quantiles))
        knots = np.interp(indices, np.arange(len(quantiles)), quantiles)
        unit = float(y.clip(knots[0], knots[-1]).std())
        return cls(knots, unit, np.zeros(WARP_MODE_COUNT + 1))

    @cached_property
    def basis(self) -> np.ndarray:
        """(segment, coefficient): the basis of ln g′."""
        position = np.linspace(0, 1, len(self.knots) + 1)[:, None]
        modes = np.arange(1, WARP_MODE_COUNT + 1)
        return np.hstack([2 - 4 * position, np.cos(np.pi * modes * position) / modes])

    @cached_property
    def slopes(self) -> np.ndarray:
        """g′ below the first knot, between the knots, and above the last."""
        return np.asarray(np.exp(self.basis @ self.coefficients) / self.unit)

    def replace_coefficients(self, coefficients: np.ndarray) -> "Warp":
        """Return the map with the same knots and other `coefficients`."""
        return Warp(self.knots, self.unit, coefficients)

    def forward(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return g(`y`) and g′(`y`)."""
        segments = np.searchsorted(self.knots, y)
        return self.integrate(self.slopes, y, segments), self.slopes[segments]

    def inverse(self, targets: np.ndarray) -> np.ndarray:
        """Return y for which g(y) equals `targets`."""
        heights = self.forward(self.knots)[0]
        segments = np.searchsorted(heights, targets)
        starts = np.maximum(segments - 1, 0)
        return np.asarray(self.knots[starts] + (targets - heights[starts]) / self.slopes[segments])

    def clip_outliers(self, y: np.ndarray) -> np.ndarray:
        """Return `y` within `MAX_TARGET_EXCESS` of the knots."""
        margin = MAX_TARGET_EXCESS * np.ptp(self.knots)
        return np.asarray(y.clip(self.knots[0] - margin, self.knots[-1] + margin))

    def integrate(self, slopes: np.ndarray, y: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """Integrate `slopes` (..., segment) from the middle knot to `y`, which is in `segments`."""
        rises = slopes[..., 1:-1] * np.diff(self.knots)
        heights = np.cumulative_sum(rises, axis=-1, include_initial=True)
        heights -= heights[..., len(self.knots) // 2, None]
        starts = np.maximum(segments - 1, 0)
        return np.asarray(heights[..., starts] + slopes[..., segments] * (y - self.knots[starts]))


@dataclass(frozen=True, eq=False)
class WarpedStudentLoss:
    """The `Loss` of a Student-t distribution of g(y).

    Its parameters are the coefficients of g, and then ln(ν − 1) for ν degrees of freedom.
    """

    warp: Warp
    y: np.ndarray
    weights: np.ndarray

    @property
    def prior(self) -> GroupPrior:
        counts = [len(self.warp.coefficients), 1]
        return GroupPrior(
            mean=np.repeat([0.0, 1.5], counts),
            deviation=np.repeat([0.7, 1.0], counts),
            step_factor=np.repeat([0.2, 1.0], counts),
        )

    def build_warp(self, parameters: np.ndarray) -> Warp:
        """Return g for these `parameters`."""
        return self.warp.replace_coefficients(parameters[:-1])

    def compute_targets(self, parameters: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.build_warp(parameters).forward(self.y[rows])[0][:, None]

    def differentiate(
        self, parameters: np.ndarray, rows: np.ndarray, residuals: np.ndarray, variances: np.ndarray
    ) -> LossGradient:
        weights, degrees = self.weights[rows], 1 + np.exp(parameters[-1])
        squares = residuals[:, 0] ** 2 / variances
        influence = (degrees + 1) / (degrees + squares)
        by_degrees = special.digamma(degrees / 2) - special.digamma((degrees + 1) / 2)
        by_degrees += np.log1p(squares / degrees) + (1 - influence * squares) / degrees
        segments = np.searchsorted(self.warp.knots, self.y[rows])
        basis = self.warp.basis[segments]
        by_warp = -weights @ basis
        return LossGradient(
            by_residuals=(weights * influence / variances)[:, None] * residuals,
            by_variances=weights * (1 - influence * squares) / (2 * variances),
            by_parameters=np.append(by_warp, (degrees - 1) / 2 * weights @ by_degrees),
        )

    def backpropagate(
        self, parameters: np.ndarray, rows: np.ndarray, by_targets: np.ndarray
    ) -> np.ndarray:
        warp, y = self.build_warp(parameters), self.y[rows]
        jacobian = warp.integrate(warp.basis.T * warp.slopes, y, np.searchsorted(warp.knots, y))
        by_warp = jacobian @ by_targets[:, 0]
        return np.append(by_warp, 0.0)
