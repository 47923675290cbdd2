"""Conversion of the tables that queries take to the numeric columns that distributions take."""

from collections.abc import Collection, Sequence

import numpy as np

from fieldfit.errors import InputError
from fieldfit.fitting.result import FitResult
from fieldfit.observations import Rows, read_usable_rows
from fieldfit.observations.dates import to_numbers
from fieldfit.regression.result import AnyResult
from fieldfit.tables import ReadOptions, Table, read_columns

type ColumnAttributes = dict[str, dict[str, str]]
"""For each column, the `units` and `long_name` that its source declares."""


def name_columns(table: Table, names: Sequence[str]) -> Table:
    """Return `table`, or a bare array as a mapping: one column, or `names` on its last axis."""
    if isinstance(table, list | tuple | np.ndarray | np.generic | float | int):
        array = np.asanyarray(table)
        if not array.dtype.names and len(names) == 1:
            table = {names[0]: array}
        elif not array.dtype.names and array.shape[-1:] == (len(names),):
            table = dict(zip(names, np.moveaxis(array, -1, 0), strict=True))
    elif len(names) == 1 and getattr(table, "ndim", 0) == 1:
        table = {names[0]: table}
    return table


def read_query_columns(
    table: Table, names: Sequence[str], fit: AnyResult, *, allow_cross_join: bool = True
) -> list[np.ndarray]:
    """Return the x or y columns `names` of `table` as the distribution of `fit` takes them."""
    settings = fit.settings
    labels = [name for name in names if name in settings.categorical]
    columns = read_numeric_columns(
        table,
        names,
        fit.dates,
        settings.query_options,
        labels=labels,
        allow_cross_join=allow_cross_join,
    )
    if isinstance(fit, FitResult):
        return columns
    return [fit.encode_column(*pair) for pair in zip(names, columns, strict=True)]


def read_numeric_columns(
    table: Table,
    names: Sequence[str],
    dates: Collection[str],
    options: ReadOptions | None = None,
    *,
    labels: Sequence[str] = (),
    allow_cross_join: bool = True,
) -> list[np.ndarray]:
    """Return the columns `names` of `table` as floats. Those in `dates` become days since 1970.

    `labels`, `options` and `allow_cross_join` are those of `tables.read_columns`.
    """
    table = name_columns(table, names)
    columns = read_columns(table, names, labels, options, allow_cross_join=allow_cross_join)
    for name in set(names) - set(labels):
        column = columns[name]
        if (column.dtype.kind == "M") != (name in dates) and not np.isnan(column).all():
            kind = "dates" if name in dates else "numbers"
            raise InputError(f"Column {name!r} held {kind} in the fit. Give {kind} here too.")
    return [to_numbers(columns[name]) for name in names]


def read_weighted_rows(table: Table, fit: AnyResult) -> Rows:
    """Return the rows of `table` that have a positive weight under the settings of `fit`."""
    settings = fit.settings
    columns = read_numeric_columns(
        table,
        settings.columns,
        fit.dates,
        settings.query_options,
        labels=settings.categorical,
        allow_cross_join=False,
    )
    named = dict(zip(settings.columns, columns, strict=True))
    return (
        read_usable_rows(named, settings) if isinstance(fit, FitResult) else fit.encode_rows(named)
    )
