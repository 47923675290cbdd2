"""Detection of small whole-number counts, as opposed to measurements rounded to integers."""

from collections.abc import Iterable

import numpy as np

from fieldfit.observations.quantiles import Marginal
from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import namespace, to_host

MAX_MEDIAN, MAX_MEDIAN_WITH_ZEROS, MIN_ZERO_SHARE = 6, 12, 0.1
"""Larger counts are described as well by a smooth curve with a rounding step of 1, unless this
share of them is 0. They cannot be told from a rounded measurement."""
MAX_MEAN_IN_DEVIATIONS = 3.5
"""Counts lie this close to 0, and a measurement of 6 ± 1 does not."""
MAX_SCALE_VALUE = 7
"""Values up to this are discrete whatever their spread, as dice and rating scales are."""
MIN_ROWS, MIN_ROWS_PER_VALUE = 10, 1.5
"""Fewer rows, or fewer ties, may be whole numbers by chance or for brevity."""


def find_whole_members(chunks: Iterable[Rows], x_ndim: int) -> np.ndarray:
    """Return, on the host, whether all of each member's values of y are whole numbers."""
    columns = (values for rows in chunks for values in rows.values[x_ndim:])
    flags = [to_host((namespace(values).floor(values) == values).all(axis=1)) for values in columns]
    return np.asarray(np.all(flags, axis=0))


def find_small_counts(marginal: Marginal) -> np.ndarray:
    """Return, on the host, whether each member's non-negative whole numbers look like counts.

    >>> values = np.array([[0.0, 1, 2, 3], [168, 169, 170, 171]])
    >>> find_small_counts(Marginal(values, np.array([[9.0, 7, 3, 1]] * 2)))
    array([ True, False])
    """
    xp = namespace(marginal.values)
    values, masses = xp.rint(marginal.values), marginal.masses
    total = masses.sum(axis=1)
    mean = (masses * values).sum(axis=1) / total
    deviation = xp.sqrt((masses * (values - mean[:, None]) ** 2).sum(axis=1) / total)
    has_zeros = (masses * (values == 0)).sum(axis=1) >= MIN_ZERO_SHARE * total
    max_median = xp.where(has_zeros, MAX_MEDIAN_WITH_ZEROS, MAX_MEDIAN)[:, None]
    is_small = (masses * (values <= max_median)).sum(axis=1) >= total / 2
    is_near_zero = (mean <= MAX_MEAN_IN_DEVIATIONS * deviation) | (values[:, -1] <= MAX_SCALE_VALUE)
    gaps = values[:, 1:] - values[:, :-1]
    is_tied = total >= xp.maximum(MIN_ROWS, MIN_ROWS_PER_VALUE * (1 + (gaps > 0).sum(axis=1)))
    return np.asarray(to_host(is_small & is_near_zero & is_tied & (gaps == 1).any(axis=1)))
