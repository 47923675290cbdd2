"""Detection of histograms and images: rows with counts at the centres of evenly spaced bins."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.observations.quantiles import Marginal, compute_marginal
from fieldfit_kernels.backend import Array, namespace, to_host

MIN_BIN_COUNT, MAX_BIN_COUNT = 4, 2**17
"""Fewer values are evenly spaced by chance, and the maximum bounds the cost of the search."""
CENTRE_TOLERANCE = 0.05
"""As a fraction of a bin. It admits centres that were written with few digits."""
MIN_LISTED_SHARE = 0.9
"""With an x, this share of the combinations of values must be listed. Otherwise the rows are
rounded measurements with frequencies, and not a histogram at each x."""
MAX_IMPLIED_CELLS = 2**22
"""A larger image shares cells among its pixels, so that its fit needs about 1 GB at most."""


class RegularBins(NamedTuple):
    """The outer edges of an axis's bins, and their number."""

    low: float
    high: float
    bin_count: int

    @property
    def width(self) -> float:
        return (self.high - self.low) / self.bin_count


def detect_regular_bins(
    chunks: Iterable[tuple[Sequence[Array], Array]], settings: Settings
) -> list[dict[str, RegularBins]]:
    """Return, for each member, the bins of the axes that have them, provided that every y does.

    `chunks` yields the columns of all listed rows, the empty and masked ones too, with 1 for a row
    and 0 on padding. Bins count only if they agree with the limits that `settings` give.
    """
    marginals: list[Marginal] = []
    for columns, is_row in chunks:
        added = [compute_marginal(values, is_row) for values in columns]
        marginals = (
            [_merge_marginals(*pair) for pair in zip(marginals, added, strict=True)]
            if marginals
            else added
        )
    tables = [_measure_bins(marginal).tolist() for marginal in marginals]
    combination_counts = math.prod(marginal.sizes.astype(float) for marginal in marginals)
    is_listed = marginals[0].masses.sum(axis=1) >= MIN_LISTED_SHARE * combination_counts
    results = []
    for is_complete, *member_rows in zip(to_host(is_listed).tolist(), *tables, strict=True):
        bins = {
            name: _apply_limits(RegularBins(low, high, int(count)), settings.get_limits(name))
            for name, (low, high, count) in zip(settings.axes, member_rows, strict=True)
            if count and (is_complete or not settings.x)
        }
        found = {name: each for name, each in bins.items() if each}
        results.append(found if found.keys() >= set(settings.y) else {})
    return results


def complete_settings(settings: Settings, bins: Mapping[str, RegularBins]) -> Settings:
    """Return `settings` with what they leave free taken from `bins`."""
    given_grid = {
        n: count for n in settings.axes if (count := get_column_setting(settings.grid, n))
    }
    grid = {name: each.bin_count for name, each in bins.items() if name not in given_grid}
    while math.prod(grid.values()) > MAX_IMPLIED_CELLS:
        name = max(grid, key=grid.__getitem__)
        grid[name] = math.ceil(grid[name] / 2)
    bounds = {n: (each.low, each.high) for n, each in bins.items() if not settings.is_periodic(n)}
    resolution = settings.resolution
    if resolution == "auto" or isinstance(resolution, dict):
        widths = {name: each.width for name, each in bins.items()}
        resolution = widths | (resolution if isinstance(resolution, dict) else {})
    update = {
        "bounds": (settings.bounds or {}) | bounds or None,
        "grid": grid | given_grid,
        "resolution": resolution,
    }
    # Settings that give everything stay as they are.
    is_complete = all(map(settings.has_fixed_cells, bins)) and resolution == settings.resolution
    return settings if is_complete else settings.model_copy(update=update)


def _merge_marginals(first: Marginal, second: Marginal) -> Marginal:
    if first.values.shape[1] > MAX_BIN_COUNT:
        return first
    xp = namespace(first.values)
    values, masses = (
        xp.hstack([first.values, second.values]),
        xp.hstack([first.masses, second.masses]),
    )
    return compute_marginal(values, masses)


def _measure_bins(marginal: Marginal) -> np.ndarray:
    """Return each member's low edge, high edge and bin count, which is 0 if they are uneven."""
    xp, values, sizes = namespace(marginal.values), marginal.values, marginal.sizes
    first, last = values[:, 0], values[:, -1]
    widths = (last - first) / xp.maximum(sizes - 1, 1)
    indices = xp.minimum(xp.arange(values.shape[1]), sizes[:, None] - 1)
    errors = abs(values - first[:, None] - widths[:, None] * indices).max(axis=1)
    is_regular = (errors <= CENTRE_TOLERANCE * widths) & (sizes >= MIN_BIN_COUNT)
    counts = (sizes * (is_regular & (sizes <= MAX_BIN_COUNT))).astype(float)
    return np.asarray(to_host(xp.stack([first - widths / 2, last + widths / 2, counts], axis=1)))


def _apply_limits(bins: RegularBins, limits: tuple[float, float]) -> RegularBins | None:
    """Return `bins` with each edge replaced by a given limit, or None if that limit differs."""
    edges = np.array([bins.low, bins.high])
    low, high = np.where(np.isfinite(limits), limits, edges).tolist()
    is_matching = abs(edges - [low, high]).max() <= CENTRE_TOLERANCE * bins.width
    return RegularBins(low, high, bins.bin_count) if is_matching else None
