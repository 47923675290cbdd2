"""The choice of the bins on which a discrete y is fitted."""

import math
from functools import partial

import numpy as np

from fieldfit.distributions.integer_bins import IntegerBins

BIN_COUNTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
"""A short list, so that many datasets share a lattice."""
MAX_BIN_COUNTS = {1: 128, 2: 64, 3: 48, 4: 24}
"""By number of axes: about the cells that a continuous y gets."""
MIN_MARGIN, MARGIN_RATIO = 2, 0.2
"""Bins extend beyond the rows by this many integers plus this share of their range. The field's
decay there, and not the shape of the end bins, then sets the probability of new extremes."""
TAIL_LENGTH_RATIO = 0.25
"""An end bin decays by a factor e over this share of the distance from the median to its edge."""
WIDTH_SEARCH_FACTOR = 1.05
"""Bins widen by this factor at a time until there are few enough."""


def choose_bins(
    quantiles: np.ndarray, bounds: tuple[float, float], max_bin_count: int
) -> IntegerBins:
    """Return bins that cover the integers within `bounds`, and resolve the rows.

    Parameters
    ----------
    quantiles
        The minimum, the three quartiles and the maximum of the rows.
    bounds
        The least integer, and the greatest or infinity.
    max_bin_count
        If the rows span more integers, bins widen with their distance from the median.

    Examples
    --------
    >>> choose_bins(np.array([0, 0, 0, 1, 2]), (0, np.inf), 64).sizes
    array([ 1.,  1.,  1.,  1.,  1., inf])
    """
    (minimum, lower_quartile, median, upper_quartile, maximum), (low, high) = quantiles, bounds
    margin = MIN_MARGIN + math.floor(MARGIN_RATIO * (maximum - minimum))
    start, end = max(low, minimum - margin), min(high, maximum + margin)
    if end - low < max_bin_count:
        bin_count = next((n for n in BIN_COUNTS if n > end - low), max_bin_count)
        starts = low + np.arange(min(bin_count, max_bin_count, high - low + 1))
    else:
        spread = max(1, upper_quartile - lower_quartile)
        growth = 1 / (spread * max_bin_count)
        list_starts = partial(_list_starts, start, end, median, spread, max_count=max_bin_count)
        while len(starts := list_starts(growth)) > max_bin_count:
            growth *= WIDTH_SEARCH_FACTOR
        starts[0] = low
    sizes, slopes = np.diff(starts, append=high + 1), np.zeros(len(starts))
    if start > low and sizes[0] > 1:
        slopes[0] = 1 / max(1, TAIL_LENGTH_RATIO * (median - starts[1]))
    if sizes[-1] > 1:
        slopes[-1] = -1 / max(1, TAIL_LENGTH_RATIO * (starts[-1] - median))
    return IntegerBins(starts, sizes, slopes)


def _list_starts(
    start: float, end: float, median: float, spread: float, growth: float, max_count: int
) -> np.ndarray:
    """Return bins whose width is `growth` times the hypotenuse of `spread` and their distance.

    The first holds one integer, since an excess of zeros is common. The list stops early once it
    is longer than `max_count`.
    """
    starts = [start, start + 1]
    while (last := starts[-1]) < end and len(starts) <= max_count:
        width = max(1, round(growth * math.hypot(spread, last - median)))
        starts.append(min(end, last + width))
    return np.array(starts, float)
