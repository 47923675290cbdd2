"""`Density`, the result of a fit: a facade over a `FitResult`."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from fieldfit.api.columns import ColumnAttributes
from fieldfit.api.distribution import LabelledDistribution
from fieldfit.diagnostics.summary import summarize_fit
from fieldfit.fitting.chosen import nest_chosen_settings
from fieldfit.fitting.evidence import get_log_evidence
from fieldfit.fitting.marginal import marginalize_fit
from fieldfit.formatting import format_facts, format_facts_html
from fieldfit.regression.result import AnyResult, RegressionResult
from fieldfit_kernels.backend import Device

if TYPE_CHECKING:  # these load on first use, so that a fit does not wait for them
    import xarray as xr

    from fieldfit.api.posterior import Posterior


class Density(LabelledDistribution):
    """A fitted p(y) or p(y|x), and how it was found.

    `fit` and `Results.density` return one. The queries are `pdf`, `logpdf`, `probability`, `cdf`,
    `quantile`, `mean`, `sample`, `atoms` and `crps`.

    Examples
    --------
    >>> import numpy as np
    >>> import fieldfit as ff
    >>> density = ff.fit(np.random.default_rng(0).normal(10, 2, 5000))
    >>> density.rows, density.converged
    (5000, True)
    """

    def __init__(
        self, result: AnyResult, column_attributes: ColumnAttributes | None = None
    ) -> None:
        super().__init__(result, result.distribution, column_attributes)

    @property
    def rows(self) -> int:
        """The number of rows used."""
        return self.result.row_count

    @property
    def effective_rows(self) -> float:
        """The number of independent, equally weighted rows that hold as much information."""
        return self.result.effective_row_count

    @property
    def settings(self) -> dict[str, Any]:
        """The settings, which `fit` accepts to give the same result."""
        return self.result.settings.model_dump()

    @property
    def chosen(self) -> dict[str, Any]:
        """The most probable value of each free setting, in the form that `fit` accepts.

        `field` and `energy` belong to these values. Dotted keys such as `prior.amplitude` work too.
        """
        return (
            {} if isinstance(self.result, RegressionResult) else nest_chosen_settings(self.result)
        )

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """`chosen` as a flat mapping, with dotted keys such as `prior.length.speed`."""
        return self.result.hyperparameters

    @property
    def converged(self) -> bool:
        """Whether the solver reached `tolerance`."""
        return self.result.report.converged

    @property
    def message(self) -> str:
        """Why the solver did not converge; empty if it did."""
        return self.result.report.message

    @property
    def device(self) -> Device:
        """The device that computed the fit: "cpu" or "gpu"."""
        return self.result.report.device

    @property
    def steps(self) -> int:
        """The number of steps that the solver took."""
        return self.result.report.step_count

    @property
    def energy(self) -> float:
        """The energy (E) of the MAP field, in nats."""
        return self.result.report.energy

    @cached_property
    def log_evidence(self) -> float:
        """The Laplace approximation of ln p(data) in the data's units; NaN unless softmax.

        With categorical columns or more than two x, it is the leave-one-out log likelihood.
        """
        if isinstance(self.result, RegressionResult):
            return self.result.log_evidence
        return get_log_evidence(self.result)

    @property
    def history(self) -> "xr.Dataset":
        """The `energy`, `step_length` and `residual` (in nats) at the start and after each step."""
        from fieldfit.api.to_xarray import label_history

        return label_history(self.result.report.history)

    @property
    def field(self) -> "xr.DataArray":
        """The MAP field (φ) on the lattice, without padding."""
        from fieldfit.api.to_xarray import label_lattice_array

        result, _ = self._require_lattice("field")
        return label_lattice_array(result, result.field, "field")

    @property
    def multiplier(self) -> "xr.DataArray":
        """Λ(x), the Lagrange multiplier of the normalisation."""
        from fieldfit.api.to_xarray import label_lattice_array

        result, _ = self._require_lattice("multiplier")
        return label_lattice_array(result, result.multiplier, "multiplier")

    def posterior(self, draws: int = 1000, seed: int = 0) -> "Posterior":
        """Draw densities from the posterior, for the predictive density and credible bands.

        Parameters
        ----------
        draws : int
            The number of draws over all chains. 1,000 suit a 90% band.
        seed : int
            The seed of the sampler.

        Returns
        -------
        Posterior

        Warns
        -----
        ConvergenceWarning
            If the chains have not mixed.

        Examples
        --------
        >>> import numpy as np
        >>> import fieldfit as ff
        >>> posterior = ff.fit(np.random.default_rng(0).normal(10, 2, 500)).posterior(400)
        >>> len(list(posterior.each()))
        400
        """
        from fieldfit.api.posterior import Posterior
        from fieldfit.api.regression_posterior import RegressionPosterior
        from fieldfit.posterior.draws import draw_posterior
        from fieldfit.regression.draws import RegressionDraws

        if isinstance(self.result, RegressionResult):
            return RegressionPosterior(self, RegressionDraws(self.result, draws, seed))
        return Posterior(self, draw_posterior(self.result, draws, seed), self.result.settings)

    def marginal(self, column: str) -> LabelledDistribution:
        """Return the distribution of one of two y, with the other integrated out.

        Parameters
        ----------
        column : str
            The y column to keep.

        Returns
        -------
        distribution
            With the queries of a `Density` of one y, and its `calibration`, `to_xarray` and `plot`.

        Examples
        --------
        >>> import numpy as np
        >>> import fieldfit as ff
        >>> density = ff.fit(np.random.default_rng(0).normal([0, 10], [1, 2], (3000, 2)))
        >>> density.marginal("y1").quantile([0.16, 0.84]).round()
        array([ 8., 12.])
        """
        marginalization = self._build_marginalization(column)
        result = marginalize_fit(self._require_lattice("marginal")[0], marginalization)
        return LabelledDistribution(result, result.distribution, self.column_attributes)

    def __repr__(self) -> str:
        return format_facts(*summarize_fit(self.result))

    def _repr_html_(self) -> str:
        return format_facts_html(*summarize_fit(self.result))
