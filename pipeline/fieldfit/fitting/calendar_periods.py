"""The periods of calendar columns, such as `time.dayofyear`, whose rows cover a whole cycle."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.fitting.dataset import DatasetCache, reuse_validation, validate_datasets
from fieldfit.fitting.members import group_indices
from fieldfit.observations import ValidatedBatch
from fieldfit_kernels.backend import Device, to_host

CALENDAR_PERIODS = {"dayofyear": (0.5, 366.5), "month": (0.5, 12.5), "hour": (-0.5, 23.5)}
"""By the name of a column or of a date's part. Every value lies inside, so none needs wrapping."""
MAX_GAP_FRACTION, MAX_GAP_IN_SPACINGS = 0.1, 1.5
"""Rows cover a cycle if the gap across its end is within either of these: a fraction of the period,
or a multiple of the mean spacing of the distinct values, as in readings every six hours."""


def add_calendar_periods(
    jobs: Sequence[tuple[DatasetCache, Settings]], device: Device
) -> list[tuple[DatasetCache, Settings]]:
    """Return `jobs`, with the calendar columns that cover their cycle added to `periodic`."""
    updated = list(jobs)
    for indices in group_indices(id(settings) for _, settings in jobs).values():
        settings = jobs[indices[0]][1]
        if not (periods := list_candidate_periods(settings)):
            continue
        datasets = [jobs[index][0] for index in indices]
        find_columns = cache(partial(_find_cyclic_columns, periods=periods))
        variants: dict[tuple[str, ...], Settings] = {}
        entries = validate_datasets(datasets, settings, device)
        for index, dataset, entry in zip(indices.tolist(), datasets, entries, strict=True):
            if isinstance(entry, InputError):
                continue
            batch_cache, member = entry
            if names := find_columns(batch_cache.validated)[member]:
                if names not in variants:
                    variants[names] = settings.add_periods({name: periods[name] for name in names})
                reuse_validation(dataset, batch_cache, member, variants[names])
                updated[index] = dataset, variants[names]
    return updated


def list_candidate_periods(settings: Settings) -> dict[str, tuple[float, float]]:
    """Return the period of each calendar axis without limits. `periodic={}` rules all out."""
    if settings.periodic == {}:
        return {}
    limited = {*(settings.periodic or ()), *(settings.bounds or ()), *settings.discrete_columns}
    parts = {name: name.rpartition(".")[2].lower() for name in settings.axes if name not in limited}
    return {
        name: CALENDAR_PERIODS[part] for name, part in parts.items() if part in CALENDAR_PERIODS
    }


def covers_cycle(
    minima: np.ndarray, maxima: np.ndarray, distinct_counts: np.ndarray, period: tuple[float, float]
) -> np.ndarray:
    """Return whether columns with these extremes and numbers of values cover all of `period`."""
    start, end = period
    spacings = (maxima - minima) / np.maximum(distinct_counts - 1, 1)
    max_gaps = np.maximum(MAX_GAP_FRACTION * (end - start), MAX_GAP_IN_SPACINGS * spacings)
    is_inside = (minima >= start) & (maxima < end)
    return np.asarray(is_inside & (minima - start + end - maxima <= max_gaps))


def _find_cyclic_columns(
    batch: ValidatedBatch, periods: dict[str, tuple[float, float]]
) -> list[tuple[str, ...]]:
    """Return, for each member, the columns among `periods` whose rows cover the whole cycle."""
    columns: list[tuple[str, ...]] = [()] * len(batch)
    for name, period in periods.items():
        axis = batch.settings.axes.index(name)
        minima, maxima = batch.ranges[:, axis].T
        is_cyclic = covers_cycle(minima, maxima, to_host(batch.marginals[axis].sizes), period)
        for member in np.flatnonzero(is_cyclic).tolist():
            columns[member] += (name,)
    return columns
