"""The output grids on which densities are tabulated, so that runs can be compared and plotted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.errors import InputError
from fieldfit.observations import SUMMARY_LEVELS, ColumnSummary
from fieldfit.observations.dates import to_dates
from fieldfit.observations.regular_bins import complete_settings

X_CELL_COUNTS = {2: 96, 3: 40, 4: 16}
Y_CELL_COUNTS = {1: 512, 2: 160, 3: 64, 4: 32}
"""Cells along each axis, by the number of axes: finer than most lattices, at 2 MB a run at most."""
MIN_CELL_COUNT = 32
"""With `grid` set, an axis has twice the lattice's cells, but no fewer than this."""
MARGIN, SMALL_SAMPLE_MARGIN = 0.1, 1.5
"""A y axis extends beyond the rows by their range times MARGIN + SMALL_SAMPLE_MARGIN / √rows,
since a smaller sample leaves more probability outside its range."""
MIN_INTEGER_MARGIN = 3
"""A discrete axis extends beyond the rows by this many integers plus MARGIN times their range."""
CELLS_PER_QUARTILE_RANGE, MAX_UNIFORM_QUARTILE_RANGES = 12, 12
"""Cells are uniform if an interquartile range gets this many, or the axis spans this few."""
LOG_RANGE = 4.0
"""Non-uniform cells are logarithmic up to about sinh(LOG_RANGE) interquartile ranges from the
median, and widen faster beyond, so that an extreme outlier takes few of them."""
MAX_DATASETS_RESOLVED = 64
"""Non-uniform cells follow this many datasets, picked evenly by median, to bound the cost."""
QUARTILE_INDICES = np.searchsorted(SUMMARY_LEVELS, [0.25, 0.5, 0.75])


@dataclass(frozen=True, eq=False)
class OutputGridAxis:
    """The cells along one column. Dates are days since 1970."""

    edges: np.ndarray
    is_date: bool = False
    is_lattice: bool = False
    """Whether the settings fix these as the cells of the lattice."""

    @property
    def cell_count(self) -> int:
        return len(self.edges) - 1

    @property
    def centres(self) -> np.ndarray:
        return np.asarray((self.edges[1:] + self.edges[:-1]) / 2)

    @property
    def labels(self) -> np.ndarray:
        """The centres in the column's own type."""
        return to_dates(self.centres) if self.is_date else self.centres


type OutputGrid = Mapping[str, OutputGridAxis]
"""An axis for each x column and then each y column, in that order."""


def build_output_grid(
    summaries: Sequence[ColumnSummary], settings: Settings
) -> dict[str, OutputGridAxis]:
    """Return a grid that covers the datasets of all `summaries` and resolves the bulk of each."""
    bins = summaries[0].regular_bins
    is_discrete = settings.discrete_columns or (
        settings.may_detect_counts and any(summary.has_small_counts for summary in summaries)
    )
    if bins and not is_discrete and all(summary.regular_bins == bins for summary in summaries):
        settings = complete_settings(settings, bins)
    return {name: _build_axis(name, summaries, settings) for name in settings.axes}


def _build_axis(
    name: str, summaries: Sequence[ColumnSummary], settings: Settings
) -> OutputGridAxis:
    is_date, *conflicting = {name in summary.dates for summary in summaries}
    if conflicting:
        raise InputError(
            f"Column {name!r} holds dates in some datasets and numbers in others. "
            "Convert it to one type."
        )
    low, high = settings.get_limits(name)
    is_discrete = name in settings.discrete_columns
    if name in settings.y and settings.may_detect_counts:
        has_counts = [summary.has_small_counts for summary in summaries]
        is_discrete = all(has_counts)
        if any(has_counts) and not is_discrete:  # a count's mass is spread over ±½
            low, high = low - 0.5, high + 0.5
    if is_discrete:
        quantiles = np.array([summary.quantiles[name] for summary in summaries])
        cell_count = Y_CELL_COUNTS[len(settings.axes)]
        return OutputGridAxis(_compute_integer_edges(low, high, quantiles, cell_count))
    lattice_cell_count = get_column_setting(settings.grid, name)
    if lattice_cell_count and settings.has_fixed_cells(name):
        edges = np.linspace(low, high, lattice_cell_count + 1)
        return OutputGridAxis(edges, is_date, is_lattice=True)
    quantiles = np.array([summary.quantiles[name] for summary in summaries])
    if np.isinf(high - low):
        minima, maxima, margins = quantiles[:, 0], quantiles[:, -1], np.zeros(len(quantiles))
        if name in settings.y:
            row_counts = np.array([summary.rows for summary in summaries]).clip(2)
            margins = (maxima - minima) * (MARGIN + SMALL_SAMPLE_MARGIN / np.sqrt(row_counts))
        low, high = max(low, (minima - margins).min()), min(high, (maxima + margins).max())
        if low == high:  # every row is on one point mass
            high = low + max(1.0, abs(low))
    cell_count = (Y_CELL_COUNTS if name in settings.y else X_CELL_COUNTS)[len(settings.axes)]
    if lattice_cell_count:
        cell_count = min(cell_count, max(MIN_CELL_COUNT, 2 * lattice_cell_count))
    return OutputGridAxis(_compute_edges(low, high, quantiles, cell_count), is_date)


def _compute_integer_edges(
    low: float, high: float, quantiles: np.ndarray, max_cell_count: int
) -> np.ndarray:
    """Return edges at half-integers, with a cell for each integer if `max_cell_count` allows."""
    minimum, maximum = quantiles[:, 0].min(), quantiles[:, -1].max()
    margin = MIN_INTEGER_MARGIN + np.ceil(MARGIN * (maximum - minimum))
    start = max(np.ceil(low) if np.isfinite(low) else 0, minimum - margin) - 0.5
    end = min(np.floor(high), maximum + margin) + 0.5
    if end - start <= max_cell_count:
        return np.arange(start, end + 1)
    return np.unique(np.round(_compute_edges(start, end, quantiles, max_cell_count) - 0.5) + 0.5)


def _compute_edges(low: float, high: float, quantiles: np.ndarray, cell_count: int) -> np.ndarray:
    """Return uniform edges if those resolve every dataset, or else edges that widen outwards."""
    lower_quartiles, medians, upper_quartiles = quantiles[:, QUARTILE_INDICES].T
    widths = upper_quartiles - lower_quartiles
    spans = quantiles[:, -1] - quantiles[:, 0]
    widths = np.where(widths > 0, widths, spans)
    widths = np.where(widths > 0, widths, high - low)
    max_ratio = max(MAX_UNIFORM_QUARTILE_RANGES, cell_count / CELLS_PER_QUARTILE_RANGE)
    if (high - low) / widths.min() <= max_ratio:
        return np.linspace(low, high, cell_count + 1)
    ranks = np.linspace(0, len(medians) - 1, min(len(medians), MAX_DATASETS_RESOLVED)).astype(int)
    selected = np.argsort(medians)[ranks]
    medians, widths = medians[selected, None], widths[selected, None]

    def compute_distance(values: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.arcsinh(np.arcsinh((values - medians) / widths) / LOG_RANGE))

    # The edges are uniform in the mean over datasets of the normalised distance.
    start, end = compute_distance(low), compute_distance(high)
    levels = np.linspace(0, 1, cell_count + 1)
    knots = medians + widths * np.sinh(LOG_RANGE * np.sinh(start + (end - start) * levels))
    knots = np.unique([low, high, *knots.clip(low, high).ravel()])
    knot_levels = ((compute_distance(knots) - start) / (end - start)).mean(axis=0)
    return np.unique(np.interp(levels, knot_levels, knots))
