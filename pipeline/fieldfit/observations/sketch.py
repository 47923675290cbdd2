"""A bounded sample of any number of rows, which depends neither on their order nor on units."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fieldfit.observations.padding import pad_rows
from fieldfit.observations.quantiles import merge_equal_rows
from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import namespace

MAX_COMPLETE_ROWS, THINNED_ROWS = 2**17, 2**15
"""Up to `MAX_COMPLETE_ROWS` distinct rows are all kept. Of more, about `THINNED_ROWS` are, which
bounds the cost of fitting frames. A larger dataset is always a batch of one."""
MAX_UNMERGED_ROWS = 8 * MAX_COMPLETE_ROWS
"""The sketches of chunks are merged once they exceed this total, which bounds their memory."""
KEY_FACTORS = (1.0, 0.6180339887498949, 0.4142135623730951, 0.7320508075688772, 0.23606797749979)
"""Irrational factors for the axes, so that distinct rows of a regular grid get distinct keys."""
RECORDING_FACTOR = 2.718281828459045
"""The same for `sides`, and squared for `errors`. It keeps the censored rows together."""
THINNING_PHASE = KEY_FACTORS[1]
"""An irrational offset, so that no cumulative weight lies on the boundary of a thinning step."""


class Sketch(NamedTuple):
    """The distinct rows of each member. With one column they are in ascending order."""

    rows: Rows
    is_complete: bool
    """False if the rows were thinned."""


def build_sketch(chunks: Iterable[Rows], ranges: np.ndarray) -> Sketch:
    """Merge the equal rows of `chunks`, and thin them if they are too many.

    `ranges` has shape (member, axis, 2).
    """
    parts: list[Sketch] = []
    for rows in chunks:
        parts.append(_limit_size(Sketch(merge_rows(rows, ranges), True), MAX_COMPLETE_ROWS))
        if sum(part.rows.weights.shape[1] for part in parts) > MAX_UNMERGED_ROWS:
            parts = [_limit_size(_merge_sketches(parts, ranges), MAX_COMPLETE_ROWS)]
    sketch = _merge_sketches(parts, ranges)
    return _limit_size(sketch, MAX_COMPLETE_ROWS if sketch.is_complete else THINNED_ROWS)


def _merge_sketches(parts: Sequence[Sketch], ranges: np.ndarray) -> Sketch:
    if len(parts) == 1:
        return parts[0]
    xp = namespace(parts[0].rows.weights)
    arrays = zip(*((*rows.columns, rows.counts, rows.weights) for rows, _ in parts), strict=True)
    *columns, counts, weights = (xp.concatenate(column, axis=1) for column in arrays)
    rows = merge_rows(parts[0].rows.replace_arrays(columns, counts, weights), ranges)
    return Sketch(rows, all(part.is_complete for part in parts))


def merge_rows(rows: Rows, ranges: np.ndarray) -> Rows:
    """Sort `rows` by a linear combination of their scaled values, and merge equal ones."""
    xp, keys = namespace(rows.weights), rows.values[0]
    if len(rows.columns) > 1:
        low, high = ranges.T[..., None]
        origins = xp.asarray(np.clip(0, low, high))
        factors = np.array(KEY_FACTORS[: len(low)])[:, None, None]
        scales = xp.asarray(factors / np.where(high > low, high - low, 1))
        keys = sum((v - origins[axis]) * scales[axis] for axis, v in enumerate(rows.values))
        for errors, scale in zip(rows.errors, scales[::-1], strict=False):
            keys = keys + RECORDING_FACTOR**2 * scale * errors
        if rows.sides is not None:
            keys = keys + RECORDING_FACTOR * rows.sides
    summed = [rows.counts] if rows.weights is rows.counts else [rows.counts, rows.weights]
    columns, sums = merge_equal_rows(keys, rows.columns, summed)
    return rows.replace_arrays(columns, sums[0], sums[-1])


def _limit_size(sketch: Sketch, max_row_count: int) -> Sketch:
    """Above `max_row_count` rows, take a systematic sample along the cumulative weight.

    A sampled row's count is then the number of sampling steps that it covers.
    """
    rows = sketch.rows
    if rows.weights.shape[1] <= max_row_count:
        return sketch
    xp = namespace(rows.weights)
    cumulative = xp.cumsum(rows.weights, axis=1)
    step = cumulative[:, -1:] / THINNED_ROWS
    counts = xp.diff(pad_rows(xp.floor(cumulative / step + THINNING_PHASE), 1, 0), axis=1)
    sample = rows.replace_arrays(rows.columns, counts, counts).filter_rows(counts > 0)
    return Sketch(sample.replace_weights(sample.counts * step), False)
