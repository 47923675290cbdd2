"""Trust-region ascent of the score on one lattice, for the candidate frames of many jobs at once.

Each job follows its own state machine: a round drops the frames that cannot win and moves the
others, until all have converged or the best one needs a finer lattice. No decision reads the rows
of another job.
"""

from dataclasses import dataclass, fields

import numpy as np

from fieldfit.fitting.evaluation import CandidateEvaluator, Evaluation
from fieldfit.fitting.lattices import (
    compute_target_shapes,
    get_given_shape,
    refine_search_shapes,
    select_search_shapes,
)
from fieldfit.fitting.members import find_best_rows
from fieldfit.fitting.model_space import ModelSpace
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.backend import Array
from fieldfit_kernels.optimize.trust_region import compute_trust_region_steps, update_radii

MIN_RADIUS, MAX_RADIUS = 0.08, 1.5
"""Limits of a step in the log hyperparameters. Shorter ones change the score less than its error;
longer ones leave the range of the quadratic model, and make the warm start poor."""
MAX_ROUNDS = 20
"""On one lattice. A typical search takes five."""
MIN_GAIN, MIN_GAIN_ROW_COUNT = 0.25, 500
"""A step must promise this many nats, which is well within the posterior's own spread. Beyond that
many rows the threshold grows as their root, since a nat then means less for each row."""
MIN_GAIN_PER_LOSS = 0.05
"""It grows by this fraction of what the rows lose to the cells, which blurs the score."""
MIN_GAIN_PER_GAP = 0.2
"""A frame that trails must also promise to close this fraction of its gap."""
GAIN_FACTOR, LEADER_GAIN_FACTOR = 2.5, 1.0
"""A frame may still gain the first multiple of what its quadratic model predicts, since that model
understates a distant maximum. The leader is assumed to gain the second."""
LOSS_FACTOR, LEADER_LOSS_FACTOR = 3.0, 2.0
"""The same for the gain from a finer lattice, as multiples of the loss to the present cells."""
FRAME_TEMPERATURE = 3.0
"""Frames are weighted by evidence^(1 / temperature), since each was fitted to the same rows."""
MIN_WEIGHT = 0.03
"""A model with less than this weight, relative to the best frame, is left out of the average."""
MAX_SCORE_GAP = -FRAME_TEMPERATURE * np.log(MIN_WEIGHT)


@dataclass(frozen=True)
class Proposals:
    """Candidates that wait for their first evaluation on a lattice."""

    options: np.ndarray
    """Indices into `ModelSpace.options`."""
    log_hyperparameters: np.ndarray
    steps: np.ndarray
    """The steps that were planned on the previous lattice, to be taken on this one."""
    scores: np.ndarray
    """The scores on the previous lattice, or −inf."""
    radii: np.ndarray
    coefficients: Array | None
    """The field from the previous lattice, in the modes of this one. None on the first."""


@dataclass(frozen=True)
class RoundPlan:
    """What each candidate does next."""

    is_kept: np.ndarray
    steps: np.ndarray
    """(row, parameter): 0 for a candidate that has converged."""
    shapes: np.ndarray
    """(row, axis): the lattice of the job's next round."""


@dataclass(frozen=True)
class SearchState:
    """One row for each option of a `CandidateEvaluator`. The arrays are updated in place."""

    log_hyperparameters: np.ndarray
    radii: np.ndarray
    evaluation: Evaluation


def maximize_scores(
    evaluator: CandidateEvaluator, proposals: Proposals
) -> tuple[SearchState, RoundPlan]:
    """Advance all jobs until each has converged or needs a finer lattice.

    Returns
    -------
    state, plan
        The best accepted point of each row of `proposals`, and the last plan for it. A job has
        converged if `plan.shapes` is the shape of `evaluator.lattice`.
    """
    rows, jobs = np.arange(len(proposals.options)), evaluator.space.options.jobs[proposals.options]
    state = _evaluate_proposals(evaluator, proposals)
    plan = _plan_round(evaluator, state, rows)
    for _ in range(MAX_ROUNDS):
        is_staying = plan.is_kept & (plan.shapes == evaluator.lattice.shape).all(axis=1)
        moving = np.flatnonzero(is_staying & plan.steps.any(axis=1))
        if not len(moving):
            break
        _try_steps(evaluator, state, moving, plan.steps[moving])
        rows = np.flatnonzero(plan.is_kept & np.isin(jobs, jobs[moving]))
        _assign_rows(plan, rows, _plan_round(evaluator, state, rows))
    return state, plan


def _evaluate_proposals(evaluator: CandidateEvaluator, proposals: Proposals) -> SearchState:
    """Take the planned steps. Where the score falls, the point before the step is tried too."""
    origins, starts = proposals.log_hyperparameters, proposals.coefficients
    targets = evaluator.space.get_hyperprior(proposals.options).clip(origins + proposals.steps)
    evaluation = evaluator.evaluate(np.arange(len(targets)), targets, starts)
    state = SearchState(targets, proposals.radii.copy(), evaluation)
    rows = np.flatnonzero(proposals.steps.any(axis=1) & (evaluation.scores < proposals.scores))
    if len(rows) and starts is not None:
        before = evaluator.evaluate(rows, origins[rows], starts[rows])
        rejected = np.flatnonzero(before.scores > evaluation.scores[rows])
        rows, before = rows[rejected], select_members(before, rejected)
        steps, gradients_after = targets[rows] - origins[rows], evaluation.gradients[rows]
        is_accepted = np.zeros(len(rows), bool)
        state.radii[rows] = update_radii(
            state.radii[rows], steps, before.gradients, gradients_after, is_accepted
        )
        state.log_hyperparameters[rows] = origins[rows]
        _assign_rows(evaluation, rows, before)
    return state


def _try_steps(
    evaluator: CandidateEvaluator, state: SearchState, rows: np.ndarray, steps: np.ndarray
) -> None:
    """Evaluate `steps` from `rows`, accept those that raise the score, and adapt their radii."""
    old, origins = state.evaluation, state.log_hyperparameters[rows]
    targets = evaluator.space.get_hyperprior(evaluator.options[rows]).clip(origins + steps)
    new = evaluator.evaluate(rows, targets, old.coefficients[rows])
    is_accepted = new.scores > old.scores[rows]
    state.radii[rows] = update_radii(
        state.radii[rows], targets - origins, old.gradients[rows], new.gradients, is_accepted
    ).clip(max=MAX_RADIUS)
    accepted = np.flatnonzero(is_accepted)
    state.log_hyperparameters[rows[accepted]] = targets[accepted]
    _assign_rows(old, rows[accepted], select_members(new, accepted))


def _plan_round(evaluator: CandidateEvaluator, state: SearchState, rows: np.ndarray) -> RoundPlan:
    """Decide the next move of `rows`, which hold all the remaining candidates of their jobs."""
    space, options, evaluation = evaluator.space, evaluator.options[rows], state.evaluation
    jobs, scores = space.options.jobs[options], evaluation.scores[rows]
    gradients, position = evaluation.gradients[rows], state.log_hyperparameters[rows]
    hyperprior, radii = space.get_hyperprior(options), state.radii[rows]
    is_at_limit = np.where(
        gradients > 0, position >= hyperprior.maximum, position <= hyperprior.minimum
    )
    is_movable = ~is_at_limit & (np.isfinite(scores) & (radii >= MIN_RADIUS))[:, None]
    proposal = compute_trust_region_steps(gradients, evaluation.curvatures[rows], radii, is_movable)

    best = find_best_rows(jobs, scores)
    row_counts = evaluator.row_counts[rows[best]]
    gaps = np.subtract(
        scores[best], scores, where=np.isfinite(scores), out=np.full(len(rows), np.inf)
    )
    losses = row_counts * evaluation.row_losses[rows].sum(axis=1)
    gains = proposal.maximum_gains
    possible_gains = (GAIN_FACTOR * gains - LEADER_GAIN_FACTOR * gains[best]).clip(0)
    possible_gains += (LOSS_FACTOR * losses - LEADER_LOSS_FACTOR * losses[best]).clip(0)
    is_kept = (gaps - possible_gains < MAX_SCORE_GAP) | (best == np.arange(len(rows)))
    min_gains = MIN_GAIN * np.sqrt(1 + row_counts / MIN_GAIN_ROW_COUNT)
    min_gains += MIN_GAIN_PER_LOSS * losses[best] + MIN_GAIN_PER_GAP * gaps
    is_moving = proposal.predicted_gains > min_gains

    shape = np.array(evaluator.lattice.shape)
    targets = compute_target_shapes(
        evaluator.lattice.shape, evaluation.row_losses[rows[best]], row_counts
    )
    shapes = limit_search_shapes(space, options, is_kept, refine_search_shapes(shape, targets))
    shapes[shapes.prod(axis=1) <= shape.prod()] = shape
    return RoundPlan(is_kept, proposal.steps * is_moving[:, None], shapes)


def limit_search_shapes(
    space: ModelSpace, options: np.ndarray, is_kept: np.ndarray, target_shapes: np.ndarray
) -> np.ndarray:
    """Return search lattices near `target_shapes`, within the finest step of each job's frames."""
    jobs = space.options.jobs[options]
    steps = np.full((space.job_count, target_shapes.shape[1]), np.inf)
    kept_jobs, kept_steps = jobs[is_kept], space.options.step_widths[options[is_kept]]
    np.minimum.at(steps, kept_jobs, kept_steps)
    return select_search_shapes(target_shapes, get_given_shape(space.settings), steps[jobs])


def _assign_rows[Record: (Evaluation, RoundPlan)](
    target: Record, rows: np.ndarray, values: Record
) -> None:
    for field in fields(target):
        getattr(target, field.name)[rows] = getattr(values, field.name)
