"""Marginalisation over unknown cells: a new level, or a number that was never missing before.

Such a row is replaced by several, with values from similar training rows, and gets the mixture of
their answers. With one x, that is the distribution of all rows pooled.
"""

import numpy as np

from fieldfit.regression.columns import Predictors
from fieldfit.regression.process.ensemble import Ensemble

IMPUTATION_COUNT = 24
"""The rows that replace one. Their values are equally spaced quantiles among the similar rows."""
DONOR_COUNT, SIMILAR_SHARE = 2048, 0.1
"""The similar rows are this share, with ties, of this many training rows."""
LEVEL_DISTANCE = 2.0
"""The squared distance between two levels: the mean of that between two standardised values."""


def impute_unknown_cells(
    predictors: Predictors, ensemble: Ensemble
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows without unknown cells, and for each the row of `predictors` that it replaces."""
    is_incomplete = predictors.is_unknown.any(axis=1)
    counts = np.where(is_incomplete, IMPUTATION_COUNT, 1)
    owners, starts = np.arange(len(counts)).repeat(counts), counts.cumsum() - counts
    completed = predictors.values[owners]
    if not is_incomplete.any():
        return completed, owners
    donors, weights = ensemble.predictors[:DONOR_COUNT], ensemble.weights[:DONOR_COUNT]
    pool, points = map(ensemble.encoder.encode, (donors, predictors.values))
    levels = (np.arange(IMPUTATION_COUNT) + 0.5) / IMPUTATION_COUNT
    for row in np.flatnonzero(is_incomplete):
        is_unknown = predictors.is_unknown[row]
        is_known = np.split(~is_unknown, [predictors.numeric_count])
        distances = (pool.linear - points.linear[row]) ** 2 @ is_known[0]
        distances += LEVEL_DISTANCE * ((pool.codes != points.codes[row]) & is_known[1]).sum(axis=1)
        similar = np.flatnonzero(distances <= np.quantile(distances, SIMILAR_SHARE))
        values = donors[similar][:, is_unknown]
        order = np.argsort(values[:, 0], kind="stable")
        cumulative = weights[similar[order]].cumsum()
        chosen = order[np.searchsorted(cumulative, levels * cumulative[-1])]
        completed[starts[row] : starts[row] + IMPUTATION_COUNT, is_unknown] = values[chosen]
    return completed, owners
