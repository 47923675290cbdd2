"""Figures of a sweep's scores.

*Scores* are a Dataset over the swept settings, whose coordinates have the attribute `long_name`:

    loss      how far a run's score is below the best one's, NaN if it is not done; has `long_name`
    error     the standard error of that, or NaN
    best      whether the run is the best of its comparison group
    failed    whether it failed; likewise `unconverged`
"""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fieldfit.plots.style import (
    BLACK,
    BLUE,
    RED,
    add_colorbar,
    add_legend_above,
    format_coordinate,
    format_label,
    get_root_figure,
    styled_axes,
)

SCORE_FIGURE_SIZE = (5.6, 3.7)
COLOR_RANGE_LEVEL = 0.85
MAX_TICKS = 9
MAX_ANNOTATED_SHAPE = (8, 12)
"""A heat map of at most these columns and rows is annotated with its values."""
MARKER_STYLES: dict[str, dict[str, Any]] = {
    "best": {"marker": "*", "s": 130, "c": "#f2b21d", "edgecolors": BLACK, "linewidths": 0.6},
    "failed": {"marker": "X", "s": 50, "c": RED, "edgecolors": "white", "linewidths": 0.5},
    "unconverged": {"marker": "o", "s": 30, "c": "white", "edgecolors": RED, "linewidths": 1.2},
}


def plot_scores(scores: xr.Dataset, ax: Axes | None = None) -> Figure:
    """Draw a curve for one setting, or a heat map for the two that matter most.

    Any further settings take their best values in each cell.
    """
    dims = [dim for dim in scores["loss"].dims if scores.sizes[dim] > 1] or [*scores.dims][:1]
    losses = scores["loss"].fillna(scores["loss"].max()).fillna(0)
    effects = {dim: float(losses.min([d for d in losses.dims if d != dim]).max()) for dim in dims}
    shown = sorted(dims, key=lambda dim: -effects[dim])[:2]
    shown.sort(key=lambda dim: (-scores.sizes[dim], dims.index(dim)))
    hidden = [dim for dim in scores["loss"].dims if dim not in shown]
    markers = {name: scores[name].any(hidden).transpose(*shown).values for name in MARKER_STYLES}
    with styled_axes(ax, SCORE_FIGURE_SIZE) as ax:
        if len(shown) == 1:
            _draw_curve(scores.squeeze(hidden), markers, ax)
        else:
            loss = scores["loss"].min(hidden, keep_attrs=True).transpose(*shown)
            _draw_heat_map(loss, markers, ax)
        if other_names := [format_label(scores[dim].long_name) for dim in dims if dim not in shown]:
            ax.set_xlabel(f"{ax.get_xlabel()}\n(each cell at its best {', '.join(other_names)})")
        if ax.get_legend_handles_labels()[0]:
            add_legend_above(ax, dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True)))
    return get_root_figure(ax)


def _draw_curve(scores: xr.Dataset, markers: dict[str, np.ndarray], ax: Axes) -> None:
    loss = scores["loss"]
    setting = loss[loss.dims[0]]
    is_number = setting.dtype.kind in "if"
    positions = setting.values if is_number else np.arange(len(setting))
    # Several best runs are in different comparison groups, which a line must not connect.
    line = "-" if is_number and markers["best"].sum() <= 1 else ""
    ax.errorbar(
        positions, -loss.values, scores["error"].values, fmt=f"o{line}", color=BLUE, markersize=4
    )
    _draw_markers(ax, "best", positions[markers["best"]], -loss.values[markers["best"]])
    low, high = ax.get_ylim()
    floor = low - 0.06 * (high - low)
    for name in ("failed", "unconverged"):
        _draw_markers(ax, name, positions[markers[name]], np.full(markers[name].sum(), floor))
    if (
        len(positions) > 2
        and positions[0] > 0
        and np.ptp(np.diff(np.log(positions))) < np.ptp(np.diff(positions)) / positions.mean()
    ):
        ax.set_xscale("log")
    _label_setting_axis(ax, "x", setting, positions)
    ax.set_ylabel(f"{loss.long_name}, less the best")
    ax.spines[["top", "right"]].set_visible(False)


def _draw_heat_map(loss: xr.DataArray, markers: dict[str, np.ndarray], ax: Axes) -> None:
    values = np.ma.masked_invalid(loss.values)
    # The worst runs are far below the rest, so the colour scale ends at a quantile.
    top = (
        np.quantile(np.append(values.compressed(), 0), COLOR_RANGE_LEVEL)
        or values.filled(0).max()
        or 1
    )
    norm, colors = PowerNorm(0.5, 0, top), colormaps["Blues_r"].with_extremes(bad="#e4e4e4")
    image = ax.imshow(
        values.T, colors, norm, aspect="auto", origin="lower", interpolation="nearest"
    )
    add_colorbar(ax, image, f"{loss.long_name}, below the best", values.filled(0).max() > top)
    is_annotated = all(np.less_equal(values.shape, MAX_ANNOTATED_SHAPE))
    for (horizontal, vertical), value in np.ndenumerate(loss.values) if is_annotated else ():
        if value > 0 and not markers["best"][horizontal, vertical]:
            color = "white" if norm(value) < 0.45 else BLACK
            text = f"{value:,.0f}" if value >= 100 else f"{value:.2g}"
            ax.text(horizontal, vertical, text, color=color, size=7.5, ha="center", va="center")
    for name, is_marked in markers.items():
        horizontal, vertical = np.nonzero(is_marked)
        offset = 0.3 * (
            np.isfinite(loss.values[is_marked])
            | (markers["failed"] & markers["unconverged"])[is_marked]
        )
        direction = {"best": 0, "failed": 1, "unconverged": -1}[name]
        _draw_markers(
            ax,
            name,
            horizontal + direction * offset,
            vertical + abs(direction) * offset,
            min(1, 20 / max(values.shape)),
        )
    for side, dim in zip("xy", loss.dims, strict=True):
        _label_setting_axis(ax, side, loss[dim], np.arange(loss.sizes[dim]))


def _draw_markers(
    ax: Axes, name: str, horizontal: np.ndarray, vertical: np.ndarray, scale: float = 1
) -> None:
    if len(horizontal):
        style = MARKER_STYLES[name] | {
            "s": MARKER_STYLES[name]["s"] * (1 if name == "best" else scale)
        }
        ax.scatter(horizontal, vertical, label=name, zorder=3, **style)


def _label_setting_axis(ax: Axes, side: str, setting: xr.DataArray, positions: np.ndarray) -> None:
    axis, stride = getattr(ax, f"{side}axis"), -(-len(positions) // MAX_TICKS)
    texts = [format_coordinate(value, 3) for value in setting.values[::stride]]
    is_crowded = side == "x" and sum(map(len, texts)) > 50
    axis.set_ticks(
        positions[::stride], texts, **({"rotation": 25, "ha": "right"} if is_crowded else {})
    )
    axis.set_minor_locator(NullLocator())
    axis.set_label_text(format_label(setting.long_name))
