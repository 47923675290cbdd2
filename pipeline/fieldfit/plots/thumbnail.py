"""Plot data as a small image without axes, fast enough to render thousands."""

from io import BytesIO

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.image import imsave

from fieldfit.plots.density import build_density_norm, is_map
from fieldfit.plots.maps import build_map_layers
from fieldfit.plots.panels import get_image_dims, has_top_origin
from fieldfit.plots.style import DENSITY_COLORMAP, format_coordinate

HEIGHT = 48
"""The height of a curve's image, in pixels."""


def render_thumbnail(plot_data: xr.Dataset) -> tuple[bytes, list[str]]:
    """Return a PNG of the curve, the heat map or the first map, and the lines of its caption."""
    notes, arrows = [], "→↑"
    if is_map(plot_data):
        layer, dims = build_map_layers(plot_data)[0], ["x0", "x1"]
        pixels, notes = (
            colormaps[layer.colors](layer.norm(layer.values), bytes=True),
            [layer.title.replace(r"\$", "$")],
        )
    elif "density" in plot_data or "y1" in plot_data.coords:
        table = (
            plot_data["density"] if "density" in plot_data else plot_data["slices"].mean("slice")
        )
        if plot_data.is_image:
            table = table.transpose(*get_image_dims(plot_data))
            arrows = "→↓" if has_top_origin(plot_data) else arrows
        norm = build_density_norm(
            table.values if "density" in plot_data else table.values.reshape(1, -1)
        )
        pixels, dims = DENSITY_COLORMAP(norm(table.values), bytes=True), list(map(str, table.dims))
    else:
        curve, dims = plot_data["slices"].values[0], ["y0"]
        coverage = (curve[:, None] / (curve.max() or 1) * HEIGHT - np.arange(HEIGHT)).clip(0, 1)
        pixels = DENSITY_COLORMAP(0.75 * coverage, bytes=True)
    for arrow, dim in zip(arrows, dims, strict=False):
        axis = plot_data[dim]
        ends = " to ".join(format_coordinate(end, 3) for end in axis.values[[0, -1]])
        notes.append(f"{arrow} {axis.long_name}, {ends}{' (log)' * (axis.scale == 'log')}")
    if plot_data.sizes["atom"]:
        notes.append(
            f"and a point mass at {' and '.join(map(format_coordinate, plot_data['atom'].values))}"
        )
    file = BytesIO()
    imsave(file, pixels.swapaxes(0, 1), format="png", origin="upper" if "↓" in arrows else "lower")
    return file.getvalue(), notes
