"""Quick tests of a whole batch for dependence between neighbouring rows, as in a time series."""

from collections.abc import Sequence

import numpy as np

from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import TINY, Array, namespace, to_host

TEST_LAG = 4
"""A row's distance to the next one is compared with its distance to the row at this lag."""
MAX_JUMP_RATIO = 4
"""A distance above this multiple of the two preceding steps' mean is a jump to another group."""
MIN_Z_SCORE = 2.8
"""Independent rows exceed this in under one dataset in a thousand, which then costs only time."""
MAX_BOUNDARY_FRACTION, MAX_BOUNDARY_ROWS = 0.04, 200
"""The test allows for this many rows, at most, whose jump to another group is too small to see."""
BLOCK_SIZE, BLOCK_LAG, MIN_BLOCK_COUNT = 4, 12, 100
"""Independent noise can mask a slow drift, which then shows in the means of blocks of rows. These
sizes find nine in ten Poisson series of 2,000 rows whose log rate has a correlation of 0.9."""
SORT_LAGS, MIN_SORT_IMBALANCE = (1, 16, 128), 0.6
"""A column is sorted, perhaps roughly or within groups, if at one of these lags its rises and falls
differ by this fraction of their total. In a stationary series they balance."""
MIN_ROWS_PER_SORT_LAG = 20
"""With fewer rows for each unit of a lag, a random walk is often that unbalanced."""
MIN_ROW_COUNT = 20
"""A series this short has too few steps to test."""


@np.errstate(all="ignore")  # Squares of huge values overflow, which only weakens the test.
def find_dependent_members(
    rows: Rows, x_ndim: int, lag: int = TEST_LAG, boundary_fraction: float = MAX_BOUNDARY_FRACTION
) -> np.ndarray:
    """Return the members in which some y is closer to the next row than to that at `lag`.

    Rows that are sorted by a y, or listed group by group, do not count. Rows that are sorted by an
    x may count, although their noise is independent.
    """
    is_row, x_columns, y_columns = rows.weights > 0, rows.values[:x_ndim], rows.values[x_ndim:]
    if is_row.shape[1] <= MIN_ROW_COUNT:
        return np.empty(0, int)
    xp = namespace(is_row)
    series = [*y_columns, *(remove_slopes(y, x_columns, is_row) for y in y_columns if x_ndim)]
    z_scores = [_compute_z_scores(each, is_row, lag, boundary_fraction) for each in series]
    members = np.flatnonzero(to_host(xp.stack(z_scores).max(axis=0) > MIN_Z_SCORE))
    if not len(members):
        return members
    return np.asarray(members[~_find_sorted_y(rows.select_members(members), x_ndim)])


def find_drifting_members(rows: Rows, x_ndim: int) -> np.ndarray:
    """Return the members whose means over blocks of rows are dependent, unless an x is sorted.

    Many small groups of independent rows count too, so this must affect only the bands.
    """
    member_count, block_count = len(rows), rows.weights.shape[1] // BLOCK_SIZE
    if block_count < MIN_BLOCK_COUNT:
        return np.empty(0, int)
    *blocks, weights = (
        array[:, : block_count * BLOCK_SIZE].reshape(member_count, block_count, BLOCK_SIZE)
        for array in (*rows.values, rows.weights)
    )
    is_block = weights[:, :, -1] > 0
    is_block &= is_block[:, MIN_BLOCK_COUNT - 1, None].copy()
    means = Rows(tuple(values.mean(axis=2) for values in blocks), is_block, is_block)
    if not len(members := find_dependent_members(means, x_ndim, BLOCK_LAG, boundary_fraction=0)):
        return members
    rows = rows.select_members(members)
    return np.asarray(members[~find_sorted_x(rows, x_ndim) & ~_find_sorted_y(rows, x_ndim)])


def _find_sorted_y(rows: Rows, x_ndim: int) -> np.ndarray:
    """Return whether some y is sorted. A trend in time raises y too, but x is sorted better."""
    imbalances = [_compute_imbalances(column, rows.weights > 0) for column in rows.values]
    table = to_host(namespace(rows.weights).stack(imbalances))
    thresholds = table[:x_ndim].max(axis=0, initial=MIN_SORT_IMBALANCE)
    return np.asarray((table[x_ndim:] > thresholds).any(axis=(0, 1)))


def find_sorted_x(rows: Rows, x_ndim: int) -> np.ndarray:
    """Return whether, in each member, some x advances with the rows as a time does."""
    imbalances = [_compute_imbalances(x, rows.weights > 0) for x in rows.values[:x_ndim]]
    if not imbalances:
        return np.zeros(len(rows), bool)
    highest = namespace(rows.weights).concatenate(imbalances).max(axis=0)
    return np.asarray(to_host(highest) > MIN_SORT_IMBALANCE)


def remove_slopes(y: Array, x_columns: Sequence[Array], is_row: Array) -> Array:
    """Return `y` less its least-squares slope on each x, which could mask dependent noise."""
    row_counts = is_row.sum(axis=1, keepdims=True)
    for x in x_columns:
        centred = (x - (x * is_row).sum(axis=1, keepdims=True) / row_counts) * is_row
        slopes = (centred * y).sum(axis=1) / ((centred * centred).sum(axis=1) + TINY)
        y = y - slopes[:, None] * centred
    return y


def _compute_z_scores(values: Array, is_row: Array, lag: int, boundary_fraction: float) -> Array:
    """Return a z-score for whether rows are farther apart at `lag` than at lag 1.

    Among independent rows either is equally likely, also once the jumps are left out.
    """
    xp, steps = namespace(values), abs(values[:, 1:] - values[:, :-1])
    far = abs(values[:, 2 + lag :] - values[:, 2:-lag])
    two_before, one_before, near = (steps[:, start : start + far.shape[1]] for start in range(3))
    is_counted = xp.maximum(near, far) <= MAX_JUMP_RATIO / 2 * (two_before + one_before)
    contrasts = (far - near) / (far + near + TINY) * (is_counted & is_row[:, 2 + lag :])
    allowances = xp.minimum(boundary_fraction * abs(contrasts).sum(axis=1), MAX_BOUNDARY_ROWS)
    return (contrasts.sum(axis=1) - allowances) / xp.sqrt((contrasts**2).sum(axis=1) + TINY)


def _compute_imbalances(values: Array, is_row: Array) -> Array:
    """Return |rises − falls| / (rises + falls) at each of `SORT_LAGS`, of shape (lag, member)."""
    xp, row_counts, imbalances = namespace(values), is_row.sum(axis=1), []
    for lag in SORT_LAGS:
        signs = xp.sign(values[:, lag:] - values[:, :-lag]) * is_row[:, lag:]
        imbalance = abs(signs.sum(axis=1)) / (abs(signs).sum(axis=1) + TINY)
        imbalances.append(imbalance * (row_counts >= MIN_ROWS_PER_SORT_LAG * lag))
    return xp.stack(imbalances)
