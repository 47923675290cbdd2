"""`Posterior`, a facade over `PosteriorDraws`: the predictive density, bands and intervals."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fieldfit.api.distribution import LabelledDistribution
from fieldfit.config.settings import Settings
from fieldfit.diagnostics.summary import format_formula
from fieldfit.distributions.draws import compute_pdf_quantiles, iter_draws
from fieldfit.distributions.queries import NumericColumns
from fieldfit.errors import InputError
from fieldfit.fitting.marginal import marginalize_fit
from fieldfit.formatting import format_facts, format_facts_html
from fieldfit.posterior.bands import BandAccumulator
from fieldfit.posterior.draws import PosteriorDraws
from fieldfit.tables import Table

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Posterior(LabelledDistribution):
    """Draws from the posterior of a fit, as `Density.posterior` returns them.

    `pdf`, `cdf` and the other queries describe the predictive density, the mean of the draws.

    Attributes
    ----------
    r_hat : float
        The largest split R̂ of the density, among cells from all over the lattice.
    ess : float
        The smallest effective number of draws among those cells.
    message : str
        What to change if the chains have not mixed; empty if they have.

    Examples
    --------
    >>> import fieldfit as ff
    >>> posterior = ff.fit(np.random.default_rng(0).normal(10, 2, 500)).posterior(400)
    >>> posterior.quantile(0.5).round()
    array([10.])
    """

    def __init__(
        self, density: LabelledDistribution, record: PosteriorDraws, sampled_settings: Settings
    ) -> None:
        super().__init__(density.result, record.predictive, density.column_attributes)
        self.record, self._sampled_settings = record, sampled_settings
        diagnostics = record.diagnostics
        self.r_hat, self.ess, self.message = diagnostics.r_hat, diagnostics.ess, diagnostics.message

    def band(self, points: Table, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the central credible interval of `pdf`, pointwise.

        Parameters
        ----------
        points : table
            The x and y columns.
        level : float
            The probability of the interval, between 0 and 1.

        Returns
        -------
        lower, upper : numpy.ndarray of shape (row,)

        Examples
        --------
        >>> import fieldfit as ff
        >>> posterior = ff.fit(np.random.default_rng(0).normal(10, 2, 500)).posterior(400)
        >>> lower, upper = posterior.band([10.0])
        >>> bool(0.16 < lower[0] < posterior.pdf([10.0])[0] < upper[0] < 0.23)
        True
        """
        return self._compute_band(self._read_points(points), level)

    def each(self) -> Iterator[LabelledDistribution]:
        """Iterate over the draws.

        Yields
        ------
        distribution
            One draw, with `pdf`, `logpdf`, `cdf`, `quantile`, `mean`, `sample` and `atoms`.

        Examples
        --------
        >>> import fieldfit as ff
        >>> posterior = ff.fit(np.random.default_rng(0).normal(10, 2, 500)).posterior(400)
        >>> all(draw.mean() > 9 for draw in posterior.each())
        True
        """
        return (LabelledDistribution(self.result, draw) for draw in iter_draws(self.record.draws))

    def interval(
        self, quantity: Callable[[LabelledDistribution], ArrayLike], level: float = 0.9
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the central credible interval of any function of the distribution.

        Parameters
        ----------
        quantity : callable
            Maps one draw, as `each` yields it, to a number or an array.
        level : float
            The probability of the interval, between 0 and 1.

        Returns
        -------
        lower, upper : numpy.ndarray
            Of the shape that `quantity` returns.

        Examples
        --------
        >>> import fieldfit as ff
        >>> posterior = ff.fit(np.random.default_rng(0).normal(10, 2, 500)).posterior(400)
        >>> lower, upper = posterior.interval(lambda draw: draw.quantile([0.16, 0.84]))
        >>> lower.round(), upper.round()
        (array([ 8., 12.]), array([ 8., 12.]))
        """
        levels = get_interval_levels(level)
        results = np.array([quantity(draw) for draw in self.each()])
        lower, upper = np.quantile(results, levels, axis=0, method="inverted_cdf")
        return lower, upper

    def marginal(self, column: str) -> "Posterior":
        """Return the posterior of one of two y, with the other integrated out of every draw.

        Parameters
        ----------
        column : str
            The y column to keep.

        Returns
        -------
        Posterior

        Examples
        --------
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).normal(size=(500, 2)), grid=16)
        >>> density.posterior(400).marginal("y0").y
        ('y0',)
        """
        marginalization = self._build_marginalization(column)
        result = marginalize_fit(self._require_lattice("marginal")[0], marginalization)
        record = replace(
            self.record,
            predictive=marginalization.apply(self.record.predictive),
            draws=marginalization.apply(self.record.draws),
        )
        return Posterior(
            LabelledDistribution(result, result.distribution, self.column_attributes),
            record,
            self._sampled_settings,
        )

    @cached_property
    def draws(self) -> "xr.Dataset":
        """The draws, with dimensions `chain` and `draw`, as ArviZ reads them.

        `density` is the pdf at the centre of each lattice cell, given that y is on no point mass.
        Each free hyperparameter has a variable too, such as `prior_amplitude`.
        """
        from fieldfit.api.to_xarray import label_draws

        result, _ = self._require_lattice("draws")
        values = self.record.draws.continuous.values
        return label_draws(result, values, self.record.log_hyperparameters, self._sampled_settings)

    def to_xarray(self) -> "xr.Dataset":
        """Tabulate the fit, the predictive density and its 90% band, as `Density.to_xarray` does.

        Returns
        -------
        xarray.Dataset
            With the variables `density`, `predictive`, `lower` and `upper`.

        Examples
        --------
        >>> import fieldfit as ff
        >>> table = ff.fit(np.random.default_rng(0).normal(10, 2, 500)).posterior(400).to_xarray()
        >>> bool((table["lower"] <= table["upper"]).all())
        True
        """
        from fieldfit.api.to_xarray import label_tables

        result, _ = self._require_lattice("to_xarray")
        grid, fitted = result.build_grid(), result.distribution
        tabulate = fitted.build_tabulator(grid)
        band = BandAccumulator(len(self.record.draws.continuous.values))
        for draw in iter_draws(self.record.draws):
            band.add_tables(tabulate(*draw.parameters)[None])
        tables = band.compute_tables()
        return label_tables(
            result,
            self.column_attributes,
            grid,
            {"density": tabulate(*fitted.parameters)} | tables,
        )

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        given: Table = None,
        data: Table = None,
        scale: str = "linear",
    ) -> "Figure":
        """Plot the predictive density as `Density.plot` does, with the 90% band on each curve.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure. Several panels divide its area.
        given : table, optional
            Up to 12 rows of x. Only the slices at those are drawn.
        data : table, optional
            Rows to show with the density, as dots or as the histogram.
        scale : {"linear", "log"}
            "log" shows −ln p relative to the mode, as for a free-energy surface. For two y it adds
            a map of the standard deviation of ln p.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import fieldfit as ff
        >>> figure = ff.fit(np.random.default_rng(0).normal(10, 2, 500)).posterior(400).plot()
        >>> figure.axes[0].get_legend().get_texts()[-1].get_text()
        '90% band'
        """
        return self._plot(ax, given, data, scale, self._compute_band)

    def __repr__(self) -> str:
        return format_facts(*self._summarize())

    def _repr_html_(self) -> str:
        return format_facts_html(*self._summarize())

    def _summarize(self) -> tuple[str, dict[str, str]]:
        draw_count, chain_count, _ = self.record.log_hyperparameters.shape
        return f"Posterior {format_formula(self.x, self.y)}", {
            "draws": f"{chain_count} chains of {draw_count:,}",
            "mixing": self.message or f"R-hat {self.r_hat:.2f}, {self.ess:,.0f} effective draws",
        }

    def _compute_band(
        self, columns: NumericColumns, level: float = 0.9
    ) -> tuple[np.ndarray, np.ndarray]:
        ends = compute_pdf_quantiles(self.record.draws, columns, get_interval_levels(level))
        return ends[:, 0], ends[:, 1]


def get_interval_levels(level: float) -> list[float]:
    """Return the quantile levels of the ends of the central interval of probability `level`."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise InputError(f"level={level!r} is not valid. Give a number between 0 and 1, like 0.9.")
    return [(1 - level) / 2, (1 + level) / 2]
