"""Conversion of a column of log weights, which may have any offset, to weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fieldfit.observations.bucketing import Bucket, PaddedColumns
from fieldfit_kernels.backend import Array, namespace

OFFSET_STEP = 100
"""Offsets are multiples of this, so that the folds of a dataset nearly always share one."""
MIN_LOG_WEIGHT = -290
"""Lighter rows are raised to this, over 100 decades below the heaviest, so that squares of weight
ratios do not underflow."""


def exponentiate_bucket(bucket: Bucket, name: str) -> Bucket:
    """Return `bucket` with the log weights in column `name` replaced by weights."""
    maxima: list[Array] = []

    def iter_chunks() -> Iterator[PaddedColumns]:
        if not maxima:
            maxima.extend([_find_maxima(chunk.columns[name]) for chunk in bucket.iter_chunks()])
        for chunk in bucket.iter_chunks():
            maximum = namespace(maxima[0]).stack(maxima).max(axis=0)
            weights = exponentiate_weights(chunk.columns[name], maximum)
            yield replace(chunk, columns=chunk.columns | {name: weights})

    return replace(bucket, iter_chunks=iter_chunks)


def exponentiate_weights(log_weights: Array, maxima: Array | None = None) -> Array:
    """Return weights of shape (member, row). −inf gives 0, and NaN and +inf stay as they are.

    `maxima`, (member, 1), is the greatest finite log weight of the whole dataset.

    >>> exponentiate_weights(np.array([[-3000, -3000 - np.log(2), -np.inf]])).round(6)
    array([[1. , 0.5, 0. ]])
    """
    xp = namespace(log_weights)
    maxima = _find_maxima(log_weights) if maxima is None else maxima
    maxima = xp.where(maxima > -np.inf, maxima, 0.0)
    relative = log_weights - maxima + (maxima + OFFSET_STEP / 2) % OFFSET_STEP - OFFSET_STEP / 2
    return xp.where(log_weights == -np.inf, 0.0, xp.exp(xp.maximum(relative, MIN_LOG_WEIGHT)))


def _find_maxima(log_weights: Array) -> Array:
    xp = namespace(log_weights)
    return xp.where(xp.isfinite(log_weights), log_weights, -np.inf).max(axis=1, keepdims=True)
