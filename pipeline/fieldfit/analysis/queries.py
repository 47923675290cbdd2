"""One query evaluated lazily on every kept run of a store."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from fieldfit.api.columns import name_columns, read_numeric_columns
from fieldfit.api.density import Density
from fieldfit.errors import InputError
from fieldfit.observations.dates import to_dates
from fieldfit.store.reader import Store
from fieldfit.tables import Columns, Table, read_columns

MAX_DASK_CHUNKS = 1000
"""A store of more runs than this has several in each Dask chunk."""
POINT_METHODS = ("pdf", "probability", "cdf", "crps")
"""The queries that take y as well as x."""
MAX_CHUNK_VALUES = 2**24
"""Bounds the result of one chunk to 128 MiB."""


def query_runs(store: Store, method: str, table: Table, q: Any = None) -> xr.DataArray:
    """Return `Density.<method>` for each run. One density is read now, to validate `table`."""
    schema = store.schema
    run_numbers = np.arange(prod(schema.shape)).reshape(schema.shape)
    is_kept = (store.read_scalar("status") != "pending") & store.read_scalar("kept")
    example = store.read_density(int(is_kept.argmax()))  # raises if no run is kept
    y = {view.y for view in schema.views}
    if len(y) > 1 and method not in ("pdf", "probability") and max(map(len, y)) > 1:
        raise InputError(f"The runs differ in y. Take one with `density`, and call its {method}.")
    columns = _read_query_columns(store, example, table, with_y=method in POINT_METHODS)
    query = partial(_query_density, method, q)
    example_result = query({name: values[:1] for name, values in columns.items()}, example)

    dims, coords = _build_row_coordinates(store, columns)
    if method == "quantile":
        dims.append(_make_unique_name("quantile", coords))
        coords[dims[-1]] = dims[-1], np.atleast_1d(np.asarray(q, float))
    elif method == "mean" and len(example.y) > 1:
        dims.append(_make_unique_name("column", coords))
        coords[dims[-1]] = dims[-1], list(example.y)
    sizes = {dim: len(values) for dim, values in coords.values()}
    shape = tuple(sizes[dim] for dim in dims)

    run_numbers = np.where(is_kept, run_numbers, -1)
    for axis, (dim, labels) in enumerate(schema.get_coordinates().items()):
        order = np.argsort(labels, kind="stable")
        run_numbers, coords[dim] = run_numbers.take(order, axis), (dim, labels[order])
    runs_per_chunk = max(
        1, min(run_numbers.size // MAX_DASK_CHUNKS, MAX_CHUNK_VALUES // max(1, prod(shape)))
    )
    runs = da.from_array(
        run_numbers, da.core.normalize_chunks("auto", schema.shape, runs_per_chunk, "u1")
    )
    fill_result = np.full(
        shape, np.nan if example_result.dtype.kind == "f" else "NaT", example_result.dtype
    )
    values = runs.map_blocks(
        partial(_query_chunk, store, partial(query, columns), fill_result),
        new_axis=range(runs.ndim, runs.ndim + len(shape)),
        chunks=runs.chunks + shape,
        meta=np.empty((0,) * (runs.ndim + len(shape)), example_result.dtype),
    )
    return xr.DataArray(values, coords, (*schema.run_dims, *dims), method)


def _read_query_columns(store: Store, example: Density, table: Table, with_y: bool) -> Columns:
    """Read the columns that any run needs, once for all of them."""
    views = store.schema.views
    names = list(dict.fromkeys(name for view in views for name in view.x + view.y * with_y))
    if table is None and not with_y:
        if names:
            raise InputError(f"These densities depend on x. Pass given={{{names[0]!r}: [...]}}.")
        return {}
    if not names:
        raise InputError("These densities have no x. Leave out `given`.")
    options = example.result.settings.query_options
    labels = [name for name in store.workflow.get("categorical") or () if name in names]
    if len(views) > 1 or labels:
        return read_columns(name_columns(table, names), names, labels, options)
    pairs = zip(names, read_numeric_columns(table, names, example.dates, options), strict=True)
    return {name: to_dates(v) if name in example.dates else v.copy() for name, v in pairs}


def _build_row_coordinates(store: Store, columns: Columns) -> tuple[list[str], dict[str, Any]]:
    """Return the dimension of the rows, which is their column if there is only one."""
    names = {axis.column: dim for dim, axis in reversed(store.schema.axes.items())}
    for column in columns.keys() - names.keys():  # a regression has no axes
        names[column] = _make_unique_name(
            column, dict.fromkeys([*store.schema.run_dims, *store.schema.axes])
        )
    if not columns:
        return [], {}
    dim = (
        names[next(iter(columns))]
        if len(columns) == 1
        else _make_unique_name("point", {**store.schema.axes, **columns})
    )
    return [dim], {names[name]: (dim, values) for name, values in columns.items()}


def _make_unique_name(name: str, taken: Mapping[str, Any]) -> str:
    return _make_unique_name(f"{name}_", taken) if name in taken else name


def _query_density(method: str, q: Any, columns: Columns, density: Density) -> np.ndarray:
    table = columns if density.x or method in POINT_METHODS else None
    result = density.quantile(q, table) if method == "quantile" else getattr(density, method)(table)
    return np.asarray(result)


def _query_chunk(
    store: Store,
    query: Callable[[Density], np.ndarray],
    fill_result: np.ndarray,
    run_numbers: np.ndarray,
) -> np.ndarray:
    results = np.broadcast_to(fill_result, run_numbers.shape + fill_result.shape).copy()
    for index, run_number in np.ndenumerate(run_numbers):
        if run_number >= 0:
            results[index] = query(store.read_density(int(run_number)))
    return results
