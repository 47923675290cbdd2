"""The histogram of a calibration check."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fieldfit.plots.style import BLACK, BLUE, GREY, RED, get_root_figure, styled_axes


def plot_calibration(heights: xr.DataArray, ax: Axes | None = None) -> Figure:
    """Draw even bins of [0, 1]. The attributes are `long_name`, `verdict`, and the ends `band`."""
    (low, high), values = heights.attrs["band"], heights.values
    with styled_axes(ax, (5.0, 3.3)) as ax:
        ax.axhspan(low, high, color=GREY, linewidth=0, label="range for a correct fit")
        colors = np.where((values < low) | (values > high), RED, BLUE)
        width = 1 / len(values)
        ax.bar(
            (np.arange(len(values)) + 0.5) * width, values, 0.86 * width, color=colors, alpha=0.8
        )
        ax.axhline(1, color=BLACK, linewidth=0.8, linestyle="--")
        ax.set(xlim=(0, 1), ylim=(0, 1.25 * max(high, values.max())))
        ax.set_title(heights.attrs["verdict"].capitalize())
        ax.set_xlabel(f"{heights.attrs['long_name']} of a held-out row")
        ax.set_ylabel("rows, relative to those expected")
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(loc="upper center")
    return get_root_figure(ax)
