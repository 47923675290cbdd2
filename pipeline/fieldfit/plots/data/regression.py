"""What the figure of a regression shows: the relevance of each x, and the main effects."""

from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr

from fieldfit.distributions.base import RowDistribution
from fieldfit.distributions.queries import compute_logpdf, compute_quantiles
from fieldfit.errors import InputError
from fieldfit.observations.dates import to_dates
from fieldfit.regression.columns import MISSING
from fieldfit.regression.relevance import compute_relevance
from fieldfit.regression.result import RegressionResult

EFFECT_COUNT = 3
"""The most relevant columns, which each get a panel."""
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
POSITION_COUNT, MAX_LEVEL_COUNT, BACKGROUND_COUNT = 20, 10, 24
"""An effect has this many values or levels of its column, each averaged over this many rows."""
MAX_CLASS_COUNT = 6
CURVE_POINT_COUNT, CURVE_TAIL = 240, 0.004

type PdfBand = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, np.ndarray]]


def check_regression_scale(scale: str) -> None:
    """Raise `InputError` unless `scale` is linear, the only one that a regression's figure has."""
    if scale != "linear":
        raise InputError(
            f"scale={scale!r} cannot be drawn for a fit with categorical columns or more than two "
            "x. Leave it out."
        )


def build_effect_data(fit: RegressionResult) -> xr.Dataset:
    """Return `relevance`, and `effect0` and so on: partial dependences of the main columns.

    An effect's last dimension is `series`: the quantiles at `LEVELS`, or the commonest categories.
    """
    relevance = compute_relevance(fit)
    order, names = np.argsort(-relevance, kind="stable"), np.array(fit.settings.x)
    data = xr.Dataset({"relevance": ("column", relevance[order])}, {"column": names[order]})
    classes = np.sort(np.argsort(-fit.model.shares, kind="stable")[:MAX_CLASS_COUNT])
    data.coords["series"] = fit.y_levels.values[classes] if fit.y_levels else LEVELS
    for number, index in enumerate(order[:EFFECT_COUNT]):
        positions, labels = _select_positions(fit, index)
        x = [np.tile(values[:BACKGROUND_COUNT], len(positions)) for values in fit.example_x]
        x[index] = positions.repeat(BACKGROUND_COUNT)
        if fit.y_levels:
            values = fit.distribution.compute_class_shares(x)[:, classes]
        else:
            values = compute_quantiles(fit.distribution, x, LEVELS)
        means = values.reshape(len(positions), BACKGROUND_COUNT, -1).mean(axis=1)
        dim = f"position{number}"
        data[f"effect{number}"] = (dim, "series"), _restore_dates(fit, fit.settings.y[0], means)
        data.coords[dim] = dim, labels, {"long_name": str(names[index])}
    return data.assign_attrs(y=fit.settings.y[0], is_categorical=bool(fit.y_levels))


def build_row_data(
    fit: RegressionResult,
    distribution: RowDistribution,
    x: Sequence[np.ndarray],
    band: PdfBand | None = None,
) -> xr.Dataset:
    """Return `curves`, the pdf at each row of the coded `x`, with `lower` and `upper` of `band`."""
    if fit.y_levels:
        y, labels = fit.model.response.atom_values, fit.y_levels.values.astype(str)
    else:
        ends = compute_quantiles(distribution, x, np.array([CURVE_TAIL, 1 - CURVE_TAIL]))
        y = np.linspace(ends.min(), ends.max(), CURVE_POINT_COUNT)
        y = np.unique(y.round()) if fit.model.response.is_discrete else y
        y = y[(abs(y[:, None] - distribution.atom_values) > fit.model.response.spike_width).all(1)]
        labels = _restore_dates(fit, fit.settings.y[0], y)
    row_count = len(x[0]) if x else 1
    points = [*(values.repeat(len(y)) for values in x), np.tile(y, row_count)]
    tables = {"curves": np.exp(compute_logpdf(distribution, points))}
    tables |= dict(zip(("lower", "upper"), band(points), strict=True)) if band else {}
    variables = {name: (("row", "y"), t.reshape(row_count, len(y))) for name, t in tables.items()}
    attributes = {"y": fit.settings.y[0], "is_discrete": fit.model.response.is_discrete}
    return xr.Dataset(variables, {"y": labels}, attributes)


def _select_positions(fit: RegressionResult, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return typical coded values of x column `index`, and the same as the user wrote them."""
    values = fit.example_x[index]
    if levels := fit.model.x_columns[index].levels:
        codes, counts = np.unique(values, return_counts=True)
        codes = np.sort(codes[np.argsort(-counts, kind="stable")[:MAX_LEVEL_COUNT]])
        labels = [*levels.labels, "(other)"]  # `UNSEEN_LEVEL` indexes the last
        return codes, np.array([labels[int(code)] or "(missing)" for code in codes])
    known = values[values != MISSING] if (values != MISSING).any() else np.zeros(1)
    shares = (np.arange(POSITION_COUNT) + 0.5) / POSITION_COUNT
    positions = np.unique(np.quantile(known, shares, method="nearest"))
    return positions, _restore_dates(fit, fit.settings.x[index], positions)


def _restore_dates(fit: RegressionResult, name: str, values: np.ndarray) -> np.ndarray:
    return to_dates(values) if name in fit.dates else values
