"""Figures of a density, drawn from its *plot data*, which `plots.data` builds.

Plot data is a Dataset on the coordinates `x0`, `x1`, `y0` and `y1`, as far as there are such
columns. Each has the attributes `long_name`, `scale`, `periodic` and `discrete`. The coordinate
`atom` holds the values of the point masses, and may be empty. The variables may be:

    slices (slice, y...)      the density at a few x, given in `slice_x0` and `slice_x1`, with
                              `lower` and `upper` if it has a band
    contours (slice, mass)    for two y, the height above which each `mass` lies
    histogram (bin), edge     the rows under a single curve
    density (x0, y0)          a whole conditional density
    quantiles (x..., level)   or `mean`, for a periodic y
    support (x...)            1 among the rows, 0 far from them
    shares (x..., atom)       the probabilities of the atoms; `slice_shares` in the slices
    row_x0, row_y0, ...       rows to draw as dots; `row_side` is −1 or 1 where one is a limit
    limit_histograms          (side, bin): the rows below, and above, a limit
    recorded (y...)           the counts of an image, or a single curve after the errors' blur

The attribute `is_image` says that the y are pixel centres, and `is_smoothed` that heaps are
smoothed away. With the attribute `limit`, densities are −ln p: see `plots.log_scale`.
"""

from string import ascii_uppercase

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import PercentFormatter

from fieldfit.plots.log_scale import draw_log_scale, get_log_figure_size
from fieldfit.plots.maps import MIN_SUPPORT, build_map_layers, draw_map
from fieldfit.plots.panels import (
    SIDE_STYLES,
    create_panels,
    draw_dots,
    draw_map_of_y,
    format_slice_name,
    get_panel_grid,
)
from fieldfit.plots.regression import draw_regression, get_regression_size, is_regression_data
from fieldfit.plots.style import (
    BLACK,
    BLUE,
    COLORS,
    DENSITY_COLORMAP,
    GREY,
    RED,
    add_colorbar,
    add_legend_above,
    format_coordinate,
    get_root_figure,
    label_axis,
    split_axes,
    styled_axes,
    to_plot_numbers,
)

TEXT_OUTLINE = [withStroke(linewidth=2.4, foreground="white", alpha=0.8)]
COLOR_GAMMA = 0.6
"""The exponent of the colour scale. Below 1, it keeps faint tails visible."""
MAX_LIMIT_RATIO = 1.6
"""Bars of censored rows are cut off at this multiple of the curve's peak."""
MAX_PEAK_RATIO = 3
"""The colour scale ends at this multiple of the median peak, so one narrow peak cannot take it."""


def get_figure_size(plot_data: xr.Dataset) -> tuple[float, float]:
    """Return the width and height in inches that suit `plot_data`."""
    if is_regression_data(plot_data):
        return get_regression_size(plot_data)
    if "limit" in plot_data.attrs:
        return get_log_figure_size(plot_data)
    if plot_data.is_image and "recorded" in plot_data:
        return 9.4, 4.0
    if "y1" in plot_data.coords:
        rows, columns = get_panel_grid(plot_data.sizes["slice"])
        return (5.0, 4.2) if columns == 1 else (0.6 + 2.5 * columns, 0.7 + 2.2 * rows)
    if is_map(plot_data):
        rows, columns = get_panel_grid(len(build_map_layers(plot_data)) + 1)
        return 4.2 * columns, 3.3 * rows
    return (9.4, 3.7) if "density" in plot_data and "slices" in plot_data else (5.6, 3.7)


def plot_density(plot_data: xr.Dataset, ax: Axes | None = None) -> Figure:
    """Draw `plot_data`. If it needs several panels, they divide the area of `ax`."""
    # The constrained layout lets the labels of axes with a fixed aspect leave the figure.
    layout = "compressed" if plot_data.attrs.get("is_image") else "constrained"
    with styled_axes(ax, get_figure_size(plot_data), layout) as ax:
        if is_regression_data(plot_data):
            draw_regression(plot_data, ax)
        elif "limit" in plot_data.attrs:
            draw_log_scale(plot_data, ax)
        elif plot_data.is_image:
            _draw_image(plot_data.isel(slice=0), ax)
        elif "y1" in plot_data.coords:
            _draw_panels(plot_data, ax)
        elif is_map(plot_data):
            _draw_maps(plot_data, ax)
        elif "density" not in plot_data:
            _draw_curves(plot_data, ax)
        elif "slices" not in plot_data:
            _draw_conditional(plot_data, ax)
        else:
            left, right = split_axes(ax, 1, 2, width_ratios=(1.25, 1))
            _draw_conditional(plot_data, left)
            _draw_curves(plot_data, right)
            for index, x in enumerate(plot_data["slice_x0"].values):
                left.axvline(x, color=COLORS[index], linewidth=1, linestyle=":")
    return get_root_figure(ax)


def is_map(plot_data: xr.Dataset) -> bool:
    """Return whether `plot_data` summarises one y over two x."""
    return "support" in plot_data and "x1" in plot_data.coords


def build_density_norm(values: np.ndarray) -> PowerNorm:
    """Return a colour scale on which neither a narrow peak nor a faint tail is lost."""
    peaks = values.max(axis=-1)
    return PowerNorm(COLOR_GAMMA, 0, min(peaks.max(), MAX_PEAK_RATIO * np.median(peaks)) or 1)


def _format_density_label(plot_data: xr.Dataset) -> str:
    y = plot_data["y0"]
    if y.discrete:
        return "probability"
    per = " per day" if y.dtype.kind == "M" else " per decade" if y.scale == "log" else ""
    return f"probability density{per}" + (", smoothed" if plot_data.is_smoothed else "")


def _draw_curves(plot_data: xr.Dataset, ax: Axes, use_letters: bool = False) -> None:
    y, slices, handles = (
        plot_data["y0"].values,
        plot_data["slices"].values,
        list[tuple[object, str]](),
    )
    if "histogram" in plot_data:
        handles += _draw_histograms(plot_data, ax)
    for index, values in enumerate(slices):
        color, line_style = COLORS[index % len(COLORS)], "-" if index < len(COLORS) else "--"
        (line,) = ax.plot(y, values, line_style, color=color, linewidth=1.6)
        name = (
            f"at {ascii_uppercase[index]}" if use_letters else format_slice_name(plot_data, index)
        )
        handles.append(
            (line, name or ("fit, smoothed over heaps" if plot_data.is_smoothed else "fit"))
        )
        if "lower" in plot_data:
            lower, upper = plot_data["lower"].values[index], plot_data["upper"].values[index]
            is_known = np.isfinite(lower)
            ax.fill_between(
                y[is_known], lower[is_known], upper[is_known], color=color, alpha=0.22, lw=0
            )
    if "recorded" in plot_data:
        (line,) = ax.plot(y, plot_data["recorded"].values, "--", color=BLACK, linewidth=1)
        handles.append((line, "fit with the errors"))
    if "lower" in plot_data:
        handles.append(
            (Patch(color=BLUE if len(slices) == 1 else BLACK, alpha=0.22, lw=0), "90% band")
        )
    label_axis(ax, "x", plot_data["y0"])
    ax.set_ylabel(_format_density_label(plot_data))
    ax.set_ylim(0, None)
    if "limit_histograms" in plot_data:  # a limit that many rows share must not flatten the curve
        ax.set_ylim(0, min(ax.get_ylim()[1], MAX_LIMIT_RATIO * np.nanmax(slices)))
    ax.spines[["top", "right"]].set_visible(False)
    if plot_data.sizes["atom"]:
        handles.append(_draw_stems(plot_data, ax))
    add_legend_above(ax, {name: handle for handle, name in handles})


def _draw_histograms(plot_data: xr.Dataset, ax: Axes) -> list[tuple[object, str]]:
    """Draw the observed rows, and on top of them the censored ones at their limits."""
    edges, top = to_plot_numbers(plot_data["edge"]), plot_data["histogram"].values
    is_indirect = "recorded" in plot_data or "limit_histograms" in plot_data
    observed = ax.stairs(top, edges, fill=True, color=GREY)
    handles: list[tuple[object, str]] = [(observed, "recorded" if is_indirect else "rows")]
    limits = plot_data["limit_histograms"].values if "limit_histograms" in plot_data else ()
    for side, heights in zip((-1, 1), limits, strict=False):
        if heights.any():
            (name, color, _), baseline, top = SIDE_STYLES[side], top, top + heights
            patch = ax.stairs(top, edges, baseline=baseline, fill=True, color=color, alpha=0.35)
            handles.append((patch, name))
    return handles


def _draw_stems(plot_data: xr.Dataset, ax: Axes) -> tuple[object, str]:
    """Draw the atoms against a second y axis, since they are probabilities and not densities."""
    shares, values = plot_data["slice_shares"].values, plot_data["atom"].values
    height_per_share = 0.9 * ax.get_ylim()[1] / shares.max()
    share_axis = ax.secondary_yaxis(
        "right", functions=(lambda h: h / height_per_share, lambda p: p * height_per_share)
    )
    share_axis.set_ylabel("probability of a point mass")
    share_axis.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    heights = shares * height_per_share
    positions = np.maximum(values, plot_data["y0"].values[0])  # a logarithmic axis has no 0
    for index in np.argsort(-heights.max(axis=1)):
        color = COLORS[index % len(COLORS)] if len(shares) > 1 else RED
        ax.vlines(positions, 0, heights[index], color, linewidth=1.6, clip_on=False, zorder=4)
        ax.plot(positions, heights[index], "o", ms=5, color=color, clip_on=False, zorder=4)
    handle = Line2D([], [], marker="o", ms=5, linestyle="", color=BLACK if len(shares) > 1 else RED)
    return handle, f"exactly {' or '.join(map(format_coordinate, values))}"


def _draw_conditional(plot_data: xr.Dataset, ax: Axes) -> None:
    x, y, values = plot_data["x0"].values, plot_data["y0"].values, plot_data["density"].values
    norm = build_density_norm(values)
    mesh = ax.pcolormesh(
        to_plot_numbers(x),
        to_plot_numbers(y),
        values.T,
        cmap=DENSITY_COLORMAP,
        norm=norm,
        rasterized=True,
    )
    add_colorbar(ax, mesh, _format_density_label(plot_data), norm.vmax < values.max())
    handles = draw_dots(plot_data, ax, "x0", "y0")
    if "quantiles" in plot_data:
        styles = {
            0.5: ("median", "-", 1.5),
            0.25: ("25%, 75%", "--", 0.9),
            0.05: ("5%, 95%", ":", 1),
        }
        for level, curve in zip(
            plot_data["level"].values, plot_data["quantiles"].values.T, strict=True
        ):
            name, line_style, width = styles[round(min(level, 1 - level), 2)]
            (handles[name],) = ax.plot(x, curve, line_style, color=RED, linewidth=width)
    else:
        mean = to_plot_numbers(plot_data["mean"])
        is_wrapped = abs(np.diff(mean, prepend=mean[0])) > np.ptp(to_plot_numbers(y)) / 2
        (handles["circular mean"],) = ax.plot(x, np.where(is_wrapped, np.nan, mean), color=RED)
    if (sparseness := 1 - plot_data["support"].values / 2 / MIN_SUPPORT).max() > 0:
        overlay_colors = np.stack(np.broadcast_arrays(1, 1, 1, 0.6 * sparseness.clip(0)), axis=-1)
        overlay = ax.pcolormesh(
            to_plot_numbers(x), [0.25, 0.75], np.stack([overlay_colors, overlay_colors])
        )
        overlay.set(transform=ax.get_xaxis_transform(), zorder=2.2, rasterized=True)
    label_axis(ax, "x", plot_data["x0"])
    label_axis(ax, "y", plot_data["y0"])
    top = _draw_shares(plot_data, ax) if plot_data.sizes["atom"] else ax
    add_legend_above(top, dict(reversed(handles.items())))


def _draw_shares(plot_data: xr.Dataset, ax: Axes) -> Axes:
    """Draw the probability of each point mass, in a strip above the heat map."""
    strip = ax.inset_axes((0, 1.05, 1, 0.25), sharex=ax)
    atoms, x = plot_data["atom"].values, plot_data["x0"].values
    for index, (value, shares) in enumerate(zip(atoms, plot_data["shares"].values.T, strict=True)):
        color = [BLACK, *COLORS[2:]][index % 5]
        strip.plot(x, shares, color=color, linewidth=1.3)
        if len(atoms) > 1:
            label_index = len(x) * (index + 1) // (len(atoms) + 1)
            strip.text(
                x[label_index],
                shares[label_index],
                format_coordinate(value),
                color=color,
                path_effects=TEXT_OUTLINE,
                va="bottom",
            )
    strip.set_ylabel(
        f"exactly\n{format_coordinate(atoms[0])}" if len(atoms) == 1 else "point\nmasses"
    )
    strip.set_ylim(0, min(1, 1.3 * plot_data["shares"].values.max()))
    strip.yaxis.set_major_formatter(PercentFormatter(1))
    strip.tick_params(labelbottom=False)
    strip.xaxis.get_offset_text().set_visible(False)
    strip.spines[["top", "right"]].set_visible(False)
    return strip


def _draw_image(plot_data: xr.Dataset, ax: Axes) -> None:
    titles = {"recorded": "recorded", "slices": "inferred"}
    if "recorded" not in plot_data:
        titles = {"slices": ""}
    panels = split_axes(ax, 1, 2) if len(titles) > 1 else [ax]
    for panel, (name, title) in zip(panels, titles.items(), strict=True):
        values = plot_data[name].values
        image = draw_map_of_y(plot_data, values, panel, "viridis", Normalize(0, values.max()))
        add_colorbar(panel, image, "probability density")
        panel.set_title(title)


def _draw_maps(plot_data: xr.Dataset, ax: Axes) -> None:
    layers = build_map_layers(plot_data)
    *maps, last = create_panels(ax, len(layers) + 1)
    for panel, layer in zip(maps, layers, strict=True):
        draw_map(plot_data, layer, panel)
    draw_dots(plot_data, maps[0], "x0", "x1")
    positions = zip(plot_data["slice_x0"].values, plot_data["slice_x1"].values, strict=True)
    for letter, color, position in zip(ascii_uppercase, COLORS, positions, strict=False):
        box = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "edgecolor": color}
        maps[0].text(*position, letter, color=color, size=7.5, ha="center", va="center", bbox=box)
    _draw_curves(plot_data, last, use_letters=True)


def _draw_panels(plot_data: xr.Dataset, ax: Axes) -> None:
    count = plot_data.sizes["slice"]
    panels, columns = create_panels(ax, count), get_panel_grid(count)[1]
    for index, panel in enumerate(panels):
        _draw_contours(plot_data.isel(slice=index), panel)
        if name := format_slice_name(plot_data, index, "\n"):
            panel.set_title(name, size=8.5)
        if index + columns < count:
            panel.set_xlabel("")
            panel.tick_params(labelbottom=False)
        if index % columns:
            panel.set_ylabel("")
            panel.tick_params(labelleft=False)
    handles = [
        Patch(facecolor=c, edgecolor=BLUE, linewidth=0.4) for c in _get_contour_colors(plot_data)
    ][::-1]
    panels[columns - 1].legend(
        handles,
        [f"{mass:.0%}" for mass in plot_data["mass"].values],
        title="holds",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        handlelength=1.2,
    )


def _get_contour_colors(plot_data: xr.Dataset) -> np.ndarray:
    return np.asarray(DENSITY_COLORMAP(np.linspace(0.1, 0.85, plot_data.sizes["mass"])))


def _draw_contours(plot_data: xr.Dataset, ax: Axes) -> None:
    """Draw the smallest regions that hold each mass."""
    horizontal, vertical = to_plot_numbers(plot_data["y0"]), to_plot_numbers(plot_data["y1"])
    values, levels = plot_data["slices"].values, plot_data["contours"].values[::-1]
    levels = np.append(levels, 2 * max(levels[-1], values.max()))
    levels *= 1 + 1e-9 * np.arange(len(levels))  # contour levels must increase strictly
    ax.contourf(horizontal, vertical, values.T, levels, colors=_get_contour_colors(plot_data))
    ax.contour(horizontal, vertical, values.T, levels, colors=BLUE, linewidths=0.4)
    draw_dots(plot_data, ax, "y0", "y1")
    label_axis(ax, "x", plot_data["y0"])
    label_axis(ax, "y", plot_data["y1"])
