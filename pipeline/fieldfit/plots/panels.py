"""Parts that the figures of a density share: grids of panels, maps over two y, and rows as dots."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize
from matplotlib.lines import Line2D

from fieldfit.plots.style import (
    BLACK,
    COLORS,
    format_coordinate,
    format_label,
    format_ticks,
    label_axis,
    split_axes,
    to_plot_numbers,
)

SIDE_STYLES = {
    0: ("recorded", BLACK, "o"),
    -1: ("below limit", COLORS[2], "v"),
    1: ("above limit", COLORS[3], "^"),
}
"""The name, colour and marker of observed and of censored rows."""
MAX_ASPECT_RATIO = 4
"""An image has square pixels unless its sides differ by more than this factor."""


def get_panel_grid(count: int) -> tuple[int, int]:
    """Return the rows and columns for `count` panels."""
    columns = 2 if count == 4 else min(count, 3)
    return math.ceil(count / columns), columns


def create_panels(ax: Axes, count: int, grid: tuple[int, int] | None = None) -> list[Axes]:
    """Divide `ax` into `count` panels, on a `grid` of rows and columns."""
    panels = split_axes(ax, *(grid or get_panel_grid(count)))
    for unused in panels[count:]:
        unused.remove()
    return panels[:count]


def format_slice_name(plot_data: xr.Dataset, index: int, separator: str = ", ") -> str:
    """Return the values of x in the slice `index`, or "" if there is no x."""
    return separator.join(
        f"{format_label(plot_data[x].long_name)} = "
        f"{format_coordinate(plot_data[f'slice_{x}'].values[index])}"
        for x in ("x0", "x1")
        if x in plot_data.coords
    )


def draw_dots(plot_data: xr.Dataset, ax: Axes, horizontal: str, vertical: str) -> dict[str, Artist]:
    """Draw the rows of `plot_data`, if it has any, by the dimensions of the two axes.

    Returns the legend's entries, which only rows with a `row_side` need.
    """
    if "row" not in plot_data.dims:
        return {}
    if plot_data.is_image:
        horizontal, vertical = get_image_dims(plot_data)
    size = float(np.clip(90 / np.sqrt(plot_data.sizes["row"] + 1), 1, 8))
    x, y = plot_data[f"row_{horizontal}"].values, plot_data[f"row_{vertical}"].values
    if "row_side" not in plot_data:
        ax.scatter(x, y, size, BLACK, alpha=0.55, linewidths=0, rasterized=True)
        return {}
    handles: dict[str, Artist] = {}
    for side, (name, color, marker) in SIDE_STYLES.items():
        if (is_shown := plot_data["row_side"].values == side).any():
            style: dict[str, Any] = {"marker": marker, "alpha": 0.6, "linewidths": 0}
            area = size * (2.5 if side else 1)  # a small triangle would look like a dot
            ax.scatter(x[is_shown], y[is_shown], area, color, rasterized=True, **style)
            handles[name] = Line2D([], [], marker=marker, ms=3, linestyle="", color=color)
    return handles


def draw_map_of_y(
    plot_data: xr.Dataset,
    values: np.ndarray,
    ax: Axes,
    colors: Colormap | str,
    norm: Normalize,
    levels: Any = (),
) -> ScalarMappable:
    """Draw `values` of shape (y0, y1) in colour, with contour lines at `levels` unless an image."""
    if plot_data.is_image:
        return _draw_image(plot_data, values, ax, colors, norm)
    horizontal, vertical = to_plot_numbers(plot_data["y0"]), to_plot_numbers(plot_data["y1"])
    mesh = ax.pcolormesh(horizontal, vertical, values.T, cmap=colors, norm=norm, rasterized=True)
    if len(levels):
        ax.contour(horizontal, vertical, values.T, levels, colors="white", linewidths=0.4)
    label_axis(ax, "x", plot_data["y0"])
    label_axis(ax, "y", plot_data["y1"])
    return mesh


def get_image_dims(plot_data: xr.Dataset) -> tuple[str, str]:
    """Return the horizontal and the vertical dimension: the first y is an array's rows."""
    names = [str(plot_data[dim].long_name).lower() for dim in ("y0", "y1")]
    return ("y0", "y1") if names == ["x", "y"] else ("y1", "y0")


def has_top_origin(plot_data: xr.Dataset) -> bool:
    """Return whether the image's vertical axis is an array's row index, which runs downwards."""
    first, second = to_plot_numbers(plot_data["y0"])[:2]
    is_index = np.isclose(first - (second - first) / 2, -0.5)
    return bool(get_image_dims(plot_data)[1] == "y0" and is_index)


def _draw_image(
    plot_data: xr.Dataset, values: np.ndarray, ax: Axes, colors: Colormap | str, norm: Normalize
) -> ScalarMappable:
    """Draw pixels as `imshow` does. Row 0 is at the top, unless the rows have other coordinates."""
    dims, limits = get_image_dims(plot_data), []
    for dim, axis in zip(dims, (ax.xaxis, ax.yaxis), strict=True):
        centres = to_plot_numbers(plot_data[dim])
        half_step = (centres[1] - centres[0]) / 2
        limits += [centres[0] - half_step, centres[-1] + half_step]
        axis.set_label_text(format_label(plot_data[dim].long_name))
        format_ticks(axis, plot_data[dim])
    left, right, bottom, top = limits
    is_square = 1 / MAX_ASPECT_RATIO <= (right - left) / (top - bottom) <= MAX_ASPECT_RATIO
    image = ax.imshow(
        values if dims[0] == "y1" else values.T,
        colors,
        norm,
        aspect="equal" if is_square else "auto",
        origin="lower",
        extent=(left, right, bottom, top),
    )
    if has_top_origin(plot_data):
        ax.invert_yaxis()
    return image
