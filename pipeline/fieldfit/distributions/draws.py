"""Queries of a distribution whose `parameters` have a leading axis of posterior draws."""

from collections.abc import Iterator, Sequence

import numpy as np

from fieldfit.distributions.base import Distribution
from fieldfit.distributions.queries import NumericColumns, map_rows

CHUNK_FACTOR = 8
"""Draws use chunks this many times larger than other queries. The frame is evaluated once for a
chunk, and its overhead would dominate a chunk of a few rows."""


def iter_draws(draws: Distribution) -> Iterator[Distribution]:
    """Yield each of `draws` by itself, normalised in double precision."""
    y_axes = tuple(range(-draws.y_ndim, 0))
    for stored_values, *other_parameters in zip(*draws.parameters, strict=True):
        values = stored_values.astype(float)
        values /= values.mean(axis=y_axes, keepdims=True)
        yield draws.replace_parameters(values, *other_parameters)


def compute_pdf_quantiles(
    draws: Distribution, columns: NumericColumns, levels: Sequence[float]
) -> np.ndarray:
    """Return the quantiles over `draws` of the pdf at each row, of shape (row, level)."""

    def compute_chunk(chunk: NumericColumns) -> np.ndarray:
        # np.sort is vectorised, and quicker than the partition inside np.quantile.
        densities = np.sort(np.exp(draws.logpdf(chunk).T, order="C"))
        return np.quantile(densities, levels, axis=1, method="median_unbiased").T

    row_cost = len(draws.parameters[0]) // CHUNK_FACTOR
    return map_rows(draws, compute_chunk, columns, (len(levels),), row_cost)
