"""Fits of discrete y. Each is an ordinary fit of the bin indices, with one cell for each bin."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from weakref import WeakKeyDictionary

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.distributions.discrete import DiscreteDistribution
from fieldfit.distributions.integer_bins import IntegerBins
from fieldfit.errors import InputError
from fieldfit.fitting.count_bins import MAX_BIN_COUNTS, choose_bins
from fieldfit.fitting.dataset import DatasetCache, validate_datasets
from fieldfit.fitting.members import group_indices
from fieldfit.fitting.result import FitResult
from fieldfit.observations import SUMMARY_LEVELS, ChunkFactory, ValidatedBatch
from fieldfit.tables import Columns
from fieldfit_kernels.backend import Device, to_host

QUARTILE_INDICES = np.searchsorted(SUMMARY_LEVELS, [0, 0.25, 0.5, 0.75, 1])
MIN_BIN_COUNT = 4
"""A smaller `grid` could not hold both end bins and one between them."""


@dataclass(frozen=True, eq=False)
class BinnedCounts:
    """A dataset whose y are replaced by the indices of their bins."""

    dataset: DatasetCache
    bins: tuple[IntegerBins, ...]
    y_quantiles: np.ndarray
    """(y, level): those of the original values."""
    log_share: float
    """The mean over the rows of ln P(y | bin)."""

    def restore_fit(self, fit: FitResult, settings: Settings) -> FitResult:
        """Convert the `fit` of the bin indices to that of the original values and `settings`."""
        term = self.log_share * fit.effective_row_count
        fixed = {f"{key}.{name}" for key in ("grid", "resolution") for name in settings.y}
        chosen = {key: value for key, value in fit.hyperparameters.items() if key not in fixed}
        if settings.frame != "auto":
            chosen.pop("frame", None)
        return replace(
            fit,
            distribution=DiscreteDistribution(fit.distribution.continuous, self.bins),
            problem=replace(
                fit.problem, settings=settings, log_jacobian=fit.problem.log_jacobian + term
            ),
            hyperparameters=chosen,
            quantiles=np.concatenate([fit.quantiles[: len(settings.x)], self.y_quantiles]),
            log_evidence=None if fit.log_evidence is None else fit.log_evidence + term,
        )


_CACHE = WeakKeyDictionary[ValidatedBatch, dict[tuple[int, ...], BinnedCounts]]()
"""By batch, then member and bin limits, since a sweep over priors fits a dataset many times."""


def bin_discrete_jobs(
    jobs: Sequence[tuple[DatasetCache, Settings]], device: Device
) -> dict[int, tuple[BinnedCounts, Settings] | InputError]:
    """Return, by index, the binned dataset and derived settings of each job with a discrete y."""
    binned_jobs: dict[int, tuple[BinnedCounts, Settings] | InputError] = {}
    for indices in group_indices(id(settings) for _, settings in jobs).values():
        settings = jobs[indices[0]][1]
        if not (settings.discrete_columns or settings.may_detect_counts):
            continue
        datasets, derive = [jobs[i][0] for i in indices], cache(partial(_derive_settings, settings))
        entries = validate_datasets(datasets, settings, device)
        for index, dataset, entry in zip(indices.tolist(), datasets, entries, strict=True):
            if isinstance(entry, InputError):
                continue
            batch, member = entry[0].validated, entry[1]
            if settings.discrete_columns or batch.has_small_counts[member]:
                try:
                    binned = _get_binned_counts(dataset, batch, member, settings)
                    binned_jobs[index] = binned, derive(tuple(map(len, binned.bins)))
                except InputError as error:
                    binned_jobs[index] = error
    return binned_jobs


def _get_binned_counts(
    dataset: DatasetCache, batch: ValidatedBatch, member: int, settings: Settings
) -> BinnedCounts:
    default_count = MAX_BIN_COUNTS[len(settings.axes)]
    max_counts = [
        max(MIN_BIN_COUNT, get_column_setting(settings.grid, name) or default_count)
        for name in settings.y
    ]
    cached, key = _CACHE.setdefault(batch, {}), (member, *max_counts)
    if key not in cached:
        cached[key] = _bin_member(dataset, batch, member, settings, max_counts)
    return cached[key]


def _derive_settings(settings: Settings, shape: Sequence[int]) -> Settings:
    """Return `settings` for the bin indices, which have `shape` cells at whole numbers."""
    cells = dict(zip(settings.y, shape, strict=True))
    x_grid = {name: get_column_setting(settings.grid, name) for name in settings.x}
    steps = settings.resolution if isinstance(settings.resolution, dict) else {}
    return settings.model_copy(
        update={
            "bounds": (settings.bounds or {}) | {y: (-0.5, n - 0.5) for y, n in cells.items()},
            "grid": {name: count for name, count in x_grid.items() if count} | cells,
            "resolution": steps | dict.fromkeys(settings.y, 0.0),
            "discrete": settings.y,
            # Only "auto" and "box" leave an axis with fixed cells alone.
            "frame": "box" if settings.frame == "box" else "auto",
        }
    )


def _bin_member(
    dataset: DatasetCache,
    batch: ValidatedBatch,
    member: int,
    settings: Settings,
    max_counts: Sequence[int],
) -> BinnedCounts:
    x_ndim, all_bins, log_share = len(settings.x), [], 0.0
    for axis, (name, max_count) in enumerate(zip(settings.y, max_counts, strict=True), x_ndim):
        quantiles = batch.quantiles[member, axis, QUARTILE_INDICES]
        if not batch.has_whole_y[member]:
            raise InputError(
                f"discrete={list(settings.y)} needs whole numbers, and some rows hold other "
                "values. Round them, or leave out discrete."
            )
        bins = choose_bins(quantiles, _get_support(settings, name, quantiles[0]), max_count)
        all_bins.append(bins)
        if (bins.sizes[:-1] > 1).any() or quantiles[-1] >= bins.starts[-1]:
            marginal = batch.marginals[axis]
            values, masses = to_host(marginal.values[member]), to_host(marginal.masses[member])
            integers = np.rint(values)
            log_share += (
                masses @ bins.locate(integers)[1].compute_log_share(integers) / masses.sum()
            )
    limits = [settings.get_limits(name) for name in settings.y]
    source = partial(_iter_binned_chunks, dataset.source, settings.y, all_bins, limits)
    y_quantiles = batch.quantiles[member, x_ndim:]
    return BinnedCounts(DatasetCache(source, warns=False), tuple(all_bins), y_quantiles, log_share)


def _get_support(settings: Settings, name: str, minimum: float) -> tuple[float, float]:
    """Return the least and the greatest integer of column `name`. Counts start at 0."""
    low, high = settings.get_limits(name)
    if math.isinf(low) and minimum < 0:
        raise InputError(
            f"discrete names {name!r}, which holds negative values, down to {minimum:g}. Give its "
            f"least possible value in bounds, as bounds={{{name!r}: ({minimum:g}, None)}}."
        )
    low, high = (0.0 if math.isinf(low) else float(np.ceil(low))), float(np.floor(high))
    if low >= high:
        raise InputError(f"bounds[{name!r}] hold one whole number, {low:g}. Widen them.")
    return low, high


def _iter_binned_chunks(
    source: ChunkFactory,
    names: Sequence[str],
    all_bins: Sequence[IntegerBins],
    limits: Sequence[tuple[float, float]],
) -> Iterator[Columns]:
    """Yield the chunks of `source` with bin indices. A row outside the `limits` becomes missing."""
    for chunk in source():
        indices = {}
        for name, bins, (low, high) in zip(names, all_bins, limits, strict=True):
            values = chunk[name]
            is_inside = (values >= low) & (values <= high)
            indices[name] = np.where(is_inside, bins.locate(values)[0], np.nan)
        yield chunk | indices
