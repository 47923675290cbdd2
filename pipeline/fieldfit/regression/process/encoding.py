"""The features of the predictors: standardised values, ranks, level codes and indicators."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fieldfit_kernels.backend import Array

UNSEEN_LEVEL = -1.0
"""The code of a label that no training row has. It matches no level."""
RANK_KNOT_LEVELS = np.array([0, 0.02, 1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 0.98, 1])
"""Ranks are linear between these quantiles. Exact ranks would close every gap between clusters of
rows, and a query in a gap would seem to be among them."""
MAX_STANDARD_SCORE = 6.0
"""Standardised values are clipped to this, so that an outlier in x has a bounded influence."""
TRIMMED_SHARE = 0.005
"""Of the rows at each end of a column, which are clipped for its mean and standard deviation."""
MAX_INDICATORS, MIN_INDICATOR_ROWS = 192, 3
"""Only the most frequent levels get an indicator, which costs a dimension in each distance. The
other levels still have their own effects, through the kernels that compare codes."""
WHITENING_RIDGE = 0.01
"""Added to each eigenvalue of the covariance, so that collinear columns do not amplify noise."""
MODE_COUNT, MODE_DECAY = 3, 1.5
"""The cosine modes of each rank that model noise and amplitude, and their power-law decay."""


class Features(NamedTuple):
    """Encoded rows. Each array has the shape (row, feature)."""

    linear: Array
    """The standardised numeric columns."""
    ranked: Array
    """Their ranks, with mean 0 and variance 1."""
    whitened: Array
    """The decorrelated mean of `linear` and `ranked`."""
    modes: Array
    """Cosines of the ranks."""
    codes: Array
    """The level of each categorical column."""
    indicators: Array
    """1 where a row has one of the frequent levels."""

    def select_rows(self, rows: Array | slice) -> "Features":
        """Return the features of `rows`."""
        return Features(*(array[rows] for array in self))


@dataclass(frozen=True, eq=False)
class NumericScale:
    """The standardisation and the ranks of one numeric column."""

    mean: float
    deviation: float
    knots: np.ndarray
    ranks: np.ndarray
    """The share of the rows below each of `knots`, with ties counted half."""

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Summarise the `values` that are not NaN."""
        known = values[~np.isnan(values)]
        known = known if len(known) else np.zeros(1)
        knots, counts = np.unique(known, return_counts=True)
        ranks = (counts.cumsum() - counts / 2) / len(known)
        kept = np.unique(np.searchsorted(counts.cumsum(), RANK_KNOT_LEVELS * len(known)))
        trimmed = known.clip(*np.quantile(known, [TRIMMED_SHARE, 1 - TRIMMED_SHARE]))
        deviation = trimmed.std() if np.ptp(trimmed) else np.ptp(known) or 1.0
        return cls(float(trimmed.mean()), float(deviation), knots[kept], ranks[kept])


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """Maps a matrix of predictors, of shape (row, column), to `Features`.

    Numeric columns come first, and may be NaN. The others hold level codes.
    """

    scales: tuple[NumericScale, ...]
    whitening: np.ndarray
    indicator_columns: np.ndarray
    """For each indicator, the index of its column among the categorical ones."""
    indicator_codes: np.ndarray

    @classmethod
    def from_predictors(cls, predictors: np.ndarray, numeric_count: int) -> Self:
        """Fit the encoding of `predictors`, whose first `numeric_count` columns are numeric."""
        scales = tuple(map(NumericScale.from_values, predictors.T[:numeric_count]))
        levels = [
            (-count, column, code)
            for column, codes in enumerate(predictors.T[numeric_count:])
            for code, count in zip(*np.unique(codes, return_counts=True), strict=True)
            if count >= MIN_INDICATOR_ROWS
        ]
        _, columns, codes = np.array(sorted(levels)[:MAX_INDICATORS]).reshape(-1, 3).T
        unwhitened = cls(scales, np.eye(numeric_count), columns.astype(int), codes)
        blended = unwhitened.encode(predictors).whitened
        blended -= blended.mean(axis=0)
        variances, directions = np.linalg.eigh(blended.T @ blended / len(blended))
        whitening = directions / np.sqrt(variances + WHITENING_RIDGE) @ directions.T
        return cls(scales, whitening, columns.astype(int), codes)

    def encode(self, predictors: np.ndarray) -> Features:
        """Return the features of each row. A missing number is encoded as its column's mean."""
        linear, ranks = np.empty((2, len(predictors), len(self.scales)))
        for index, scale in enumerate(self.scales):
            values = np.where(np.isnan(predictors[:, index]), scale.mean, predictors[:, index])
            linear[:, index] = (values - scale.mean) / scale.deviation
            ranks[:, index] = np.interp(values, scale.knots, scale.ranks)
        linear = linear.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        ranked = (ranks - 0.5) * np.sqrt(12)
        modes = [
            np.sqrt(2) * np.cos(np.pi * mode * ranks) / mode**MODE_DECAY
            for mode in range(1, MODE_COUNT + 1)
        ]
        codes = predictors[:, len(self.scales) :]
        return Features(
            linear=linear,
            ranked=ranked,
            whitened=(linear + ranked) / 2 @ self.whitening,
            modes=np.hstack(modes),
            codes=codes,
            indicators=codes[:, self.indicator_columns] == self.indicator_codes,
        )
