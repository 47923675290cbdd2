"""Validation of each row: missing, infinite and negative values, periods, and dropped rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.formatting import format_count
from fieldfit.observations.batch import MaskChunk
from fieldfit.observations.bucketing import ChunkFactory, PaddedColumns, iter_buckets
from fieldfit.observations.dates import to_numbers
from fieldfit.observations.log_weights import exponentiate_bucket, exponentiate_weights
from fieldfit.observations.padding import Selection
from fieldfit.observations.recording import (
    apply_recording,
    attach_recording,
    find_recording_errors,
)
from fieldfit.observations.rows import Rows
from fieldfit.observations.sketch import merge_rows
from fieldfit.tables import Columns
from fieldfit_kernels.backend import Array, Device, namespace, to_host

MAX_MAGNITUDE = 1e150
"""Beyond this, squares of values overflow."""


@dataclass(frozen=True)
class CheckedChunk:
    """One chunk with its periodic columns wrapped, and with no row removed yet."""

    rows: Rows
    """A masked row has a count and a weight of NaN."""
    is_kept: Array | None
    """False on padding and on dropped rows. None if `rows` has only padding to ignore."""
    missing_counts: np.ndarray
    """(member, column): the rows dropped for a missing value, by the first column that lacks it."""
    errors: dict[int, InputError]
    """By member."""
    exposure: Array | None
    """The column of that setting."""

    def select_usable_rows(self) -> Rows:
        """Return the rows that are kept and have a positive weight."""
        return self.rows if self.is_kept is None else self.rows.filter_rows(self.is_kept)

    def find_masked_members(self) -> np.ndarray:
        """Return whether each member has a masked row or an exposure, on the host."""
        if self.is_kept is None or self.exposure is not None:
            return np.full(len(self.rows), self.exposure is not None)
        is_masked = namespace(self.is_kept).isnan(self.rows.counts) & self.is_kept
        return np.asarray(to_host(is_masked.any(axis=1)))

    def select_mask_chunk(self, members: np.ndarray, ranges: np.ndarray) -> MaskChunk:
        """Return the kept rows of `members`, whatever their weight. `ranges` is theirs."""
        rows = self.rows.select_members(members)
        xp = namespace(rows.counts)
        is_kept = rows.weights > 0 if self.is_kept is None else self.is_kept[xp.asarray(members)]
        selection = Selection.from_mask(is_kept)
        # A member with no kept row in this chunk is padded with a row that may hold NaN.
        values = tuple(xp.nan_to_num(selection.take(values)) for values in rows.values)
        exposure = 1.0 if self.exposure is None else self.exposure[xp.asarray(members)]
        exposure = selection.take_weights(xp.where(xp.isnan(rows.counts), 0.0, exposure))
        present = selection.is_entry.astype(float)
        if self.exposure is None:
            return MaskChunk(values, exposure, present)
        # Several observations of one bin add their exposures, as they add their counts.
        bins = merge_rows(Rows(values, present, exposure), ranges)
        return MaskChunk(bins.values, bins.weights, (bins.counts > 0).astype(float))


@np.errstate(invalid="ignore", over="ignore")  # in the members that fail
def check_chunk(chunk: PaddedColumns, settings: Settings) -> CheckedChunk:
    """Check the values of `chunk`, and find the rows that `settings` drop."""
    columns = chunk.columns | apply_recording(chunk.columns, settings)
    xp, shape = namespace(columns[settings.y[0]]), columns[settings.y[0]].shape
    is_row = xp.broadcast_to(xp.ones((), bool), shape) if chunk.is_row is None else chunk.is_row
    is_kept, errors = is_row, dict[int, InputError]()
    missing_counts = np.zeros((shape[0], len(columns)), int)
    for column_index, (name, values) in enumerate(list(columns.items())):
        minima, maxima = _compute_extremes(values, values)
        if np.isnan(minima).any():
            is_missing = xp.isnan(values)
            minima, maxima = _compute_extremes(
                xp.where(is_missing, np.inf, values), xp.where(is_missing, -np.inf, values)
            )
            if name not in (settings.counts, settings.exposure):
                missing_counts[:, column_index] = to_host((is_kept & is_missing).sum(axis=1))
                is_kept = is_kept & ~is_missing
        errors = _find_invalid_values(name, minima, maxima, settings) | errors
        low, high = settings.get_limits(name)
        if settings.is_periodic(name):
            if (needs_wrapping := (minima < low) | (maxima >= high)).any():
                wrapped = low + (values - low) % (high - low)
                columns[name] = xp.where(xp.asarray(needs_wrapping)[:, None], wrapped, values)
        elif settings.outside == "drop" and (minima.min() < low or maxima.max() > high):
            is_kept = is_kept & ~((values < low) | (values > high))
    counts = xp.broadcast_to(xp.ones(()), shape) if chunk.is_row is None else is_row.astype(float)
    if settings.counts:
        counts = counts * columns[settings.counts]
    exposure = columns[settings.exposure] if settings.exposure else None
    if exposure is not None:
        errors = _find_unexposed_counts(counts, (exposure == 0) & is_kept, settings) | errors
        counts = xp.where((exposure > 0) | ~is_row, counts, np.nan)
    weights = counts * columns[settings.weight_column] if settings.weight_column else counts
    rows = Rows(tuple(columns[name] for name in settings.axes), counts, weights)
    rows = attach_recording(rows, columns, settings)
    errors = find_recording_errors(columns, is_kept, settings) | errors
    is_weighted = settings.counts or settings.weight_column
    is_clean = is_kept is is_row and not (is_weighted and ((weights > 0) != is_row).any())
    return CheckedChunk(rows, None if is_clean else is_kept, missing_counts, errors, exposure)


def _compute_extremes(for_minimum: Array, for_maximum: Array) -> tuple[np.ndarray, np.ndarray]:
    return to_host(for_minimum.min(axis=1)), to_host(for_maximum.max(axis=1))


def _find_invalid_values(
    name: str, minima: np.ndarray, maxima: np.ndarray, settings: Settings
) -> dict[int, InputError]:
    """Return the error of each member whose column `name` has an invalid extreme."""
    errors = {}
    roles = {settings.exposure: "exposures", settings.weights: "weights", settings.counts: "counts"}
    if role := roles.get(name):
        for member in np.flatnonzero(minima < 0).tolist():
            errors[member] = InputError(
                f"Column {name!r} holds negative {role}, down to {minima[member]:g}. "
                "Make them zero or more."
            )
    for member in np.flatnonzero(np.maximum(-minima, maxima) > MAX_MAGNITUDE).tolist():
        extreme = minima[member] if -minima[member] > maxima[member] else maxima[member]
        errors[member] = InputError(
            f"Column {name!r} holds {extreme:g}, and no value may be infinite or beyond "
            f"±{MAX_MAGNITUDE:g}. Remove those rows, or mark the values as missing."
        )
    return errors


def _find_unexposed_counts(
    counts: Array, is_unexposed: Array, settings: Settings
) -> dict[int, InputError]:
    """Return the error of each member that has counts in a row with an exposure of 0."""
    row_counts = to_host(((counts > 0) & is_unexposed).sum(axis=1))
    errors = {}
    for member in np.flatnonzero(row_counts).tolist():
        rows = format_count(int(row_counts[member]), "row")
        errors[member] = InputError(
            f"Column {settings.counts!r} has counts in {rows} where the exposure "
            f"{settings.exposure!r} is 0. Correct the exposure, or mark those counts as missing."
        )
    return errors


def iter_usable_rows(
    sources: Sequence[ChunkFactory], settings: Settings, device: Device = "cpu"
) -> Iterator[tuple[np.ndarray, Rows]]:
    """Yield source indices and their rows, with unscaled weights, to be scored.

    A source appears once for each of its chunks that has a usable row. Rows may lie outside the
    bounds. Any invalid value raises `InputError`.
    """
    errors: dict[int, InputError] = {}
    for bucket in iter_buckets(sources, settings, device, errors, cache=None):
        if settings.log_weights:
            bucket = exponentiate_bucket(bucket, settings.log_weights)
        for chunk in bucket.iter_chunks():
            rows = _select_rows_or_raise(chunk, settings)
            has_rows = to_host(rows.weights[:, 0] > 0)
            if has_rows.all():
                yield bucket.indices, rows
            elif has_rows.any():
                yield bucket.indices[has_rows], rows.select_members(np.flatnonzero(has_rows))
    if errors:
        raise errors[min(errors)]


def read_usable_rows(columns: Columns, settings: Settings) -> Rows:
    """Return the rows of one table as `iter_usable_rows` does, but with shape (row,)."""
    numbers = {name: to_numbers(columns[name])[None] for name in settings.columns}
    if not numbers[settings.y[0]].size:
        return Rows(tuple(np.empty(0) for _ in settings.axes), np.empty(0), np.empty(0))
    if name := settings.log_weights:
        numbers[name] = exponentiate_weights(numbers[name])
    return _select_rows_or_raise(PaddedColumns(numbers, None), settings).get_member(0)


def _select_rows_or_raise(chunk: PaddedColumns, settings: Settings) -> Rows:
    checked = check_chunk(chunk, settings)
    if checked.errors:
        raise checked.errors[min(checked.errors)]
    return checked.select_usable_rows()
