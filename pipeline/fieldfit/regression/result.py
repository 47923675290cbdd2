"""A fitted regression, as plain records of host arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.fitting.result import FitResult, SolverReport
from fieldfit.observations import Rows
from fieldfit.regression.classifier import Classifier
from fieldfit.regression.columns import Levels, PredictorColumn, build_predictors
from fieldfit.regression.continuous import ContinuousModel
from fieldfit.regression.distribution import RegressionDistribution, Response
from fieldfit.regression.imputation import impute_unknown_cells
from fieldfit.regression.mixture import RowMixture
from fieldfit.regression.rows import select_rows
from fieldfit_kernels.backend import Device


@dataclass(frozen=True, eq=False)
class RegressionModel:
    """The `MixtureSource` of a fit."""

    x_columns: tuple[PredictorColumn, ...]
    response: Response
    shares: np.ndarray
    """The overall probability of each atom, and then of any continuous part."""
    classifier: Classifier | None
    """How `shares` depend on x; None without an x, or with one class."""
    continuous: ContinuousModel | None

    def build_cases(self, x: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictors of the cases of `RowMixture` for the coded `x`, and their rows."""
        if (model := self.classifier or self.continuous) is None:
            owners = np.arange(len(x[0]) if x else 1)
            return np.empty((len(owners), 0)), owners
        return impute_unknown_cells(build_predictors(self.x_columns, x), model.ensemble)

    def predict_shares(self, predictors: np.ndarray) -> np.ndarray:
        """Return the probability of each class, of shape (case, class)."""
        if self.classifier:
            return self.classifier.predict(predictors)
        return np.tile(self.shares, (len(predictors), 1))

    def predict(self, x: Sequence[np.ndarray]) -> RowMixture:
        predictors, owners = self.build_cases(x)
        members = tuple(self.continuous.predict(predictors)) if self.continuous else ()
        return RowMixture(owners, self.predict_shares(predictors), members, self.response.limits)


@dataclass(frozen=True, eq=False)
class RegressionResult:
    """A fit with categorical columns or more than two x. It holds its training rows."""

    settings: Settings
    model: RegressionModel
    y_levels: Levels | None
    example_x: list[np.ndarray]
    """The coded x of a random sample of the rows, over which figures and `relevance` average."""
    device: Device
    row_count: int
    effective_row_count: float
    log_evidence: float
    """The sum of the rows' LOO log densities, which stands in for the evidence."""
    dates: tuple[str, ...]

    @cached_property
    def distribution(self) -> RegressionDistribution:
        return RegressionDistribution(self.model, self.model.response, len(self.settings.x))

    @property
    def report(self) -> SolverReport:
        """That of the residuals' lattice fit. The other stages take a fixed number of steps."""
        if self.model.continuous:
            return self.model.continuous.shape.lattice_fit.report
        return SolverReport(np.nan, True, "", np.full((1, 3), np.nan), self.device)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """None of the model's hyperparameters is a setting."""
        return {}

    def encode_column(self, name: str, column: np.ndarray) -> np.ndarray:
        """Return the x or y `name`, as labels or as numbers, as `distribution` takes it."""
        if name in self.settings.x:
            return self.model.x_columns[self.settings.x.index(name)].encode(column)
        if self.y_levels:
            return np.where(column == "", np.nan, self.y_levels.encode(column))
        return column

    def encode_rows(self, table: Mapping[str, np.ndarray]) -> Rows:
        """Return the rows of `table` that have a y and a positive weight, coded to be scored."""
        rows = select_rows(table, self.settings)
        values = tuple(self.encode_column(*item) for item in rows.columns.items())
        return Rows(values, rows.counts, rows.counts * rows.weights)


type AnyResult = FitResult | RegressionResult
