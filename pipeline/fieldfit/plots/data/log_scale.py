"""Conversion of plot data to −ln p relative to the mode, as for a free-energy surface."""

import numpy as np
import xarray as xr

from fieldfit.distributions.lattice import MIN_DENSITY
from fieldfit.fitting.result import FitResult
from fieldfit.frames.frame import get_cell_centres

MIN_CELL_COUNT = 0.2
"""A lattice cell with this many rows is observed. Binning spreads one row over several cells."""
MIN_LIMIT, LIMIT_MARGIN = 3.0, 1.0
"""The scale runs this many nats beyond the least dense observed cell, and at least this far."""
BAND_DEVIATIONS = 2 * 1.645
"""The width of a 90% band, in standard deviations."""


def convert_to_log_scale(plot_data: xr.Dataset, fit: FitResult) -> xr.Dataset:
    """Return `plot_data` with `slices`, `density`, `lower` and `upper` in nats above their mode.

    A band of two y becomes `uncertainty`, the standard deviation of ln p. The attribute `limit` is
    the greatest value that the rows support.
    """
    y_dims, converted = [dim for dim in ("y0", "y1") if dim in plot_data.coords], {}

    def compute_log(name: str) -> xr.DataArray:
        return plot_data[name].copy(data=np.log(plot_data[name].values.clip(MIN_DENSITY)))

    for name in {"slices", "density"} & set(plot_data):
        converted[name] = compute_log(name).max(y_dims) - compute_log(name)
    if "lower" in plot_data and len(y_dims) > 1:
        converted["uncertainty"] = (compute_log("upper") - compute_log("lower")) / BAND_DEVIATIONS
    elif "lower" in plot_data:
        mode = compute_log("slices").max(y_dims)
        converted |= {"lower": mode - compute_log("upper"), "upper": mode - compute_log("lower")}
    kept = plot_data.drop_vars(["lower", "upper", "histogram", "edge"], errors="ignore")
    return kept.assign(converted).assign_attrs(limit=_compute_limit(fit))


def _compute_limit(fit: FitResult) -> float:
    """Return how far the density falls below its mode in the cells that hold rows."""
    continuous = fit.distribution.continuous
    positions = np.ix_(*map(get_cell_centres, continuous.values.shape))
    x = [
        t.inverse(p, None)
        for t, p in zip(continuous.frame.transforms, positions[: continuous.x_ndim], strict=False)
    ]
    log_jacobian = continuous.frame.forward([*x, *continuous.frame.inverse(positions)])[1]
    log_density = np.log(continuous.values.clip(MIN_DENSITY)) + log_jacobian
    y_axes = tuple(range(continuous.x_ndim, log_density.ndim))
    depths = log_density.max(axis=y_axes, keepdims=True) - log_density
    deepest = depths.max(initial=0, where=fit.problem.counts > MIN_CELL_COUNT)
    return float(max(MIN_LIMIT, deepest + LIMIT_MARGIN))
