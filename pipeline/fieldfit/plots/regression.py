"""Figures of a regression: relevance with the main effects, or the pdf at given rows."""

import numpy as np
import xarray as xr
from matplotlib import dates
from matplotlib.axes import Axes

from fieldfit.plots.style import BLUE, COLORS, format_label, split_axes

MAX_BAR_COUNT = 12
LABEL_LENGTH = 18


def is_regression_data(plot_data: xr.Dataset) -> bool:
    """Return whether `plots.data.regression` built `plot_data`."""
    return "relevance" in plot_data or "curves" in plot_data


def get_regression_size(plot_data: xr.Dataset) -> tuple[float, float]:
    """Return the width and height in inches that suit `plot_data`."""
    return (
        (3.0 * (1 + len(_list_effects(plot_data))), 3.4) if "relevance" in plot_data else (5.6, 3.7)
    )


def draw_regression(plot_data: xr.Dataset, ax: Axes) -> None:
    """Draw `plot_data` in the area of `ax`."""
    if "curves" in plot_data:
        _draw_curves(plot_data, ax)
        return
    effects = _list_effects(plot_data)
    first, *panels = split_axes(ax, 1, 1 + len(effects))
    relevance = plot_data["relevance"][:MAX_BAR_COUNT]
    first.barh(np.arange(len(relevance)), relevance.values, color=BLUE)
    names = [format_label(name, LABEL_LENGTH) for name in relevance["column"].values]
    first.set_yticks(np.arange(len(names)), names)
    first.invert_yaxis()
    first.set(xlabel="nats lost if shuffled", title="Relevance")
    for panel, effect in zip(panels, effects, strict=True):
        panel.sharey(panels[0])
        panel.tick_params(labelleft=panel is panels[0])
        _draw_effect(effect, panel, plot_data.attrs["is_categorical"])
    y = format_label(plot_data.attrs["y"])
    panels[0].set_ylabel(f"probability of {y}" if plot_data.attrs["is_categorical"] else y)
    panels[0].set_title("Averaged over the other columns")
    panels[-1].legend(*panels[-1].get_legend_handles_labels())


def _list_effects(plot_data: xr.Dataset) -> list[xr.DataArray]:
    return [array for name, array in plot_data.items() if str(name).startswith("effect")]


def _draw_effect(effect: xr.DataArray, ax: Axes, is_categorical: bool) -> None:
    coordinate = effect[effect.dims[0]]
    x, has_levels = _set_x_axis(ax, coordinate.values), coordinate.dtype.kind == "U"
    ax.set_xlabel(format_label(coordinate.attrs["long_name"]))
    line_style = "o" if has_levels else "-"
    if is_categorical:
        for color, label, values in zip(
            COLORS, effect["series"].values, effect.values.T, strict=False
        ):
            # Matplotlib leaves out a label that starts with an underscore.
            ax.plot(
                x, values, line_style, color=color, label=f" {format_label(label, LABEL_LENGTH)}"
            )
        return
    lowest, lower, median, upper, highest = effect.values.T
    for low, high, alpha, label in ((lowest, highest, 0.18, "90%"), (lower, upper, 0.35, "50%")):
        if has_levels:
            ax.vlines(x, low, high, BLUE, linewidth=9, alpha=alpha, label=label)
        else:
            ax.fill_between(x, low, high, color=BLUE, alpha=alpha, linewidth=0, label=label)
    ax.plot(x, median, line_style, color=BLUE, label="median")


def _draw_curves(plot_data: xr.Dataset, ax: Axes) -> None:
    y, is_discrete = _set_x_axis(ax, plot_data["y"].values), plot_data.attrs["is_discrete"]
    for row, curve in enumerate(plot_data["curves"].values):
        color = COLORS[row % len(COLORS)]
        ax.plot(y, curve, "o" if is_discrete else "-", color=color, label=f"row {row + 1}")
        if "lower" in plot_data:
            ends = plot_data["lower"].values[row], plot_data["upper"].values[row]
            draw_band = ax.vlines if is_discrete else ax.fill_between
            draw_band(y, *ends, color=color, alpha=0.25, label="" if row else "90% band")
    ax.set(xlabel=format_label(plot_data.attrs["y"]), ylim=(0, None))
    ax.set_ylabel("probability" if is_discrete else "density")
    if plot_data.sizes["row"] > 1 or "lower" in plot_data:
        ax.legend()


def _set_x_axis(ax: Axes, values: np.ndarray) -> np.ndarray:
    """Set the ticks for labels or dates, and return the positions of `values`."""
    if values.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=5))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    if values.dtype.kind != "U":
        return values
    labels = [format_label(value, LABEL_LENGTH) for value in values]
    ax.set_xticks(np.arange(len(values)), labels, rotation=40, ha="right", rotation_mode="anchor")
    ax.set_xlim(-0.5, len(values) - 0.5)
    return np.arange(len(values))
