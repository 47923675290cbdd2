"""Validation of whole datasets, many at once. An invalid dataset fails alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.formatting import format_count
from fieldfit.observations import chunk_cache
from fieldfit.observations.batch import MaskChunk, ValidatedBatch
from fieldfit.observations.bucketing import Bucket, ChunkFactory, iter_buckets
from fieldfit.observations.dates import to_dates
from fieldfit.observations.log_weights import exponentiate_bucket
from fieldfit.observations.row_validation import check_chunk
from fieldfit.observations.rows import Rows
from fieldfit.observations.weights import fit_weight_scaling
from fieldfit_kernels.backend import Device, to_host

MIN_ROWS_TO_CHECK_ERRORS = 20
"""This many rows lie within one of their own errors in under one dataset in a million."""
MAX_CONSTANT_COUNT = 2
"""More observations than this of a single y would drive a free prior towards a spike."""


def validate_sources(
    sources: Sequence[ChunkFactory],
    settings: Settings,
    device: Device = "cpu",
    *,
    can_reread: bool = False,
) -> tuple[list[ValidatedBatch], dict[int, InputError]]:
    """Validate each source, and group the valid ones into batches.

    Parameters
    ----------
    sources
        One for each dataset. Those of at most `MAX_CACHED_ROWS` rows stay in memory.
    settings
        Only those in `Settings.rows_key` apply.
    device
        Where the rows are checked and kept.
    can_reread
        Whether calling a source again is cheap. Otherwise each is called once, and rows beyond
        `MAX_CACHED_ROWS` are copied to a temporary file.

    Returns
    -------
    batches : list of ValidatedBatch
    errors : dict
        The error of each source that is in no batch, by its index.
    """
    batches: list[ValidatedBatch] = []
    errors: dict[int, InputError] = {}
    cache = None if can_reread else chunk_cache.ChunkCache()
    for bucket in iter_buckets(sources, settings, device, errors, cache):
        if settings.log_weights:
            bucket = exponentiate_bucket(bucket, settings.log_weights)
        try:
            scan = _scan_bucket(bucket, settings)
        except InputError as error:  # from reading, which only a bucket of one still does
            errors[int(bucket.indices[0])] = error
            continue
        failures = _find_dataset_errors(bucket, scan, settings) | scan.errors
        errors |= {int(bucket.indices[member]): error for member, error in failures.items()}
        is_valid = np.ones(len(bucket.indices), bool)
        is_valid[list(failures)] = False
        for is_member in (is_valid & ~scan.has_mask, is_valid & scan.has_mask):
            if len(members := np.flatnonzero(is_member)):
                batches.append(_create_batch(bucket, scan, members, settings, device))
    return batches, errors


@dataclass
class _BucketScan:
    """What one pass finds. Arrays are on the host, with a leading member axis."""

    row_counts: np.ndarray
    total_counts: np.ndarray
    missing_counts: np.ndarray
    has_mask: np.ndarray
    side_counts: np.ndarray
    """(member, 2): the rows whose true value is below their limit, and those above it."""
    min_errors: np.ndarray
    """(member, y): the least measurement error."""
    ranges: np.ndarray
    errors: dict[int, InputError]
    chunks: list[Rows] | None
    """The usable rows, or None if they are too many to keep."""


def _scan_bucket(bucket: Bucket, settings: Settings) -> _BucketScan:
    member_count = len(bucket.indices)
    scan = _BucketScan(
        row_counts=np.zeros(member_count, int),
        total_counts=np.zeros(member_count),
        missing_counts=np.zeros((member_count, len(settings.columns)), int),
        has_mask=np.zeros(member_count, bool),
        side_counts=np.zeros((member_count, 2), int),
        min_errors=np.full((member_count, len(settings.y)), np.inf),
        ranges=np.tile([np.inf, -np.inf], (member_count, len(settings.axes), 1)),
        errors={},
        chunks=[],
    )
    for chunk in bucket.iter_chunks():
        checked = check_chunk(chunk, settings)
        scan.errors |= checked.errors
        if len(scan.errors) == member_count:
            break
        scan.missing_counts += checked.missing_counts
        scan.has_mask |= checked.find_masked_members()
        rows = checked.select_usable_rows()
        if not (row_counts := to_host((rows.weights > 0).sum(axis=1))).any():
            continue
        scan.row_counts += row_counts
        for index, errors in enumerate(rows.errors):
            min_errors = scan.min_errors[:, index]
            np.fmin(min_errors, to_host(errors.min(1)), out=min_errors)
        for index, side in enumerate((-1, 1) if settings.censored else ()):
            is_counted = (rows.sides == side) & (rows.weights > 0)
            scan.side_counts[:, index] += to_host(is_counted.sum(axis=1))
        scan.total_counts += to_host(rows.counts.sum(axis=1)) if settings.counts else row_counts
        both_ranges = np.concatenate([scan.ranges, rows.compute_ranges()], axis=-1)
        scan.ranges[..., 0] = both_ranges[..., 0::2].min(axis=-1)
        scan.ranges[..., 1] = both_ranges[..., 1::2].max(axis=-1)
        if scan.chunks and scan.row_counts.sum() > chunk_cache.MAX_CACHED_ROWS:
            scan.chunks = None
        elif scan.chunks is not None:
            scan.chunks.append(rows)
    return scan


def _iter_unscaled_chunks(bucket: Bucket, scan: _BucketScan, settings: Settings) -> Iterator[Rows]:
    if scan.chunks is not None:
        return iter(scan.chunks)
    chunks = (check_chunk(chunk, settings).select_usable_rows() for chunk in bucket.iter_chunks())
    return (rows for rows in chunks if rows.weights[:, 0].any())


def _find_dataset_errors(
    bucket: Bucket, scan: _BucketScan, settings: Settings
) -> dict[int, InputError]:
    """Return the first error of each member that is empty, out of bounds or constant."""
    messages: dict[int, str] = {}
    for member in np.flatnonzero(scan.row_counts == 0).tolist():
        missing = _format_missing_counts(scan.missing_counts[member], settings)
        messages[member] = (
            f"No usable rows in {', '.join(map(repr, settings.columns))}"
            + (f" (missing values: {missing})" if missing else "")
            + ". A row needs all its values, within the bounds, and a count and weight above 0."
        )
    for member in np.flatnonzero(scan.side_counts.max(axis=1) == scan.row_counts).tolist():
        messages.setdefault(
            member,
            f"Column {settings.censored!r} censors every row on the same side, so nothing locates "
            f"{settings.y[0]!r}. It must be 0 or false where the value was observed.",
        )
    for index, name in enumerate(settings.y if settings.error and not settings.censored else ()):
        spans, errors = (
            np.diff(scan.ranges[:, len(settings.x) + index])[:, 0],
            scan.min_errors[:, index],
        )
        is_too_large = (errors > spans) & (scan.row_counts >= MIN_ROWS_TO_CHECK_ERRORS)
        for member in np.flatnonzero(is_too_large).tolist():
            messages[member] = (
                f"error[{name!r}] is at least {errors[member]:g}, but all the rows lie within "
                f"{spans[member]:g} of each other. Give a standard deviation, in the units of y."
            )
    for axis, name in enumerate(settings.axes):
        low, high = settings.get_limits(name)
        minima, maxima = scan.ranges[:, axis].T
        shown = to_dates(scan.ranges[:, axis]) if name in bucket.dates else scan.ranges[:, axis]
        is_outside = (minima < low) | (maxima > high)
        if not settings.is_periodic(name) and is_outside.any():
            outside_counts = np.zeros(len(minima), int)
            for rows in _iter_unscaled_chunks(bucket, scan, settings):
                is_beyond = (rows.values[axis] < low) | (rows.values[axis] > high)
                outside_counts += to_host((is_beyond & (rows.weights > 0)).sum(axis=1))
            given = ", ".join(map(str, (settings.bounds or {})[name]))
            for member in np.flatnonzero(is_outside).tolist():
                messages.setdefault(
                    member,
                    f"bounds[{name!r}]=({given}) leaves out {outside_counts[member]:,} of "
                    f"{scan.row_counts[member]:,} rows, which run from {shown[member, 0]} to "
                    f"{shown[member, 1]}. Widen it, or set outside='drop'.",
                )
        has_free_prior = name in settings.y and not settings.prior_is_given
        is_spike = has_free_prior & (scan.total_counts > MAX_CONSTANT_COUNT)
        is_constant = (minima == maxima) & (np.isinf(high - low) | is_spike)
        is_constant &= name not in settings.discrete_columns
        is_constant &= ~np.isin(minima, settings.declared_atoms if name in settings.y else [])
        atom_hint = ", list that value in atoms" if settings.y == (name,) else ""
        for member in np.flatnonzero(is_constant).tolist():
            messages.setdefault(
                member,
                f"Column {name!r} is constant: every usable row holds {shown[member, 0]}. Choose "
                f"a column that varies{atom_hint}, or give its bounds and the whole prior.",
            )
    return {member: InputError(message) for member, message in messages.items()}


def _format_missing_counts(counts: np.ndarray, settings: Settings) -> str:
    pairs = zip(settings.columns, counts.tolist(), strict=True)
    return ", ".join(f"{count:,} in {name!r}" for name, count in pairs if count)


def _list_warnings(scan: _BucketScan, settings: Settings) -> list[tuple[str, ...]]:
    warnings: list[tuple[str, ...]] = [()] * len(scan.row_counts)
    for member in np.flatnonzero(scan.missing_counts.any(axis=1)).tolist():
        counts = scan.missing_counts[member]
        dropped = format_count(int(counts.sum()), "row")
        missing = _format_missing_counts(counts, settings)
        warnings[member] += (f"Dropped {dropped} with a missing value: {missing}.",)
    return warnings


def _create_batch(
    bucket: Bucket, scan: _BucketScan, members: np.ndarray, settings: Settings, device: Device
) -> ValidatedBatch:
    """Return the batch of the valid `members` of `bucket`, with its weights scaled."""

    def iter_unscaled_chunks() -> Iterator[Rows]:
        for rows in _iter_unscaled_chunks(bucket, scan, settings):
            yield rows if len(members) == len(rows) else rows.select_members(members)

    def iter_mask_chunks() -> Iterator[MaskChunk]:
        for chunk in bucket.iter_chunks():
            yield check_chunk(chunk, settings).select_mask_chunk(members, ranges)

    ranges, total_weights, scaling = scan.ranges[members], scan.total_counts[members], None
    if settings.weight_column:
        scaling = fit_weight_scaling(iter_unscaled_chunks, ranges, len(settings.x))
        total_weights = scaling.total_weights

    def iter_scaled_chunks() -> Iterator[Rows]:
        for rows in iter_unscaled_chunks():
            yield scaling.scale_weights(rows) if scaling else rows

    iter_chunks: Callable[[], Iterator[Rows]] = iter_scaled_chunks
    if scan.chunks is not None:
        iter_chunks = list(iter_scaled_chunks()).__iter__
    warnings = _list_warnings(scan, settings)
    ones = np.ones(len(members))
    batch = ValidatedBatch(
        settings=settings,
        device=device,
        indices=bucket.indices[members],
        dates=bucket.dates,
        ranges=ranges,
        row_counts=scan.row_counts[members],
        effective_row_counts=total_weights,
        has_mask=bool(scan.has_mask[members[0]]),
        warnings=[warnings[member] for member in members.tolist()],
        is_streamed=scan.chunks is None,
        iter_chunks=iter_chunks,
        iter_unscaled_chunks=iter_unscaled_chunks,
        iter_mask_chunks=iter_mask_chunks,
        correlation_times=ones,
        band_factors=ones,
    )
    time = settings.correlation_time  # Under "auto", `fitting.correlation` applies an estimate.
    return batch if time in ("auto", 1) else batch.with_correlation_times(time * ones, ones)
