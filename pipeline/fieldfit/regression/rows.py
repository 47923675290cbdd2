"""The training rows of a regression: validated, coded, without copies, and in random order."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.formatting import format_count
from fieldfit.observations import ChunkFactory
from fieldfit.observations.dates import to_numbers
from fieldfit.regression.columns import (
    MAX_MAGNITUDE,
    MIN_EXAMPLE_ROWS,
    MISSING,
    Levels,
    PredictorColumn,
)
from fieldfit.regression.process.encoding import UNSEEN_LEVEL
from fieldfit.tables import Columns

MIN_ROWS = 6
"""Each of three members is tuned on two thirds of the rows, and predicts the others."""
MIN_EFFECTIVE_ROWS = 4
MAX_SINGLE_SHARE = 0.5
"""If more of the rows have a label of their own, its effect cannot be told from noise."""
MAX_ROWS = 2_000_000
"""The rows stay in memory, and each costs about half a millisecond."""
MAX_CATEGORIES = 100
"""Of a categorical y. Each is an output of the process."""
MIN_DISTINCT_SHARE = 0.9
"""Values identify a row if they are distinct in this share of the distinct rows."""
MIN_IDENTIFIED_ROWS = 100
"""With fewer distinct rows, whole numbers and labels may be a design that was repeated."""


class SelectedRows(NamedTuple):
    """The rows of a table that have a y and a positive weight, within the bounds."""

    columns: Columns
    """Each x and y, with dates as days."""
    counts: np.ndarray
    weights: np.ndarray
    """Of one observation, so without `counts`."""
    dates: tuple[str, ...]
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """What a regression is fitted to. The order of the source's rows has no effect on it."""

    x_columns: tuple[PredictorColumn, ...]
    y_levels: Levels | None
    x: list[np.ndarray]
    y: np.ndarray
    weights: np.ndarray
    """They add up to the effective number of rows."""


def read_rows(source: ChunkFactory, settings: Settings) -> SelectedRows:
    """Return the rows of `source` to fit, or raise `InputError`."""
    chunks, row_count = [], 0
    for chunk in source():
        chunks.append(chunk)
        row_count += len(chunk[settings.y[0]])
        _check_row_limit(row_count)
    columns = {name: np.concatenate([c[name] for c in chunks]) for name in settings.columns}
    rows = select_rows(columns, settings)
    for name in settings.axes:
        if (outside_count := _find_outside(rows.columns[name], name, settings).sum()) > 0:
            raise InputError(
                f"bounds[{name!r}]={(settings.bounds or {})[name]} excludes {outside_count:,} of "
                f"{len(rows.counts):,} rows. Widen it, or set outside='drop'."
            )
    if not len(rows.counts):
        raise InputError(f"No row has a {settings.y[0]!r} and a positive weight. Check the data.")
    return rows


def select_rows(table: Mapping[str, np.ndarray], settings: Settings) -> SelectedRows:
    """Return the rows of `table` to fit or to score. A missing x drops no row."""
    columns = {name: to_numbers(table[name]) for name in settings.columns}
    is_kept, warnings = np.ones(len(columns[settings.y[0]]), bool), []
    for name, values in columns.items():
        is_label = name in settings.categorical
        if not is_label:
            _check_numbers(name, values, settings)
        if name not in settings.x:
            is_missing = is_kept & (values == "" if is_label else np.isnan(values))
            if is_missing.any() and name != settings.counts:
                rows = format_count(int(is_missing.sum()), "row")
                warnings.append(f"Dropped {rows} with no {name!r}.")
            is_kept &= ~is_missing
        if settings.outside == "drop":
            is_kept &= ~_find_outside(values, name, settings)
    counts, weights = (
        columns[name] if name else np.ones(len(is_kept))
        for name in (settings.counts, settings.weight_column)
    )
    if settings.log_weights:
        log_ratios = weights - weights.max(where=is_kept, initial=-MAX_MAGNITUDE)
        weights = np.exp(log_ratios.clip(max=0))
    is_kept &= (counts > 0) & (weights > 0)
    kept = {name: columns[name][is_kept] for name in settings.axes}
    dates = tuple(sorted(name for name in settings.axes if table[name].dtype.kind == "M"))
    return SelectedRows(kept, counts[is_kept], weights[is_kept], dates, warnings)


def prepare_rows(rows: SelectedRows, settings: Settings) -> TrainingRows:
    """Code the columns of `rows`, merge the copies among them, and shuffle them."""
    levels = {
        name: Levels.from_labels(rows.columns[name].tolist()) for name in settings.categorical
    }
    if (y_levels := levels.get(settings.y[0])) and len(y_levels.labels) > MAX_CATEGORIES:
        raise InputError(
            f"y={settings.y[0]!r} has {len(y_levels.labels):,} categories, such as "
            f"{y_levels.labels[0]!r}, and the limit is {MAX_CATEGORIES}. Merge the rare ones."
        )
    coded = [
        PredictorColumn(levels.get(name), None, False).encode(rows.columns[name])
        for name in settings.axes
    ]
    matrix, weights = _merge_copies(np.column_stack(coded), rows, settings)
    if settings.x and len(matrix) < MIN_ROWS:
        raise InputError(
            f"The data have {format_count(len(matrix), 'sample')}, and a fit with "
            f"categorical columns or more than two x needs {MIN_ROWS}. Give more rows."
        )
    order = np.random.default_rng(settings.seed).permutation(len(matrix))
    (*x, y), weights = matrix[order].T.copy(), weights[order]
    weights = scale_weights(weights)
    if settings.x and weights.sum() < MIN_EFFECTIVE_ROWS:
        raise InputError(
            f"The weights or copies leave {weights.sum():.1f} effective rows, and a fit with "
            f"categorical columns or more than two x needs {MIN_EFFECTIVE_ROWS}. Even them out."
        )
    x_columns = []
    for index, name in enumerate(settings.x):
        if name in levels:
            column, x[index] = _describe_labels(levels[name], x[index].astype(int))
        else:
            period = settings.get_limits(name) if settings.is_periodic(name) else None
            column = PredictorColumn(
                None, period, bool((x[index] == MISSING).sum() >= MIN_EXAMPLE_ROWS)
            )
        x_columns.append(column)
    return TrainingRows(tuple(x_columns), y_levels, x, y, weights)


def _describe_labels(levels: Levels, codes: np.ndarray) -> tuple[PredictorColumn, np.ndarray]:
    """Return a categorical column and its codes, without the labels that only identify a row."""
    is_single = np.bincount(codes) == 1
    has_examples = bool(is_single.sum() >= MIN_EXAMPLE_ROWS)
    if not has_examples or is_single.sum() <= MAX_SINGLE_SHARE * len(codes):
        return PredictorColumn(levels, None, has_examples), codes.astype(float)
    repeated = Levels(tuple(compress(levels.labels, ~is_single)))
    recoded = np.where(is_single, UNSEEN_LEVEL, (~is_single).cumsum() - 1)
    return PredictorColumn(repeated, None, True), recoded[codes]


def scale_weights(weights: np.ndarray) -> np.ndarray:
    """Scale `weights` to add up to Kish's effective number of rows."""
    weights = weights / weights.max()
    return np.asarray(weights * (weights.sum() / (weights @ weights)))


def _merge_copies(
    matrix: np.ndarray, rows: SelectedRows, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted rows and their weights, one for each observation that is not a copy.

    A copy would predict its original exactly, and so shrink the LOO residuals to nothing.
    """
    distinct, inverse = np.unique(matrix, axis=0, return_inverse=True)
    if _are_repeats_copies(distinct):
        return distinct, np.bincount(inverse, rows.counts * rows.weights / rows.weights.max())
    if (rows.counts % 1).any():
        raise InputError(
            f"counts={settings.counts!r} has fractions, and a fit with categorical columns or more "
            "than two x takes each count as that many rows. Give the column as weights."
        )
    _check_row_limit(rows.counts.sum())
    order = np.lexsort([rows.weights, inverse])
    order = order.repeat(rows.counts[order].astype(int))
    return matrix[order], rows.weights[order]


def _are_repeats_copies(distinct: np.ndarray) -> bool:
    """Return whether two observations are unlikely to coincide, given the `distinct` rows."""
    threshold = MIN_DISTINCT_SHARE * len(distinct)
    measured = (np.unique(values[values != np.floor(values)]) for values in distinct.T)
    if len(distinct) >= MIN_ROWS and any(len(values) >= threshold for values in measured):
        return True
    x_count = 1 + (distinct[1:, :-1] != distinct[:-1, :-1]).any(axis=1).sum()
    return bool(x_count >= max(threshold, MIN_IDENTIFIED_ROWS))


def _find_outside(values: np.ndarray, name: str, settings: Settings) -> np.ndarray:
    if name not in (settings.bounds or ()):
        return np.zeros(len(values), bool)
    low, high = settings.get_limits(name)
    return np.asarray((values < low) | (values > high))


def _check_numbers(name: str, values: np.ndarray, settings: Settings) -> None:
    magnitudes = values if name == settings.log_weights else abs(values)  # ln 0 is valid
    if (is_huge := magnitudes > MAX_MAGNITUDE).any():
        raise InputError(
            f"Column {name!r} holds {values[is_huge][0]:g}, and no value may be infinite or beyond "
            f"±{MAX_MAGNITUDE:g}. Remove those rows, or mark the values as missing."
        )
    if name in (settings.counts, settings.weights) and (values < 0).any():
        role = "counts" if name == settings.counts else "weights"
        raise InputError(
            f"Column {name!r} holds negative {role}, down to {np.nanmin(values):g}. "
            "Make them zero or more."
        )


def _check_row_limit(row_count: float) -> None:
    if row_count > MAX_ROWS:
        raise InputError(
            f"The data have more than {MAX_ROWS:,} rows or counts, the limit of a fit with "
            "categorical columns or more than two x. Select fewer with `where`."
        )
