"""The result of one fit, as a plain record of host arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.distributions.base import Distribution
from fieldfit.distributions.discrete import DiscreteDistribution
from fieldfit.distributions.grid import OutputGridAxis, build_output_grid
from fieldfit.fitting.problem import BinnedProblem
from fieldfit.observations import ColumnSummary
from fieldfit_kernels.backend import Device, find_gpu_problem


@dataclass(frozen=True, eq=False)
class SolverReport:
    """How the solver ended."""

    energy: float
    converged: bool
    message: str
    """Why the solver did not converge; empty if it did."""
    history: np.ndarray
    """A row of `HISTORY_COLUMNS` for the start and for each step."""
    device: Device

    @property
    def step_count(self) -> int:
        return len(self.history) - 1

    @property
    def available_device(self) -> Device:
        """`device`, unless that is a GPU and this machine has none."""
        return "gpu" if self.device == "gpu" and not find_gpu_problem() else "cpu"


@dataclass(frozen=True, eq=False)
class FitResult:
    """A fitted distribution, the lattice problem behind it, and how that was solved."""

    distribution: Distribution
    problem: BinnedProblem
    report: SolverReport
    field: np.ndarray
    """The MAP field (φ) on the lattice, without padding."""
    multiplier: np.ndarray
    """Λ(x), the multiplier of the normalisation."""
    hyperparameters: dict[str, Any]
    """The selected value of each free setting, by dotted names such as `prior.length.speed`."""
    quantiles: np.ndarray
    """Each axis's values at `SUMMARY_LEVELS`, from the minimum to the maximum of the rows."""
    row_count: int
    effective_row_count: float
    log_evidence: float | None
    """None unless it was computed with the fit; see `fitting.evidence`."""
    atom_fit: "FitResult | None"
    """The fit of the point masses' shares, if those depend on x."""
    dates: tuple[str, ...]
    """The columns that hold dates, sorted. Their values are days since 1970."""
    band_factor: float = 1.0
    """The correlation time at coarse scales, which bands need, over that of the fit."""

    @property
    def settings(self) -> Settings:
        return self.problem.settings

    @property
    def correlation_time(self) -> float:
        """The given or estimated number by which the counts were divided."""
        return float(self.hyperparameters.get("correlation_time", self.settings.correlation_time))

    @property
    def is_discrete(self) -> bool:
        """Whether y is a whole number."""
        return isinstance(self.distribution, DiscreteDistribution)

    def to_data_units(self, axis: int, values: np.ndarray) -> np.ndarray:
        """Convert `values` that the frame gives on `axis`, which are bin indices if discrete."""
        y_index = axis - self.distribution.x_ndim
        if y_index < 0 or not isinstance(self.distribution, DiscreteDistribution):
            return values
        return self.distribution.bins[y_index].interpolate_values(values)

    def build_grid(self) -> dict[str, OutputGridAxis]:
        """Return an output axis for each column, which covers the rows and resolves their bulk."""
        quantiles = dict(zip(self.settings.axes, self.quantiles, strict=True))
        dates = frozenset(self.dates)
        summary = ColumnSummary(quantiles, dates, self.effective_row_count, self.is_discrete)
        return build_output_grid([summary], self.settings)
