"""Values for the censored rows of a regression, by a stochastic Buckley–James iteration."""

from fieldfit.frames.estimation.predictors import Predictors
from fieldfit.frames.estimation.ridge import RidgeSolver
from fieldfit.frames.estimation.wave_basis import WaveBasis
from fieldfit.observations import Rows
from fieldfit.observations.imputation import impute_rows
from fieldfit_kernels.backend import Array

WAVE_COUNTS = {1: 12, 2: 4}
"""Basis functions along each x, by the number of x. Imputed values follow the fit, so a richer
basis would confirm its own noise."""
ITERATION_COUNT = 8
"""Each round removes about the uncensored share of the remaining bias of the location."""


def impute_conditional_values(predictors: Predictors, values: Array, rows: Rows) -> Array:
    """Return `values`, (member, row), with a draw given x in place of each limit."""
    basis = WaveBasis.from_predictors(predictors, WAVE_COUNTS[predictors.ndim])
    solver, imputed = RidgeSolver(predictors, basis, predictors.weights), impute_rows(values, rows)
    for _ in range(ITERATION_COUNT):
        location = solver.fit(imputed).held_out
        imputed = location + impute_rows(values - location, rows)
    return imputed
