"""Figures of −ln p relative to the mode, from plot data that has the attribute `limit`."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fieldfit.plots.panels import (
    create_panels,
    draw_dots,
    draw_map_of_y,
    format_slice_name,
    get_panel_grid,
)
from fieldfit.plots.style import (
    BLACK,
    BLUE,
    COLORS,
    add_colorbar,
    add_legend_above,
    label_axis,
    split_axes,
    to_plot_numbers,
)

LABEL = "−ln p, relative to the mode"
MAX_CONTOUR_COUNT = 12
UNCERTAINTY_RANGE_LEVEL = 0.98
"""The colour scale of the uncertainty ends at this quantile, so the fringe cannot take it."""


def get_log_figure_size(plot_data: xr.Dataset) -> tuple[float, float]:
    """Return the width and height in inches that suit `plot_data`."""
    if "y1" not in plot_data.coords:
        return (10.0, 3.7) if "density" in plot_data and "slices" in plot_data else (5.6, 3.7)
    rows, columns = _get_surface_grid(plot_data)
    return (5.2 * columns, 4.2) if plot_data.sizes["slice"] == 1 else (3.6 * columns, 2.8 * rows)


def draw_log_scale(plot_data: xr.Dataset, ax: Axes) -> None:
    """Draw curves, a heat map, or surfaces. Values above `limit` are left blank."""
    if "y1" in plot_data.coords:
        _draw_surfaces(plot_data, ax)
    elif "density" not in plot_data:
        _draw_curves(plot_data, ax)
    elif "slices" not in plot_data:
        _draw_conditional(plot_data, ax)
    else:
        left, right = split_axes(ax, 1, 2, width_ratios=(1.25, 1))
        _draw_conditional(plot_data, left)
        _draw_curves(plot_data, right)


def _draw_curves(plot_data: xr.Dataset, ax: Axes) -> None:
    y, handles = plot_data["y0"].values, dict[str, object]()
    for index, values in enumerate(plot_data["slices"].values):
        color, line_style = COLORS[index % len(COLORS)], "-" if index < len(COLORS) else "--"
        name = format_slice_name(plot_data, index) or "fit"
        (handles[name],) = ax.plot(y, values, line_style, color=color, linewidth=1.6)
        if "lower" in plot_data:
            lower, upper = plot_data["lower"].values[index], plot_data["upper"].values[index]
            ax.fill_between(y, lower, upper, color=color, alpha=0.22, linewidth=0)
    if "lower" in plot_data:
        handles["90% band"] = Patch(color=BLUE if len(handles) == 1 else BLACK, alpha=0.22, lw=0)
    label_axis(ax, "x", plot_data["y0"])
    top = min(plot_data.limit, max(1, 1.1 * float(plot_data["slices"].max())))
    ax.set(ylabel=LABEL, ylim=(-0.05 * top, top))
    ax.spines[["top", "right"]].set_visible(False)
    add_legend_above(ax, handles)


def _draw_conditional(plot_data: xr.Dataset, ax: Axes) -> None:
    x, y = to_plot_numbers(plot_data["x0"]), to_plot_numbers(plot_data["y0"])
    values = np.ma.masked_greater(
        plot_data["density"].transpose("y0", "x0").values, plot_data.limit
    )
    mesh = ax.pcolormesh(x, y, values, cmap="viridis", vmin=0, rasterized=True)
    add_colorbar(ax, mesh, "−ln p, relative to the mode at each x")
    draw_dots(plot_data, ax, "x0", "y0")
    label_axis(ax, "x", plot_data["x0"])
    label_axis(ax, "y", plot_data["y0"])


def _get_surface_grid(plot_data: xr.Dataset) -> tuple[int, int]:
    """Return the rows and columns of panels. An uncertainty map is to the right of its surface."""
    count = plot_data.sizes["slice"]
    if "uncertainty" not in plot_data:
        return get_panel_grid(count)
    pair_count = min(count, 2)
    return -(-count // pair_count), 2 * pair_count


def _draw_surfaces(plot_data: xr.Dataset, ax: Axes) -> None:
    count, has_uncertainty = plot_data.sizes["slice"], "uncertainty" in plot_data
    panels = iter(create_panels(ax, count * (1 + has_uncertainty), _get_surface_grid(plot_data)))
    for index in range(count):
        surface, panel = plot_data.isel(slice=index), next(panels)
        values = np.ma.masked_greater(surface["slices"].transpose("y0", "y1").values, surface.limit)
        levels = MaxNLocator(MAX_CONTOUR_COUNT).tick_values(0, values.max())[1:]
        mesh = draw_map_of_y(surface, values, panel, "viridis", Normalize(0, values.max()), levels)
        add_colorbar(panel, mesh, LABEL)
        draw_dots(surface, panel, "y0", "y1")
        panel.set_title(format_slice_name(plot_data, index))
        if has_uncertainty:
            deviations = np.ma.masked_array(surface["uncertainty"].values, values.mask)
            top = float(np.nanquantile(deviations.compressed(), UNCERTAINTY_RANGE_LEVEL))
            panel = next(panels)
            mesh = draw_map_of_y(surface, deviations, panel, "magma_r", Normalize(0, top))
            add_colorbar(panel, mesh, "standard deviation of ln p", deviations.max() > top)
