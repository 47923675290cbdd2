"""The default values of x at which a figure shows slices of a conditional density."""

from collections.abc import Sequence

import numpy as np

from fieldfit.frames.frame import get_cell_centres
from fieldfit.plots.data.extent import Extent

CENTRE_LEVELS = [0.1, 0.5, 0.9]
"""These quantiles divide a map into four ranges of y's centre, each of which gets a slice."""
BORDER_WIDTH, MIN_SEPARATION = 0.05, 0.1
"""As shares of a map's side. They keep the markers of slices inside it and apart."""


def round_slice_x(slice_x: np.ndarray, extents: Sequence[Extent], step_count: int) -> np.ndarray:
    """Round `slice_x` of shape (x, slice) to a power of ten, and drop duplicate slices.

    The power divides each extent into at least `step_count` steps.
    """
    rounded = []
    for values, extent in zip(slice_x, extents, strict=False):
        scale = values if extent.is_log else extent.high - extent.low
        step = 10 ** np.floor(np.log10(scale / step_count))
        rounded.append(((values / step).round() * step).clip(extent.low, extent.high))
    return np.unique(rounded, axis=1)


def find_typical_cells(row_density: np.ndarray, y_centres: np.ndarray) -> np.ndarray:
    """Return the map's cell with the most rows in each range of `y_centres`, as (x, slice)."""
    cuts = np.quantile(y_centres, CENTRE_LEVELS, weights=row_density, method="inverted_cdf")
    positions = np.indices(row_density.shape) / len(row_density)
    is_available = (abs(positions - 0.5) < 0.5 - BORDER_WIDTH).all(axis=0)
    ranges = np.digitize(y_centres, cuts, right=True)  # an atom at a cut forms the lower range
    cells = []
    for range_index in range(len(cuts) + 1):
        candidates = row_density * (ranges == range_index) * is_available
        if candidates.any():
            cells.append(cell := np.unravel_index(candidates.argmax(), candidates.shape))
            is_available &= np.hypot(*(axis - axis[cell] for axis in positions)) > MIN_SEPARATION
    return np.transpose(cells or [np.unravel_index(row_density.argmax(), row_density.shape)])


def find_tercile_cells(row_density: np.ndarray) -> np.ndarray:
    """Return the middle cell of each third of the rows along one x, and within it the other."""

    def find_middles(counts: np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(counts.cumsum(), get_cell_centres(3) * counts.sum()))

    firsts = find_middles(row_density.sum(axis=1))
    return np.transpose([(i, j) for i in firsts for j in find_middles(row_density[i])])
