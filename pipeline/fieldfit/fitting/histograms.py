"""The bounds, grid and resolution that the bins of a histogram or an image imply."""

from collections.abc import Mapping
from dataclasses import replace

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.errors import InputError
from fieldfit.fitting.dataset import DatasetCache, validate_datasets
from fieldfit.fitting.members import group_indices
from fieldfit.fitting.result import FitResult
from fieldfit.observations.regular_bins import RegularBins, complete_settings
from fieldfit_kernels.backend import Device


def imply_histogram_settings(
    jobs: Mapping[int, tuple[DatasetCache, Settings]], device: Device
) -> dict[int, Settings]:
    """Return, by index, the completed settings of each job whose rows are regular bins."""
    implied: dict[int, Settings] = {}
    keys = list(jobs)
    for members in group_indices(id(settings) for _, settings in jobs.values()).values():
        indices = [keys[member] for member in members.tolist()]
        settings = jobs[indices[0]][1]
        if not settings.counts or settings.censored:  # a true value may lie beyond the bins
            continue
        datasets = [jobs[index][0] for index in indices]
        by_bins: dict[tuple[tuple[str, RegularBins], ...], Settings] = {}
        entries = validate_datasets(datasets, settings, device)
        for index, dataset, entry in zip(indices, datasets, entries, strict=True):
            if isinstance(entry, InputError):
                continue
            batch, member = entry[0].validated, entry[1]
            if bins := batch.regular_bins[member]:
                if (key := tuple(bins.items())) not in by_bins:
                    by_bins[key] = complete_settings(settings, bins)
                implied[index] = by_bins[key]
                if len(batch) == 1:  # The bounds hold every row, so the source is not read again.
                    dataset.entries[implied[index].rows_key, device] = entry
    return implied


def report_implied_settings(fit: FitResult, given: Settings) -> FitResult:
    """Return `fit` with the grid and resolution that `given` left free among its choices."""
    chosen = dict(fit.hyperparameters)
    for name in given.axes:
        cell_count = get_column_setting(fit.settings.grid, name)
        if cell_count and not get_column_setting(given.grid, name):
            chosen[f"grid.{name}"] = cell_count
        if name in given.y and get_column_setting(given.resolution, name) in ("auto", None):
            chosen[f"resolution.{name}"] = get_column_setting(fit.settings.resolution, name) or 0.0
    return replace(fit, hyperparameters=chosen)
