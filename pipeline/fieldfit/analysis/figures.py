"""Figures of a whole store: each dataset's best density, beside its scores."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fieldfit.analysis.output import open_output_file
from fieldfit.analysis.run_selection import (
    RANKING_SCALARS,
    filter_runs,
    resolve_dataset_name,
    select_runs_to_plot,
)
from fieldfit.analysis.sweep_scores import compute_sweep_scores
from fieldfit.errors import DataWarning, InputError
from fieldfit.plots.data.builder import BandFunction, build_plot_data
from fieldfit.plots.data.regression import build_effect_data, build_row_data, check_regression_scale
from fieldfit.plots.density import get_figure_size, plot_density
from fieldfit.plots.style import set_title
from fieldfit.plots.sweep import SCORE_FIGURE_SIZE, plot_scores
from fieldfit.regression.result import RegressionResult
from fieldfit.store.reader import Store, describe_run

if TYPE_CHECKING:
    import pandas as pd

    from fieldfit.api.density import Density

MAX_FIGURE_ROWS = 6
DPI = 150
FORMATS = ("png", "pdf", "svg", "jpg", "eps")


def build_run_plot_data(store: Store, run_number: int, scale: str = "linear") -> xr.Dataset:
    """Return the plot data of a run, with its credible band if the store has one."""
    density = store.read_density(run_number)
    if isinstance(density.result, RegressionResult):
        check_regression_scale(scale)
        return (
            build_effect_data(density.result)
            if density.x
            else build_row_data(density.result, density.result.distribution, [])
        )
    band = _read_band(store, run_number, density) if store.schema.has_draws else None
    return build_plot_data(density.result, band=band, scale=scale)


def plot_sweep(store: Store, dataset: Any, ax: Axes | None) -> Figure:
    """Draw the scores of `dataset`, or the median over all datasets if it is None."""
    if not store.schema.sweep:
        raise InputError("The store has no sweep, so there are no scores to compare. Use `plot`.")
    runs = store.read_runs(RANKING_SCALARS)
    if dataset is not None:
        runs = runs[runs["dataset"] == resolve_dataset_name(store.schema, dataset)]
    return plot_scores(compute_sweep_scores(store, runs), ax)


def plot_store(
    store: Store,
    dataset: Any,
    swept: Mapping[str, Any],
    figure: Figure | None = None,
    scale: str = "linear",
) -> Figure:
    """Draw up to `MAX_FIGURE_ROWS` datasets, one a row, on `figure` or a new pyplot figure."""
    schema, runs = store.schema, store.read_runs(RANKING_SCALARS)
    if dataset is not None:
        runs = runs[runs["dataset"] == resolve_dataset_name(schema, dataset)]
    matching_runs = filter_runs(schema, runs, swept)
    plotted = select_runs_to_plot(matching_runs).sort_values("dataset", kind="stable")
    if len(plotted) > MAX_FIGURE_ROWS:
        warnings.warn(
            f"Only {MAX_FIGURE_ROWS} of {len(plotted):,} best runs are drawn. Name a dataset, "
            "or see them all with `fieldfit report`.",
            DataWarning,
            stacklevel=3,
        )
    if plotted.empty or not (plotted["kept"].any() or len(runs) > runs["dataset"].nunique()):
        store.read_density(int(matching_runs.index[0]))  # raises with the cause
        raise InputError("No run has finished yet. `fieldfit status` shows how far they are.")
    rows = [
        _build_row(store, runs, run_number, is_kept, scale)
        for run_number, is_kept in plotted["kept"][:MAX_FIGURE_ROWS].items()
    ]
    return _arrange_rows(rows, figure)


def save_store_plot(
    store: Store, path: Path, dataset: Any, swept: Mapping[str, Any], scale: str
) -> None:
    """Write `plot_store` to a file, with no window and no display needed."""
    if (file_format := path.suffix.lower()[1:] or "png") not in FORMATS:
        raise InputError(f"Cannot draw a {path.suffix} file. End it in .{', .'.join(FORMATS)}.")
    figure = plot_store(store, dataset, swept, Figure(), scale)
    with open_output_file(path) as file:
        figure.savefig(file, format=file_format, dpi=DPI)


FigureRow = tuple[str, xr.Dataset | None, xr.Dataset | None]
"""A title, the plot data of the density, and the scores of the sweep."""


def _build_row(
    store: Store, runs: "pd.DataFrame", run_number: Any, is_kept: bool, scale: str
) -> FigureRow:
    dataset_runs = runs[runs["dataset"] == runs["dataset"][run_number]]
    title = describe_run(store.schema, store.get_run_index(run_number))
    title += " (did not converge)" * (runs["status"][run_number] == "unconverged")
    plot_data = build_run_plot_data(store, run_number, scale) if is_kept else None
    return (
        title,
        plot_data,
        compute_sweep_scores(store, dataset_runs) if len(dataset_runs) > 1 else None,
    )


def _arrange_rows(rows: list[FigureRow], figure: Figure | None) -> Figure:
    sizes = [get_figure_size(plot_data) for _, plot_data, _ in rows if plot_data is not None]
    has_scores = any(scores is not None for *_, scores in rows)
    widths = [max(width for width, _ in sizes)] if sizes else []
    widths += [SCORE_FIGURE_SIZE[0]] * has_scores
    height = max((height for _, height in sizes), default=SCORE_FIGURE_SIZE[1]) + 0.25
    column_count = 2 if len(rows) > 1 and sum(widths) < 6 else 1
    size = column_count * sum(widths), height * -(-len(rows) // column_count)
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure()
    figure.set(size_inches=size, layout_engine="constrained")
    subfigures = figure.subfigures(-(-len(rows) // column_count), column_count, squeeze=False)
    for subfigure, (title, plot_data, scores) in zip(subfigures.flat, rows, strict=False):
        panels = subfigure.subfigures(1, len(widths), width_ratios=widths, squeeze=False)[0]
        if plot_data is not None:
            plot_density(plot_data, panels[0].add_subplot())
        if scores is not None:
            plot_scores(scores, panels[-1].add_subplot())
        set_title(subfigure, title)
    return figure


def _read_band(store: Store, run_number: int, density: "Density") -> BandFunction | None:
    """Return the band that the sweep tabulated, linear between the store's cells."""
    from scipy.interpolate import RegularGridInterpolator

    view = store.schema.get_view(density.x, density.y)
    assert view
    axes = [store.schema.axes[dim].to_grid_axis() for dim in view.dims]
    lower, upper = (store.read_table(run_number, view, role) for role in ("lower", "upper"))
    if lower is None or upper is None:
        return None
    tables = np.stack([lower, upper], axis=-1)
    for value in density.distribution.atom_values:
        tables[..., np.searchsorted(axes[-1].edges[1:-1], value, "right"), :] = np.nan
    grids = [axis.centres for axis in axes]

    def interpolate_band(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        *x, y = columns
        clipped_x = [values.clip(grid[0], grid[-1]) for values, grid in zip(x, grids, strict=False)]
        limits = RegularGridInterpolator(grids, tables, bounds_error=False)((*clipped_x, y))
        return limits[:, 0], limits[:, 1]

    return interpolate_band
