"""The score of candidate models on one lattice: a quick log evidence plus the log hyperprior."""

from dataclasses import dataclass

import numpy as np

from fieldfit.fitting.hyperparameters import build_matern
from fieldfit.fitting.members import concatenate_members, split_evenly
from fieldfit.fitting.memory import get_evaluation_batch_size, report_memory_errors
from fieldfit.fitting.model_space import ModelSpace
from fieldfit.frames.transformed_rows import BinnedRows
from fieldfit_kernels.arrays.batch import select_members, sum_trailing_axes
from fieldfit_kernels.backend import Array, namespace, to_host
from fieldfit_kernels.inference.evidence_gradient import (
    compute_evidence_and_gradient,
    estimate_discretization_error,
)
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.observed import build_objective
from fieldfit_kernels.optimize.member_solve import solve_members
from fieldfit_kernels.optimize.multigrid import compute_initial_z
from fieldfit_kernels.solve import whiten_coefficients

TOLERANCE, TOLERANCE_PER_ROW = 0.03, 1e-6
"""The distance from the minimum energy, in nats, at which a solve of the search stops."""


@dataclass(frozen=True)
class Evaluation:
    """One row for each candidate. Only `coefficients` is on the device."""

    scores: np.ndarray
    """The log posterior probability of the frame and the prior, or −inf if it is not finite."""
    gradients: np.ndarray
    """(row, parameter): the derivative of the score by the log hyperparameters."""
    curvatures: np.ndarray
    """(row, parameter, parameter): a positive definite estimate of minus its second derivative."""
    row_losses: np.ndarray
    """(row, axis): the log likelihood that a new row loses to the width of the cells."""
    coefficients: Array
    """The MAP field's coefficient of each mode."""


@dataclass(frozen=True)
class CandidateEvaluator:
    """Scores priors for some options of `space`, whose counts on `lattice` it holds."""

    space: ModelSpace
    lattice: Lattice
    options: np.ndarray
    binned: BinnedRows
    row_counts: np.ndarray
    """The effective number of rows of each option, without those on point masses."""
    offsets: np.ndarray
    """The part of each option's score that does not depend on the prior."""

    @staticmethod
    def from_options(
        space: ModelSpace, lattice: Lattice, options: np.ndarray
    ) -> "CandidateEvaluator":
        binned = space.bin_rows(options, lattice)
        offsets = to_host(binned.log_jacobian) - space.options.costs[options]
        counts = binned.observation.add_censored_counts(binned.counts, lattice.ndim)
        row_counts = to_host(sum_trailing_axes(counts, lattice.ndim))
        return CandidateEvaluator(space, lattice, options, binned, row_counts, offsets)

    def evaluate(
        self,
        rows: np.ndarray,
        log_hyperparameters: np.ndarray,
        starts: Array | None,
        with_gradient: bool = True,
    ) -> Evaluation:
        """Score `options[rows]` under `log_hyperparameters`, in slices that suit the device.

        The solves start from the coefficients `starts`, or from the smoothed counts if it is None.
        """
        with_gradient &= bool(self.space.priors.hyperprior.is_free.any())
        max_size = get_evaluation_batch_size(self.lattice, self.space.device)
        with report_memory_errors(self.lattice, self.space.device):
            parts = [
                self._evaluate_slice(
                    rows[indices],
                    log_hyperparameters[indices],
                    None if starts is None else starts[indices[0] : indices[-1] + 1],
                    with_gradient,
                )
                for indices in split_evenly(np.arange(len(rows)), max_size)
            ]
        return concatenate_members(parts)

    @np.errstate(all="ignore")  # A member that overflows gets a score of −inf.
    def _evaluate_slice(
        self,
        rows: np.ndarray,
        log_hyperparameters: np.ndarray,
        starts: Array | None,
        with_gradient: bool,
    ) -> Evaluation:
        space, lattice, options = self.space, self.lattice, self.options[rows]
        binned = select_members(self.binned, rows)
        variances = space.compute_variances(options, log_hyperparameters, lattice)
        tolerances = namespace(variances).asarray(
            TOLERANCE + TOLERANCE_PER_ROW * self.row_counts[rows]
        )
        objective = build_objective(lattice, binned.counts, variances, binned.observation)
        if starts is None:
            initial_z = compute_initial_z(objective)
        else:
            initial_z = whiten_coefficients(starts, objective)
        iterate = solve_members(objective, initial_z, tolerances)
        jacobian = None
        if with_gradient:
            prior = build_matern(log_hyperparameters, space.device)
            jacobian = prior.compute_log_variance_jacobian(lattice)
        evidence, gradients, curvatures = compute_evidence_and_gradient(
            objective, iterate, jacobian, space.settings.seed
        )
        row_losses, hidden_evidence = estimate_discretization_error(objective, iterate)

        hyperprior = space.get_hyperprior(options)
        scores = evidence + hidden_evidence + self.offsets[rows]
        scores += hyperprior.compute_log_density(log_hyperparameters)
        prior_gradients = hyperprior.precision * (hyperprior.mean - log_hyperparameters)
        prior_curvatures = hyperprior.precision[:, None] * np.eye(log_hyperparameters.shape[1])
        if not with_gradient:
            gradients, curvatures = np.zeros_like(prior_gradients), np.zeros_like(prior_curvatures)
        is_finite = np.isfinite(scores + gradients.sum(axis=1) + curvatures.sum(axis=(1, 2)))
        gradients[~is_finite] = curvatures[~is_finite] = 0
        coefficients = objective.scale * iterate.z
        xp = namespace(coefficients)
        return Evaluation(
            scores=np.where(is_finite, scores, -np.inf),
            gradients=gradients + prior_gradients,
            curvatures=curvatures + prior_curvatures,
            row_losses=np.nan_to_num(row_losses).clip(0),
            coefficients=xp.where(xp.isfinite(coefficients), coefficients, 0.0),
        )
