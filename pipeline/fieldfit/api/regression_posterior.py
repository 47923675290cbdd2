"""The `Posterior` of a fit with categorical columns or more than two x."""

from collections.abc import Iterator

import numpy as np

from fieldfit.api.distribution import LabelledDistribution
from fieldfit.api.posterior import Posterior, get_interval_levels
from fieldfit.diagnostics.summary import format_formula
from fieldfit.distributions.queries import NumericColumns
from fieldfit.regression.draws import RegressionDraws


class RegressionPosterior(Posterior):
    """Its predictive distribution is the fit itself, which already includes the uncertainty."""

    def __init__(self, density: LabelledDistribution, draws: RegressionDraws) -> None:
        LabelledDistribution.__init__(
            self, density.result, density.distribution, density.column_attributes
        )
        self._draws, diagnostics = draws, draws.diagnostics
        self.r_hat, self.ess, self.message = diagnostics.r_hat, diagnostics.ess, diagnostics.message

    def each(self) -> Iterator[LabelledDistribution]:
        return (LabelledDistribution(self.result, draw) for draw in self._draws)

    def _summarize(self) -> tuple[str, dict[str, str]]:
        facts = {"draws": f"{self._draws.count:,}"} | (
            {"mixing": self.message} if self.message else {}
        )
        return f"Posterior {format_formula(self.x, self.y)}", facts

    def _compute_band(
        self, columns: NumericColumns, level: float = 0.9
    ) -> tuple[np.ndarray, np.ndarray]:
        ends = self._draws.compute_pdf_quantiles(columns, get_interval_levels(level))
        return ends[:, 0], ends[:, 1]
