"""`ff.open` and `Results`: the public interface to a store."""

import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fieldfit.analysis.ranking import compute_leads, describe_edge_optima
from fieldfit.analysis.run_selection import (
    RANKING_SCALARS,
    filter_runs,
    resolve_dataset_name,
    select_run,
)
from fieldfit.errors import ConvergenceWarning, DataWarning
from fieldfit.formatting import format_facts, format_facts_html, format_list
from fieldfit.store.reader import Store

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from fieldfit.api.density import Density
    from fieldfit.tables import Table


def open(path: str | os.PathLike[str]) -> "Results":
    """Open a store that `fieldfit run`, `ff.run` or `ff.save` wrote, or is still writing.

    Parameters
    ----------
    path : str or path-like
        The store's directory.

    Returns
    -------
    Results

    Examples
    --------
    >>> import fieldfit as ff, numpy as np, tempfile
    >>> density = ff.fit(np.random.default_rng(0).normal(10, 2, 5000))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     ff.save(density, f"{directory}/draws.zarr")
    ...     ff.open(f"{directory}/draws.zarr").quantile([0.16, 0.84]).values.round()
    array([[ 8., 12.]])
    """
    return Results(path)


class Results:
    """The runs of a store. Values are read on demand, and the original data is not needed.

    Parameters
    ----------
    path : str or path-like
        The store's directory.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.store = Store(path)

    @property
    def path(self) -> Path:
        """The store's directory."""
        return self.store.path

    @cached_property
    def dataset(self) -> "xr.Dataset":
        """The store as lazy xarray, with its coordinates sorted."""
        dataset, dims = self.store.open_dataset(), self.store.schema.run_dims
        unsorted = [dim for dim in dims if not dataset.indexes[dim].is_monotonic_increasing]
        return dataset.sortby(unsorted) if unsorted else dataset

    def table(self) -> "pd.DataFrame":
        """Return a row for each run, with the store's dimensions and scalars as columns."""
        return self._sort_runs(self.store.read_runs())

    def best(self) -> "pd.DataFrame":
        """Return each dataset's best `done` run: by cross-validation if any, else by evidence.

        Returns
        -------
        pandas.DataFrame
            The columns of `table`, with `lead`, the run's score less that of the next best, and
            `lead_error`, the standard error of that difference over the folds. Runs that used
            different rows or columns are not comparable, so each such group has a row.

        Warns
        -----
        DataWarning
            If a best run lies on an edge of a swept range.
        """
        best = self._sort_runs(compute_leads(self.store, self.store.read_runs()))
        for message in describe_edge_optima(self.store, best):
            warnings.warn(message, DataWarning, stacklevel=2)
        return best

    def density(self, dataset: Any = None, **swept: Any) -> "Density":
        """Return a run's `Density`. A swept setting that is left out takes its best value.

        Parameters
        ----------
        dataset : str, optional
            The dataset's name. Required if the store has several.
        **swept
            Values of swept settings by dimension name, as in `prior_length=0.2`.
        """
        schema, runs = self.store.schema, self.store.read_runs(RANKING_SCALARS)
        runs = filter_runs(
            schema, runs[runs["dataset"] == resolve_dataset_name(schema, dataset)], swept
        )
        density = self.store.read_density(select_run(self.store, runs))
        if not density.converged:
            warnings.warn(density.message, ConvergenceWarning, stacklevel=2)
        return density

    def pdf(self, points: "Table") -> "xr.DataArray":
        """Return `Density.pdf` for every run, lazily; NaN where a run has no density.

        Parameters
        ----------
        points : table
            The x and y columns.

        Returns
        -------
        xarray.DataArray
            With the store's run dimensions, and one for the rows: the column's name if there is
            only one column, and otherwise `point`.
        """
        return self._query("pdf", points)

    def cdf(self, points: "Table") -> "xr.DataArray":
        """Return `Density.cdf` for every run, labelled as in `pdf`."""
        return self._query("cdf", points)

    def probability(self, points: "Table") -> "xr.DataArray":
        """Return `Density.probability` for every run, labelled as in `pdf`."""
        return self._query("probability", points)

    def crps(self, points: "Table") -> "xr.DataArray":
        """Return `Density.crps` for every run, labelled as in `pdf`."""
        return self._query("crps", points)

    def quantile(self, q: Any, given: "Table" = None) -> "xr.DataArray":
        """Return `Density.quantile` for every run, with a last dimension `quantile`.

        Parameters
        ----------
        q : float or sequence of float
            Probabilities between 0 and 1.
        given : table, optional
            The x columns, if the densities have any.
        """
        return self._query("quantile", given, q)

    def mean(self, given: "Table" = None) -> "xr.DataArray":
        """Return `Density.mean` for every run. Two y lie along a last dimension `column`."""
        return self._query("mean", given)

    def plot(self, dataset: Any = None, *, scale: str = "linear", **swept: Any) -> "Figure":
        """Draw a dataset's best density beside its scores, or those of the first few datasets.

        To draw on axes of your own, use `density(...).plot(ax)` and `plot_scores(..., ax)`.

        Parameters
        ----------
        dataset, **swept
            As for `density`.
        scale : {"linear", "log"}
            As for `Density.plot`.
        """
        from fieldfit.analysis.figures import plot_store

        return plot_store(self.store, dataset, swept, scale=scale)

    def plot_scores(self, dataset: Any = None, ax: "Axes | None" = None) -> "Figure":
        """Draw each setting's loss against the best, on `ax`: for `dataset`, or the median."""
        from fieldfit.analysis.figures import plot_sweep

        return plot_sweep(self.store, dataset, ax)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML file about the whole store to `path`."""
        from fieldfit.analysis.report import write_report

        write_report(self.store, Path(path))

    def __repr__(self) -> str:
        return format_facts(*self._summarize())

    def _repr_html_(self) -> str:
        return format_facts_html(*self._summarize())

    def _summarize(self) -> tuple[str, dict[str, str]]:
        from fieldfit.diagnostics.summary import format_formula

        schema, counts = self.store.schema, self.store.count_statuses()
        facts = {
            "density": format_list(format_formula(view.x, view.y) for view in schema.views),
            "datasets": format_list(schema.datasets),
            **{dim: format_list(schema.sweep[setting], 8) for setting, dim in schema.dims.items()},
            "runs": ", ".join(f"{count:,} {status}" for status, count in counts.items() if count),
        }
        return f"Results in {self.path}", facts

    def _sort_runs(self, runs: "pd.DataFrame") -> "pd.DataFrame":
        dims = list(self.store.schema.run_dims)
        return runs.drop(columns="comparison").sort_values(dims, ignore_index=True)

    def _query(self, method: str, table: "Table", q: Any = None) -> "xr.DataArray":
        from fieldfit.analysis.queries import query_runs

        return query_runs(self.store, method, table, q)
