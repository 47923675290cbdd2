"""Maps of a density of one y over two x."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import PercentFormatter

from fieldfit.plots.style import (
    add_colorbar,
    format_coordinate,
    format_label,
    format_ticks,
    label_axis,
    to_plot_numbers,
)

MIN_SUPPORT = 0.25
"""Where `support` is below this, a map is left blank and a heat map is pale."""
COLOR_RANGE_LEVELS = [0.01, 0.98]
"""The colour scale spans these quantiles of the maps, so that a few cells cannot stretch it."""


@dataclass(frozen=True)
class MapLayer:
    """One quantity over the two x, with its colour scale."""

    title: str
    values: np.ma.MaskedArray
    colors: str
    norm: Normalize
    is_share: bool = False


def build_map_layers(plot_data: xr.Dataset) -> list[MapLayer]:
    """Return the median and outer quantiles of y, or its circular mean, and then its atoms."""
    y, is_blank = plot_data["y0"], plot_data["support"].values < MIN_SUPPORT
    name = format_label(y.long_name)

    def mask_blank(values: xr.DataArray) -> np.ma.MaskedArray:
        return np.ma.masked_array(to_plot_numbers(values), is_blank)

    if "mean" in plot_data:
        norm = Normalize(*to_plot_numbers(y)[[0, -1]])
        layers = [
            MapLayer(f"circular mean of {name}", mask_blank(plot_data["mean"]), "twilight", norm)
        ]
    else:
        titles = {0.5: "median", 0.1: "10% quantile", 0.9: "90% quantile"}
        maps = {
            title: mask_blank(plot_data["quantiles"].sel(level=p)) for p, title in titles.items()
        }
        ends = np.quantile(np.ma.stack(list(maps.values())).compressed(), COLOR_RANGE_LEVELS)
        norm = (LogNorm if y.scale == "log" else Normalize)(
            *ends.clip(*to_plot_numbers(y)[[0, -1]])
        )
        layers = [MapLayer(f"{title} of {name}", v, "viridis", norm) for title, v in maps.items()]
    if plot_data.sizes["atom"]:
        atoms = " or ".join(map(format_coordinate, plot_data["atom"].values))
        title = f"probability of exactly {atoms}"
        shares = mask_blank(plot_data["shares"].sum("atom"))
        layers.append(MapLayer(title, shares, "magma_r", Normalize(0, shares.max()), True))
    return layers


def draw_map(plot_data: xr.Dataset, layer: MapLayer, ax: Axes) -> None:
    """Draw `layer` with a colour bar."""
    horizontal, vertical = to_plot_numbers(plot_data["x0"]), to_plot_numbers(plot_data["x1"])
    mesh = ax.pcolormesh(
        horizontal, vertical, layer.values.T, cmap=layer.colors, norm=layer.norm, rasterized=True
    )
    scale = add_colorbar(ax, mesh, "", layer.values.max() > layer.norm.vmax).ax.yaxis
    if layer.is_share:
        scale.set_major_formatter(PercentFormatter(1))
    else:
        format_ticks(scale, plot_data["y0"])
    ax.set_title(layer.title)
    label_axis(ax, "x", plot_data["x0"])
    label_axis(ax, "y", plot_data["x1"])
