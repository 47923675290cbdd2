"""What all figures share: colours, panels, axes, and names that stay plain text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib import dates, font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure, FigureBase
from matplotlib.text import Text

from fieldfit.errors import InputError
from fieldfit.formatting import escape_control_characters, format_value

BLUE, RED, GREY, BLACK = "#1f5f9e", "#c8402f", "#dfe0e2", "#1c2430"
COLORS = [BLUE, RED, "#2a9272", "#dc9418", "#84519f", "#4fb0d8"]
DENSITY_COLORMAP = LinearSegmentedColormap.from_list(
    "density", ["#ffffff", "#d9e8f3", "#a0c8e2", "#5b9fcd", "#2a6fb0", "#163f7c"]
)
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.grid": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.usetex": False,
}


def format_label(text: Any, max_length: int = 48) -> str:
    """Return `text` with Matplotlib's mathtext escaped, shortened to `max_length` characters."""
    name, half = escape_control_characters(str(text)), max_length // 2
    name = name if len(name) <= max_length else f"{name[: half - 1]}…{name[-half:]}"
    return name.replace("$", r"\$")


@contextmanager
def styled_axes(
    ax: Axes | None, size: tuple[float, float], layout: str = "constrained"
) -> Iterator[Axes]:
    """Apply STYLE and yield `ax`, or if it is None the axes of a new figure of `size` inches."""
    with mpl.rc_context(STYLE):
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(figsize=size, layout=layout)[1]
        ax.tick_params(labelsize=STYLE["font.size"])  # these were made before the style was set
        for text in (ax.xaxis.label, ax.yaxis.label, ax.title):
            text.set(size=STYLE["font.size"], usetex=False)
        yield ax
    for text in ax.figure.findobj(Text):
        _add_fallback_fonts(text)


def set_title(figure: FigureBase, title: str) -> None:
    """Set the `title` of a figure or subfigure, as plain text."""
    style = {"x": 0.01, "ha": "left", "size": 11, "usetex": False}
    _add_fallback_fonts(figure.suptitle(format_label(title, 110), **style))


def get_root_figure(ax: Axes) -> Figure:
    """Return the figure that contains `ax`, which may be in a subfigure."""
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure


def split_axes(ax: Axes, rows: int, columns: int, **ratios: Sequence[float]) -> list[Axes]:
    """Return `rows` × `columns` panels that fill the area of `ax`, which becomes the first."""
    if rows * columns == 1:
        return [ax]
    if (position := ax.get_subplotspec()) is None:
        raise InputError("This figure has several panels. Pass an `ax` from pyplot.subplots.")
    first, *other_names = iter(position.subgridspec(rows, columns, **ratios))
    ax.set_subplotspec(first)
    return [ax, *map(ax.figure.add_subplot, other_names)]


def label_axis(ax: Axes, side: str, coordinate: xr.DataArray) -> None:
    """Give the `side` "x" or "y" of `ax` the name, scale and range of `coordinate`."""
    values, attributes = coordinate.values, coordinate.attrs
    ax.set(**{f"{side}label": format_label(attributes["long_name"])})
    if attributes["scale"] == "log":
        ax.set(**{f"{side}scale": "log"})
    ax.set(**{f"{side}lim": (values[0], values[-1])})
    format_ticks(getattr(ax, f"{side}axis"), coordinate)


def format_ticks(axis: mpl.axis.Axis, coordinate: xr.DataArray) -> None:
    """Set the ticks of `axis` for a date, logarithmic or periodic `coordinate`."""
    values, attributes = coordinate.values, coordinate.attrs
    if values.dtype.kind == "M":
        axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif attributes["scale"] == "log":
        decades = np.log10(values[-1] / values[0])
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 2.2 else (1,)))
        axis.set_major_formatter("{x:,.12g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    elif attributes["discrete"]:
        axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    elif attributes["periodic"] and (span := values[-1] - values[0]) in (24, 180, 360):
        axis.set_major_locator(ticker.MultipleLocator(span / 4))


def add_colorbar(
    ax: Axes, colors: ScalarMappable, label: str, is_clipped: bool = False
) -> Colorbar:
    """Add a colour bar as an inset of `ax`, so that it takes no space from the grid of panels."""
    position = ax.inset_axes((1.025, 0, 0.03, 1))
    bar = ax.figure.colorbar(
        colors, position, label=label, extend="max" if is_clipped else "neither"
    )
    bar.outline.set_visible(False)
    return bar


def add_legend_above(ax: Axes, handles: Mapping[str, Any]) -> None:
    """Add a legend of `handles`, keyed by label, above the right end of `ax`."""
    position: dict[str, Any] = {
        "loc": "lower right",
        "bbox_to_anchor": (1, 1),
        "borderaxespad": 0.1,
    }
    columns = len(handles) if sum(len(name) + 6 for name in handles) < 64 else 2
    ax.legend(
        handles.values(), handles, ncols=columns, columnspacing=1.2, handletextpad=0.5, **position
    )


def to_plot_numbers(values: Any) -> np.ndarray:
    """Return values as Matplotlib's numbers, in which dates are days."""
    values = np.asarray(values)
    return np.asarray(dates.date2num(values)) if values.dtype.kind == "M" else values


def format_coordinate(value: Any, digits: int = 6) -> str:
    """Format a number with `digits` significant digits, or a date without trailing zeros.

    >>> format_coordinate(np.datetime64("2013-07-01T00:00:00")), format_coordinate(0.1 + 0.2)
    ('2013-07-01', '0.3')
    """
    if isinstance(value, np.datetime64):
        return str(
            np.datetime_as_string(value.astype("M8[m]" if digits < 6 else "M8[s]"), "auto")
        ).replace("T", " ")
    return format_value(float(value), digits) if isinstance(value, float) else format_label(value)


def _add_fallback_fonts(text: Text) -> None:
    """Add installed fonts for the characters of `text` that its font lacks, such as Chinese."""
    if text.get_text().isascii():
        return
    available = _get_code_points(font_manager.findfont(text.get_fontproperties()))
    missing = set(map(ord, text.get_text())) - available - {ord("\n")}
    for font in font_manager.fontManager.ttflist if missing else ():
        is_plain = font.style == "normal" and "Last Resort" not in font.name
        if missing and is_plain and missing & _get_code_points(font.fname):
            missing -= _get_code_points(font.fname)
            text.set_fontfamily([*text.get_fontfamily(), font.name])


@cache
def _get_code_points(file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(file).get_charmap())
    except OSError, RuntimeError:  # removed since Matplotlib listed it, or without outlines
        return frozenset()
