"""Queries of one distribution on any number of rows. A row with a missing value gives NaN."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fieldfit.distributions.base import RowDistribution
from fieldfit.distributions.lattice import INTERVAL_NODE_COUNT, count_rows

VALUES_PER_CHUNK = 2**15
"""The results computed in one pass, so that the temporary arrays stay in the CPU's cache."""

type NumericColumns = Sequence[np.ndarray]


def compute_logpdf(distribution: RowDistribution, columns: NumericColumns) -> np.ndarray:
    """Return the log density at each row of `columns`."""
    return map_rows(distribution, distribution.logpdf, columns)


def compute_probability(distribution: RowDistribution, columns: NumericColumns) -> np.ndarray:
    """Return the probability of the recorded y of each row of `columns`."""
    row_cost = INTERVAL_NODE_COUNT ** (distribution.y_ndim - 1)
    return map_rows(distribution, distribution.probability, columns, row_cost=row_cost)


def compute_cdf(distribution: RowDistribution, columns: NumericColumns) -> np.ndarray:
    """Return the CDF of the one y at each row of `columns`."""
    return map_rows(distribution, distribution.cdf, columns)


def compute_quantiles(
    distribution: RowDistribution, x: NumericColumns, levels: np.ndarray
) -> np.ndarray:
    """Return the quantiles of the one y, of shape (row, level). A NaN level gives NaN."""
    is_missing = np.isnan(levels)

    def compute_chunk(chunk: NumericColumns) -> np.ndarray:
        known_levels = np.tile(np.where(is_missing, 0.5, levels), (count_rows(chunk), 1))
        return np.where(is_missing, np.nan, distribution.quantile(chunk, known_levels))

    return map_rows(distribution, compute_chunk, x, levels.shape)


def compute_mean(distribution: RowDistribution, x: NumericColumns) -> np.ndarray:
    """Return the mean, of shape (row, y)."""
    return map_rows(distribution, distribution.mean, x, (distribution.y_ndim,))


def compute_atom_shares(distribution: RowDistribution, x: NumericColumns) -> np.ndarray:
    """Return the probability of each atom, of shape (row, atom)."""
    shape = distribution.atom_values.shape
    return map_rows(distribution, distribution.compute_atom_shares, x, shape)


def draw_samples(
    distribution: RowDistribution, x: NumericColumns, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` random values of y for each row, of shape (row, count, y)."""
    return map_rows(
        distribution,
        lambda chunk: distribution.sample(chunk, count, rng),
        x,
        (count, distribution.y_ndim),
        row_cost=count,
    )


def map_rows(
    distribution: RowDistribution,
    query: Callable[[NumericColumns], np.ndarray],
    columns: NumericColumns,
    shape: tuple[int, ...] = (),
    row_cost: int | None = None,
) -> np.ndarray:
    """Apply `query` to chunks of the complete rows of `columns`, and return (row, *shape).

    `row_cost` is the number of values that `query` computes for a row; by default, its results.
    """
    if not columns:
        return query(columns)
    result = np.full((len(columns[0]), *shape), np.nan)
    chunk_size = max(1, VALUES_PER_CHUNK // max(1, row_cost or math.prod(shape)))
    for start in range(0, len(result), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = [column[rows] for column in columns]
        is_complete = np.ones(len(chunk[0]), bool)
        for values, is_periodic in zip(chunk, distribution.is_periodic, strict=False):
            is_complete &= np.isfinite(values) if is_periodic else ~np.isnan(values)
        if is_complete.all():
            result[rows] = query(chunk)
        elif is_complete.any():
            result[rows][is_complete] = query([values[is_complete] for values in chunk])
    return result
