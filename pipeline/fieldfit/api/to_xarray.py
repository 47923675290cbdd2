"""The arrays of a fit and of its posterior as xarray objects, labelled in the data's units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from fieldfit.api.columns import ColumnAttributes
from fieldfit.config.settings import Settings
from fieldfit.distributions.grid import OutputGrid
from fieldfit.distributions.lattice import LatticeDistribution
from fieldfit.fitting.hyperparameters import name_hyperparameters
from fieldfit.fitting.result import FitResult
from fieldfit.frames.extended_frame import transform_points
from fieldfit.frames.frame import get_cell_centres
from fieldfit.observations.dates import to_dates

HISTORY_COLUMNS = ("energy", "step_length", "residual")


def label_history(history: np.ndarray) -> xr.Dataset:
    """Return a solver's `history` with a variable for each of its columns."""
    columns = zip(HISTORY_COLUMNS, history.T, strict=True)
    variables = {name: ("step", values) for name, values in columns}
    return xr.Dataset(variables, {"step": np.arange(len(history))})


def label_tables(
    fit: FitResult,
    column_attributes: ColumnAttributes,
    grid: OutputGrid,
    tables: Mapping[str, np.ndarray],
) -> xr.Dataset:
    """Return `tables` on `grid`. A column with the name of a table gets the suffix `_axis`."""
    dims = [f"{column}_axis" if column in tables else column for column in grid]
    x_ndim, coords = len(fit.settings.x), {}
    for dim, (column, axis) in zip(dims, grid.items(), strict=True):
        attributes = dict(column_attributes.get(column, {}))
        if axis.is_date:
            attributes.pop("units", None)  # xarray sets it when it encodes dates
        coords[dim] = dim, axis.labels, attributes
    return xr.Dataset(
        {name: (dims, table) for name, table in tables.items()},
        coords,
        {"x": dims[:x_ndim], "y": dims[x_ndim:]},
    )


def label_lattice_array(fit: FitResult, values: np.ndarray, name: str) -> xr.DataArray:
    """Return `values` on the first axes of the lattice, with each cell centre as a coordinate.

    The centres of a y with a location and scale depend on the earlier axes. Its dimension is then
    `<column>_cell`, and the column is a multidimensional coordinate.
    """
    frame, dims = fit.distribution.continuous.frame, []
    coords: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
    for axis, column in enumerate(fit.settings.axes[: values.ndim]):
        centres = fit.to_data_units(axis, _compute_cell_values(fit, axis))
        labels = to_dates(centres) if column in fit.dates else centres
        if frame.transforms[axis].location_scale is None:
            dims.append(column)
            coords[column] = (column,), labels.ravel()
        else:
            dims.append(f"{column}_cell")
            coords[column] = tuple(dims), labels.reshape(values.shape[: axis + 1])
    return xr.DataArray(values, coords, dims, name)


def label_draws(
    fit: FitResult, values: np.ndarray, log_hyperparameters: np.ndarray, sampled_settings: Settings
) -> xr.Dataset:
    """Return posterior draws with the dimensions `chain` and `draw`.

    `log_hyperparameters` has shape (draw, chain, parameter). The lattice `values` have the same
    two leading axes, flattened. `sampled_settings` name the parameters, and have both y if `fit` is
    a marginal.
    """
    draw_count, chain_count, _ = log_hyperparameters.shape
    unique_vectors, vector_index = np.unique(
        log_hyperparameters.reshape(draw_count * chain_count, -1), axis=0, return_inverse=True
    )
    vector_index = vector_index.reshape(draw_count, chain_count).T
    named = [name_hyperparameters(sampled_settings, vector) for vector in unique_vectors]
    variables: dict[str, Any] = {}
    for name in named[0]:
        unique_values = np.array([each[name] for each in named], float)
        variables[name.replace(".", "_")] = ("chain", "draw"), unique_values[vector_index]

    field = label_lattice_array(fit, fit.field, "field")
    centres = [_compute_cell_values(fit, axis) for axis in range(field.ndim)]
    density = _compute_cell_densities(
        fit.distribution.continuous.replace_parameters(values), centres
    )
    density = density.reshape(draw_count, chain_count, *field.shape).swapaxes(0, 1)
    reserved = {"chain", "draw", "density", *variables}
    field = field.rename({name: f"{name}_axis" for name in fit.settings.axes if name in reserved})
    variables["density"] = ("chain", "draw", *field.dims), density
    coords = {"chain": np.arange(chain_count), "draw": np.arange(draw_count), **field.coords}
    return xr.Dataset(variables, coords)


def _compute_cell_densities(draws: LatticeDistribution, centres: list[np.ndarray]) -> np.ndarray:
    """Return the pdf of each of `draws` at the `centres` of its cells."""
    log_jacobian = draws.frame.forward(centres)[1]
    density = np.asarray(draws.values * np.exp(log_jacobian).astype(np.float32))
    # Bounds of x may put cells beyond the rows, where the pdf is wider than the lattice's values.
    is_stretched = transform_points(draws.frame, centres)[1] != log_jacobian
    is_stretched, *columns = np.broadcast_arrays(is_stretched, *centres)
    if is_stretched.any():
        density[:, is_stretched] = np.exp(draws.logpdf([each[is_stretched] for each in columns]))
    return density


def _compute_cell_values(fit: FitResult, axis: int) -> np.ndarray:
    """Return the column `axis` at the cell centres, shaped to broadcast with the lattice."""
    frame = fit.distribution.continuous.frame
    positions = np.ix_(*map(get_cell_centres, fit.field.shape))
    location_scale = frame.evaluate_location_scale(positions[:axis])
    return np.asarray(frame.transforms[axis].inverse(positions[axis], location_scale))
