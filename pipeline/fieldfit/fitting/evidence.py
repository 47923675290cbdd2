"""The Laplace approximation of the log evidence, in the data's units."""

import math
import warnings

import numpy as np

from fieldfit.errors import ConvergenceWarning
from fieldfit.fitting.result import FitResult
from fieldfit_kernels.backend import get_device_namespace
from fieldfit_kernels.inference.logdet import compute_log_determinant
from fieldfit_kernels.objectives.protocols import NormalizedIterate
from fieldfit_kernels.objectives.softmax import SoftmaxObjective

FAILED_EVIDENCE_MESSAGE = (
    "The log evidence could not be computed: the Cholesky factorisation of the Hessian failed in "
    "floating point, so no prior can be chosen or ranked by it. Give a prior with a lower "
    "amplitude or a greater length, or use a coarser grid."
)


def compute_log_evidence(
    objective: SoftmaxObjective,
    iterate: NormalizedIterate,
    energies: np.ndarray,
    log_jacobians: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Return Σ ln J − E − ½ ln det(I + K⁻¹H) for each member, at the MAP fields of `iterate`."""
    log_determinants = compute_log_determinant(objective.compute_curvature(iterate), seed)
    return np.asarray(log_jacobians - energies - log_determinants / 2)


def get_log_evidence(fit: FitResult) -> float:
    """Return the log evidence of `fit`, computing it if the fit did not. NaN unless softmax."""
    if fit.log_evidence is not None:
        return fit.log_evidence
    if fit.settings.parametrization != "softmax":
        return np.nan
    device = fit.report.available_device
    xp, objective = get_device_namespace(device), fit.problem.build_objective(device)
    iterate = objective.evaluate(xp.zeros(objective.scale.shape), xp.asarray(fit.field[None]))
    energies, log_jacobians = np.array([fit.report.energy]), np.array([fit.problem.log_jacobian])
    seed = fit.settings.seed
    log_evidence = float(compute_log_evidence(objective, iterate, energies, log_jacobians, seed)[0])
    if math.isnan(log_evidence) and fit.report.converged:  # otherwise the report has said why
        warnings.warn(FAILED_EVIDENCE_MESSAGE, ConvergenceWarning, stacklevel=4)
    return log_evidence
