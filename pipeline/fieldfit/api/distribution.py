"""The queries that `Density`, `Posterior` and each posterior draw share.

They read tables, check arguments and convert dates. `distributions.queries` computes the results.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fieldfit.api.columns import ColumnAttributes, read_query_columns, read_weighted_rows
from fieldfit.distributions import queries
from fieldfit.distributions.base import Distribution, RowDistribution
from fieldfit.distributions.crps import compute_crps
from fieldfit.distributions.marginal import Marginalization, build_marginalization
from fieldfit.distributions.recorded import compute_log_likelihoods
from fieldfit.errors import InputError
from fieldfit.fitting.result import FitResult
from fieldfit.observations.dates import to_dates
from fieldfit.observations.recording import read_recorded_rows
from fieldfit.regression.columns import Levels
from fieldfit.regression.relevance import compute_relevance
from fieldfit.regression.result import AnyResult, RegressionResult
from fieldfit.tables import Table

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from fieldfit.diagnostics.calibration import Calibration
    from fieldfit.plots.data.builder import BandFunction

REGRESSION_DESCRIPTION = "a fit with categorical columns or more than two x"


class LabelledDistribution:
    """A distribution p(y|x) whose queries take tables with named columns.

    `points` and `given` are any table that `fit` reads. They may also be bare arrays, with the
    x columns and then the y columns on the last axis. The arrays of a mapping broadcast, and are
    then flattened to rows. A row with a missing value gives NaN, except that a fit with
    categorical columns or more than two x answers for a missing x.
    """

    def __init__(
        self,
        result: AnyResult,
        distribution: RowDistribution,
        column_attributes: ColumnAttributes | None = None,
    ) -> None:
        self.result = result
        self.distribution = distribution
        self.column_attributes = column_attributes or {}

    @property
    def x(self) -> tuple[str, ...]:
        """The names of the x columns."""
        return self.result.settings.x

    @property
    def y(self) -> tuple[str, ...]:
        """The names of the y columns."""
        return self.result.settings.y

    @property
    def dates(self) -> tuple[str, ...]:
        """The names of the columns that hold dates. A density over dates is per day."""
        return self.result.dates

    @property
    def categories(self) -> list[Any] | None:
        """The labels of a categorical y, in ascending order; None for any other y."""
        return self._y_levels.values.tolist() if self._y_levels else None

    @cached_property
    def relevance(self) -> "pd.Series[float]":
        """For each x, the log likelihood per row, in nats, that is lost if its values are shuffled.

        Examples
        --------
        >>> import fieldfit as ff
        >>> a, b, noise = np.random.default_rng(0).normal(size=(3, 2000))
        >>> ff.fit({"a": a, "b": b, "y": a + noise}, y="y", x=["a", "b"]).relevance.round().tolist()
        [1.0, 0.0]
        """
        import pandas as pd

        if not self.x:
            raise InputError("relevance compares the x columns, and this density has none.")
        return pd.Series(compute_relevance(self.result), list(self.x), name="relevance")

    def pdf(self, points: Table) -> np.ndarray:
        """Return the probability density at each row, per unit of y.

        For a discrete y it is the probability of the nearest whole number.

        Parameters
        ----------
        points : table
            The x and y columns.

        Returns
        -------
        numpy.ndarray of shape (row,)

        Examples
        --------
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).normal(10, 2, 5000))
        >>> density.pdf([10, 13]).round(1)
        array([0.2, 0.1])
        """
        return np.asarray(np.exp(self.logpdf(points)))

    def logpdf(self, points: Table) -> np.ndarray:
        """Return the natural logarithm of the density at each row.

        Parameters
        ----------
        points : table
            The x and y columns.

        Returns
        -------
        numpy.ndarray of shape (row,)
            Finite unless y is infinite or outside its `bounds`.

        Examples
        --------
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).exponential(1, 5000), bounds={"y": (0, None)})
        >>> density.logpdf([-1, 2]).round()
        array([-inf,  -2.])
        """
        return queries.compute_logpdf(self.distribution, self._read_points(points))

    def log_likelihood(self, rows: Table) -> np.ndarray:
        """Return the log probability of what was recorded in each row, which held-out scores sum.

        Under `error` it is the log density of the blurred distribution, and for a censored row the
        log probability beyond its limit. Without those settings it equals `logpdf`.

        Parameters
        ----------
        rows : table
            The x and y columns, and those that `censored` and `error` name.

        Returns
        -------
        numpy.ndarray of shape (row,)

        Examples
        --------
        >>> import fieldfit as ff
        >>> times = np.random.default_rng(0).exponential(1, 5000)
        >>> table = {"time": times.clip(max=2), "ongoing": times > 2}
        >>> density = ff.fit(table, y="time", censored="ongoing", bounds={"time": (0, None)})
        >>> density.log_likelihood({"time": [1, 2], "ongoing": [False, True]}).round()
        array([-1., -2.])
        """
        settings, names = self.result.settings, self.result.settings.recorded_columns
        if not settings.is_indirect:
            return self.logpdf(rows)
        columns = read_query_columns(rows, names, self.result)
        recorded, indices = read_recorded_rows(dict(zip(names, columns, strict=True)), settings)
        log_likelihoods = np.full(len(columns[0]), np.nan)
        log_likelihoods[indices] = compute_log_likelihoods(self.distribution, recorded)
        return log_likelihoods

    def probability(self, points: Table) -> np.ndarray:
        """Return the probability of each row's recorded y.

        Parameters
        ----------
        points : table
            The x and y columns.

        Returns
        -------
        numpy.ndarray of shape (row,)
            The probability of the count, the point mass or the rounding step. It is 0 for an exact
            value of a continuous y.

        Examples
        --------
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).poisson(0.5, 5000))
        >>> density.probability([0, 0.5, 1]).round(1)
        array([0.6, 0. , 0.3])
        """
        return queries.compute_probability(self.distribution, self._read_points(points))

    def cdf(self, points: Table) -> np.ndarray:
        """Return the probability that y is at most the value in each row. It needs one y.

        Parameters
        ----------
        points : table
            The x and y columns.

        Returns
        -------
        numpy.ndarray of shape (row,)

        Examples
        --------
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).normal(10, 2, 5000))
        >>> density.cdf([8, 10]).round(1)
        array([0.2, 0.5])
        """
        self._require_one_y("cdf")
        return queries.compute_cdf(self.distribution, self._read_points(points))

    def quantile(self, q: ArrayLike, given: Table = None) -> np.ndarray:
        """Return quantiles of y. It needs one y.

        Parameters
        ----------
        q : float or sequence of float
            Probabilities from 0 to 1.
        given : table, optional
            The x columns. Required if, and only if, the fit has an x.

        Returns
        -------
        numpy.ndarray of shape ([row,] len(q))
            Dates if y holds dates.

        Examples
        --------
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).normal(10, 2, 5000))
        >>> density.quantile([0.16, 0.5, 0.84]).round()
        array([ 8., 10., 12.])
        """
        self._require_one_y("quantile")
        levels = np.atleast_1d(q)
        if levels.ndim > 1 or levels.dtype.kind not in "iuf" or ((levels < 0) | (levels > 1)).any():
            raise InputError(f"q={q!r} is not valid. Give probabilities between 0 and 1.")
        x = self._read_given(given)
        return self._convert_y(
            queries.compute_quantiles(self.distribution, x, levels.astype(float))
        )

    def mean(self, given: Table = None) -> np.ndarray:
        """Return the mean of y. For a periodic y it is the circular mean.

        Parameters
        ----------
        given : table, optional
            The x columns. Required if, and only if, the fit has an x.

        Returns
        -------
        numpy.ndarray of shape ([row,] [2])
            The last axis exists for two y. Dates if every y holds dates.

        Examples
        --------
        >>> import fieldfit as ff
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(0, 10, 2000)
        >>> density = ff.fit({"x": x, "y": rng.normal(3 * x)}, y="y", x="x")
        >>> density.mean({"x": [2, 5]}).round()
        array([ 6., 15.])
        """
        self._require_ordered_y("mean")
        means = queries.compute_mean(self.distribution, self._read_given(given))
        return self._convert_y(means if len(self.y) > 1 else means[..., 0])

    def sample(
        self, n: int, given: Table = None, seed: int | np.random.Generator | None = None
    ) -> np.ndarray:
        """Draw random values of y.

        Parameters
        ----------
        n : int
            The number of values for each row of `given`.
        given : table, optional
            The x columns. Required if, and only if, the fit has an x.
        seed : int or numpy.random.Generator, optional
            Makes the values reproducible.

        Returns
        -------
        numpy.ndarray of shape ([row,] n, [2])
            The last axis exists for two y. Dates if every y holds dates.

        Examples
        --------
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).normal(10, 2, 5000))
        >>> float(density.sample(1000, seed=0).std().round())
        2.0
        """
        if not isinstance(n, int | np.integer) or n < 0:
            raise InputError(f"n={n!r} is not valid. Give a whole number of draws, 0 or more.")
        try:
            rng = np.random.default_rng(seed)
        except TypeError, ValueError:
            message = f"seed={seed!r} is not valid. Give a whole number, 0 or more."
            raise InputError(message) from None
        samples = queries.draw_samples(self.distribution, self._read_given(given), int(n), rng)
        if self._y_levels:
            return self._convert_y(self._y_levels.values[samples[..., 0].astype(int)])
        return self._convert_y(samples if len(self.y) > 1 else samples[..., 0])

    def atoms(self, given: Table = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the point masses of y. Each is a jump in `cdf` and a narrow spike in `pdf`.

        Parameters
        ----------
        given : table, optional
            The x columns. Required if, and only if, the fit has an x.

        Returns
        -------
        values : numpy.ndarray of shape (atom,)
            The values of y that have a positive probability.
        probabilities : numpy.ndarray of shape ([row,] atom)

        Examples
        --------
        >>> import fieldfit as ff
        >>> rain = np.append(np.zeros(600), np.random.default_rng(0).gamma(3, 1, 400))
        >>> ff.fit(rain).atoms()
        (array([0.]), array([0.6]))
        """
        shares = queries.compute_atom_shares(self.distribution, self._read_given(given))
        values = self.distribution.atom_values
        return (
            to_dates(values) if self.y[0] in self.dates else values.copy(),
            shares if self.x else shares[0].copy(),
        )

    def crps(self, points: Table) -> np.ndarray:
        """Return the continuous ranked probability score of each row. It needs one y.

        Parameters
        ----------
        points : table
            The x columns and the observed y.

        Returns
        -------
        numpy.ndarray of shape (row,)
            ∫ (cdf(t) − [t ≥ y])² dt, in the units of y, or in days for dates. Lower is better. For
            a periodic y it is the circular score, with distances along the shorter arc.

        Examples
        --------
        >>> import fieldfit as ff
        >>> ff.fit(np.random.default_rng(0).normal(0, 1, 5000)).crps([0, 3]).round(1)
        array([0.2, 2.4])
        """
        self._require_one_y("crps")
        return compute_crps(self.distribution, self._read_points(points))

    def calibration(self, held_out: Table) -> "Calibration":
        """Check whether rows that the fit has not seen follow this distribution.

        Parameters
        ----------
        held_out : table
            The x and y columns, and the `counts` and `weights` columns if the fit had them.

        Returns
        -------
        Calibration
            Print it, or call its `plot`.

        Examples
        --------
        >>> import fieldfit as ff
        >>> rng = np.random.default_rng(0)
        >>> ff.fit(rng.normal(0, 1, 2000)).calibration(rng.normal(0, 0.5, 500)).verdict
        'poor fit: the density is too wide'
        """
        from fieldfit.diagnostics.calibration import check_calibration

        rows = read_weighted_rows(held_out, self.result)
        if not len(rows):
            raise InputError(
                "held_out has no row with a positive weight and no missing value, so there is "
                "nothing to check. Give other rows."
            )
        return check_calibration(self.distribution, self.result, rows)

    def to_xarray(self) -> "xr.Dataset":
        """Tabulate the density on a grid that covers the rows.

        Returns
        -------
        xarray.Dataset
            The variable `density` holds, at each x centre, the average over each y cell. The
            attributes `x` and `y` list the dimensions.

        Examples
        --------
        >>> import numpy as np
        >>> import fieldfit as ff
        >>> table = ff.fit(np.random.default_rng(0).normal(10, 2, 5000)).to_xarray()
        >>> round(float(table["density"].integrate("y")), 2)
        1.0
        """
        from fieldfit.api.to_xarray import label_tables

        result, distribution = self._require_lattice("to_xarray")
        grid = result.build_grid()
        table = distribution.build_tabulator(grid)(*distribution.parameters)
        return label_tables(result, self.column_attributes, grid, {"density": table})

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        given: Table = None,
        data: Table = None,
        scale: str = "linear",
    ) -> "Figure":
        """Plot the density as a curve, a heat map, contours or maps, according to its columns.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure. Several panels divide its area.
        given : table, optional
            Up to 12 rows of x. Only the slices at those are drawn.
        data : table, optional
            Rows to show with the density, as dots or as the histogram.
        scale : {"linear", "log"}
            "log" shows −ln p relative to the mode, as for a free-energy surface.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import numpy as np
        >>> import fieldfit as ff
        >>> table = {"speed": np.random.default_rng(0).normal(10, 2, 500)}
        >>> ff.fit(table, y="speed").plot().axes[0].get_xlabel()
        'speed'
        """
        return self._plot(ax, given, data, scale)

    def _build_marginalization(self, column: str) -> Marginalization:
        if len(self.y) == 1:
            raise InputError(f"marginal needs two y, and this fit has only {self.y[0]!r}.")
        if column not in self.y:
            raise InputError(f"column={column!r} is not valid. Give one of y={list(self.y)}.")
        return build_marginalization(
            self._require_lattice("marginal")[1].continuous, self.y.index(column)
        )

    def _plot(
        self,
        ax: "Axes | None",
        given: Table,
        data: Table,
        scale: str,
        band: "BandFunction | None" = None,
    ) -> "Figure":
        from fieldfit.plots.data.builder import MAX_SLICES, build_plot_data
        from fieldfit.plots.data.regression import check_regression_scale
        from fieldfit.plots.density import plot_density

        if isinstance(self.result, RegressionResult):
            check_regression_scale(scale)
            return plot_density(
                self._build_regression_plot_data(self.result, given, data, band), ax
            )
        slice_x = None if given is None else np.array(self._read_given(given))
        if slice_x is not None and not (
            0 < slice_x.shape[1] <= MAX_SLICES and np.isfinite(slice_x).all()
        ):
            raise InputError(
                f"`given` has {slice_x.shape[1]:,} rows. Give 1 to {MAX_SLICES}, with no missing "
                "value, or leave it out to see every x."
            )
        if data is not None and self.x and (given is not None or len(self.y) > 1):
            raise InputError("Slices at given x have no rows of their own. Leave out `data`.")
        rows = None if data is None else np.array(self._read_points(data, allow_cross_join=False))
        plot_data = build_plot_data(
            *self._require_lattice("plot"), band, slice_x=slice_x, rows=rows, scale=scale
        )
        return plot_density(plot_data, ax)

    def _build_regression_plot_data(
        self, result: RegressionResult, given: Table, data: Table, band: "BandFunction | None"
    ) -> "xr.Dataset":
        from fieldfit.plots.data.builder import MAX_SLICES
        from fieldfit.plots.data.regression import build_effect_data, build_row_data

        if data is not None:
            raise InputError(f"`data` cannot be drawn for {REGRESSION_DESCRIPTION}. Leave it out.")
        if given is None and self.x:
            return build_effect_data(result)
        x = self._read_given(given)
        if x and not 0 < len(x[0]) <= MAX_SLICES:
            raise InputError(f"`given` has {len(x[0]):,} rows. Give 1 to {MAX_SLICES}.")
        return build_row_data(result, self.distribution, x, band)

    @property
    def _y_levels(self) -> Levels | None:
        return self.result.y_levels if isinstance(self.result, RegressionResult) else None

    def _require_lattice(self, member: str) -> tuple[FitResult, Distribution]:
        """Return `result` and `distribution`, or raise `InputError` if they are a regression's."""
        if isinstance(self.result, RegressionResult):
            raise InputError(
                f"`{member}` needs a lattice over x and y, which {REGRESSION_DESCRIPTION} does not "
                "have. Use `pdf`, `quantile` or `plot` at the rows of interest."
            )
        return self.result, cast(Distribution, self.distribution)

    def _require_ordered_y(self, query: str) -> None:
        if self._y_levels and not self._y_levels.is_boolean:
            raise InputError(
                f"{query} needs a numeric y, and {self.y[0]!r} is categorical. Use `probability`, "
                "with the labels in `categories`."
            )

    def _read_points(self, points: Table, *, allow_cross_join: bool = True) -> list[np.ndarray]:
        axes = self.result.settings.axes
        return read_query_columns(points, axes, self.result, allow_cross_join=allow_cross_join)

    def _read_given(self, given: Table) -> list[np.ndarray]:
        if not self.x:
            if given is not None:
                raise InputError("This density has no x. Leave out `given`.")
            return []
        if given is None:
            raise InputError(f"This density depends on x. Pass given={{{self.x[0]!r}: [...]}}.")
        return read_query_columns(given, self.x, self.result)

    def _convert_y(self, values: np.ndarray) -> np.ndarray:
        """Drop the row axis of `values` if there is no x, and restore dates."""
        values = values if self.x else values[0]
        return to_dates(values) if set(self.y) <= set(self.dates) else values

    def _require_one_y(self, query: str) -> None:
        self._require_ordered_y(query)
        if len(self.y) > 1:
            raise InputError(
                f"{query} needs one y, but there are two: {self.y}. Use `marginal` or `sample`."
            )
