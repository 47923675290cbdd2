"""`ff.fit`: one fit, from a table and keyword settings."""

import inspect
import warnings
from typing import Any

import numpy as np

from fieldfit.api.density import Density
from fieldfit.config.documentation import format_parameters
from fieldfit.config.settings import Settings, parse_settings
from fieldfit.errors import ConvergenceWarning
from fieldfit.fitting.batch import fit_one, select_single_fit_device
from fieldfit.fitting.dataset import DatasetCache
from fieldfit.regression.fit import fit_regression
from fieldfit.regression.result import AnyResult
from fieldfit.tables import (
    Table,
    classify_columns,
    get_column_metadata,
    get_default_columns,
    iter_chunks,
)


def fit(data: Table, *, device: str = "auto", **settings: Any) -> Density:
    """Reconstruct p(y), or p(y|x), from a table. Whatever is not set is chosen from the data.

    Parameters
    ----------
    data : table
        A path, a DataFrame, an xarray Dataset, a mapping of arrays, or a bare array of shape (n,)
        or (n, 2). `y` may be omitted for a bare array.
    device : {"auto", "cpu", "gpu"}
        "auto" uses a GPU if there is one and the fit is large.
    {settings}

    Returns
    -------
    Density

    Raises
    ------
    InputError
        If a setting or the data is not valid.

    Warns
    -----
    DataWarning
        If rows are dropped, or the data need attention.
    ConvergenceWarning
        If the solver did not reach `tolerance`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> hours = rng.uniform(0, 10, 2000)
    >>> table = {"hours": hours, "score": rng.normal(50 + 4 * hours, 5)}
    >>> density = fit(table, y="score", x="hours")
    >>> density.mean({"hours": [2.5, 7.5]}).round()
    array([60., 80.])
    """
    if hasattr(type(data), "read_all"):  # an Arrow stream can be opened only once
        data = data.read_all()
    parsed = _parse_with_default_y(data, settings)
    parsed = parsed.add_categorical(classify_columns(data, parsed.columns, parsed.table_options))
    metadata = get_column_metadata(data, parsed.columns, parsed.table_options)
    parsed = parsed.add_periods(
        {name: each.period for name, each in metadata.items() if each.period}
    )
    dataset = DatasetCache(
        lambda: iter_chunks(data, parsed.columns, parsed.categorical, parsed.table_options)
    )
    result: AnyResult
    if parsed.is_regression:
        result = fit_regression(dataset, parsed, device)
    else:
        result = fit_one(dataset, parsed, select_single_fit_device(parsed, device))
    density = Density(result, {name: metadata[name].attributes for name in parsed.axes})
    if not density.converged:
        warnings.warn(density.message, ConvergenceWarning, stacklevel=2)
    return density


if fit.__doc__:  # python -OO removes docstrings
    fit.__doc__ = inspect.cleandoc(fit.__doc__).replace("{settings}", format_parameters())


def _parse_with_default_y(data: Table, settings: dict[str, Any]) -> Settings:
    """Validate `settings`. Without `y`, it is the columns other than x, if `data` allows that."""
    if settings.get("y") is None:
        options = parse_settings({"y": "y", "read": settings.get("read")}).read
        if columns := get_default_columns(data, options):
            x = np.atleast_1d(settings.get("x") or [])
            settings = settings | {"y": [name for name in columns if name not in x]}
    return parse_settings(settings)
