"""The choice, by evidence, of whatever the settings leave free: frame, prior and lattice.

Jobs only ever move to larger lattices. The smallest lattice with waiting jobs goes first, so each
lattice is visited once, by all the jobs that will ever need it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.fitting.evaluation import CandidateEvaluator
from fieldfit.fitting.hyperparameters import get_initial_log_hyperparameters
from fieldfit.fitting.lattices import (
    build_lattice,
    compute_target_shapes,
    get_given_shape,
    get_initial_shape,
    select_final_shapes,
)
from fieldfit.fitting.members import (
    concatenate_members,
    find_best_rows,
    group_by_shape,
    sum_by_group,
)
from fieldfit.fitting.model_space import ModelSpace
from fieldfit.fitting.search import (
    FRAME_TEMPERATURE,
    MAX_RADIUS,
    MIN_WEIGHT,
    Proposals,
    SearchState,
    limit_search_shapes,
    maximize_scores,
)
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.lattice import Lattice, resize_coefficients
from fieldfit_kernels.optimize.trust_region import decompose_curvatures

NEIGHBOR_DISTANCE = 1.3
"""How far the averaged priors lie from the most probable one, in posterior standard deviations.
A pair at this distance and the centre, weighted by evidence, have about the posterior's spread."""
MAX_CELLS_FOR_TWO_DIRECTIONS = 2**11
"""Below this many cells the two least certain directions are averaged over, and otherwise one."""

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class WeightedModels:
    """The models to average, grouped by job. Each job's most probable model comes first."""

    options: np.ndarray
    """Indices into `ModelSpace.options`."""
    log_hyperparameters: np.ndarray
    weights: np.ndarray
    """Those of one job add up to 1."""
    is_unscored: np.ndarray
    """True if the search could compute no evidence for the model, and so chose nothing."""
    coefficients: Array | None
    """The MAP fields from the search, on the device. None if there was nothing to choose."""

    def find_first_models(self, space: ModelSpace) -> np.ndarray:
        """Return whether each model is the first, and so the most probable, of its job."""
        jobs = space.options.jobs[self.options]
        is_first: np.ndarray = np.diff(jobs, prepend=-1) != 0
        return is_first


def select_models(space: ModelSpace) -> list[tuple[Lattice, WeightedModels]]:
    """Return each final lattice, with the models of the jobs that are to be solved on it."""
    given_shape, jobs = get_given_shape(space.settings), space.options.jobs
    hyperprior = space.get_hyperprior(np.arange(len(jobs)))
    has_choice = (np.bincount(jobs)[jobs] > 1) | hyperprior.is_free.any(axis=1)
    has_choice |= not given_shape.all()
    selected: list[tuple[Lattice, WeightedModels]] = []
    if len(given := np.flatnonzero(~has_choice)):
        given = given[np.argsort(jobs[given])]
        weights, is_unscored = np.ones(len(given)), np.zeros(len(given), bool)
        models = WeightedModels(given, hyperprior.mean[given], weights, is_unscored, None)
        selected.append((build_lattice(space.settings, given_shape.tolist()), models))
    if has_choice.any():
        for shape, parts in _search_lattices(space, np.flatnonzero(has_choice)).items():
            lattice = build_lattice(space.settings, shape)
            selected.append((lattice, _join_models(space, parts)))
    return selected


def _search_lattices(
    space: ModelSpace, options: np.ndarray
) -> dict[Shape, list[tuple[Lattice, WeightedModels]]]:
    """Search among `options`. Return, by final shape, the models found on each search lattice."""
    pending = defaultdict[Shape, list[Proposals]](list)
    finished = defaultdict[Shape, list[tuple[Lattice, WeightedModels]]](list)
    shapes = np.tile(get_initial_shape(space.settings), (len(options), 1))
    shapes = limit_search_shapes(space, options, np.ones(len(options), bool), shapes)
    means = space.get_hyperprior(options).mean
    scores, radii = np.full(len(options), -np.inf), np.full(len(options), MAX_RADIUS)
    initial = Proposals(options, means, np.zeros_like(means), scores, radii, coefficients=None)
    for shape, rows in group_by_shape(shapes).items():
        pending[shape].append(select_members(initial, rows))
    while pending:
        shape = min(pending, key=math.prod)
        lattice = build_lattice(space.settings, shape)
        proposals = concatenate_members(pending.pop(shape))
        evaluator = CandidateEvaluator.from_options(space, lattice, proposals.options)
        if proposals.coefficients is None:  # The row counts are known only after binning.
            hyperprior = space.get_hyperprior(proposals.options)
            start = get_initial_log_hyperparameters(
                space.settings, hyperprior, evaluator.row_counts
            )
            proposals = replace(proposals, log_hyperparameters=start)
        state, plan = maximize_scores(evaluator, proposals)
        kept = np.flatnonzero(plan.is_kept)
        for next_shape, indices in group_by_shape(plan.shapes[kept]).items():
            rows = kept[indices]
            if next_shape == shape:
                for final_shape, models in _finish_jobs(evaluator, state, rows).items():
                    finished[final_shape].append((lattice, models))
            else:
                pending[next_shape].append(_refine(evaluator, state, plan.steps, rows, next_shape))
    return finished


def _refine(
    evaluator: CandidateEvaluator,
    state: SearchState,
    steps: np.ndarray,
    rows: np.ndarray,
    shape: Shape,
) -> Proposals:
    """Carry `rows` and their planned `steps` to a lattice of `shape`."""
    finer = evaluator.lattice.with_shape(shape)
    return Proposals(
        options=evaluator.options[rows],
        log_hyperparameters=state.log_hyperparameters[rows],
        steps=steps[rows],
        scores=state.evaluation.scores[rows],
        radii=state.radii[rows],
        coefficients=resize_coefficients(state.evaluation.coefficients[rows], finer),
    )


def _finish_jobs(
    evaluator: CandidateEvaluator, state: SearchState, rows: np.ndarray
) -> dict[Shape, WeightedModels]:
    """Weight the converged candidates `rows`, and group them by the shape of the final lattice."""
    space, evaluation = evaluator.space, state.evaluation
    jobs = space.options.jobs[evaluator.options[rows]]
    best = rows[find_best_rows(jobs, evaluation.scores[rows])]
    models = _weight_models(evaluator, state, rows, best)

    best_rows = np.empty(space.job_count, int)
    best_rows[jobs] = best
    leaders, shape = best_rows[space.options.jobs[models.options]], evaluator.lattice.shape
    targets = compute_target_shapes(
        shape, evaluation.row_losses[leaders], evaluator.row_counts[leaders]
    )
    shapes = select_final_shapes(np.maximum(targets, shape), get_given_shape(space.settings))
    return {key: select_members(models, group) for key, group in group_by_shape(shapes).items()}


@np.errstate(invalid="ignore")  # All scores of a job may be −inf.
def _weight_models(
    evaluator: CandidateEvaluator, state: SearchState, rows: np.ndarray, best: np.ndarray
) -> WeightedModels:
    """Add priors on either side of each job's `best` row, and weight all by their evidence."""
    space, evaluation = evaluator.space, state.evaluation
    is_free = space.get_hyperprior(evaluator.options[rows]).is_free.any(axis=1)
    is_averaged = is_free | (rows == best)
    rows, best = rows[is_averaged], best[is_averaged]
    log_hyperparameters, scores = state.log_hyperparameters[rows], evaluation.scores[rows]
    coefficients = evaluation.coefficients[rows]

    centres, neighbors = _list_neighbor_priors(evaluator, state, rows[rows == best])
    if len(centres):
        starts = evaluation.coefficients[centres]
        added = evaluator.evaluate(centres, neighbors, starts, with_gradient=False)
        rows, best = np.append(rows, centres), np.append(best, centres)
        log_hyperparameters = np.concatenate([log_hyperparameters, neighbors])
        scores = np.append(scores, added.scores)
        coefficients = namespace(coefficients).concatenate([coefficients, added.coefficients])

    # The priors of the best frame share a weight of 1.
    jobs, is_best_frame = space.options.jobs[evaluator.options[rows]], rows == best
    prior_scores = np.where(is_best_frame, scores, -np.inf)
    most_probable = find_best_rows(jobs, np.where(is_best_frame, scores.clip(-1e300), -np.inf))
    is_most_probable = most_probable == np.arange(len(rows))
    prior_weights = np.nan_to_num(np.exp(prior_scores - scores[most_probable]))
    prior_weights[is_most_probable] = 1
    frame_weights = np.nan_to_num(np.exp((scores - evaluation.scores[best]) / FRAME_TEMPERATURE))
    prior_weights /= sum_by_group(jobs, prior_weights)
    weights = np.where(is_best_frame, prior_weights, frame_weights)

    order = np.lexsort((~is_most_probable, jobs))
    order = order[(weights > MIN_WEIGHT)[order]]
    weights = weights[order] / sum_by_group(jobs[order], weights[order])
    options = evaluator.options[rows[order]]
    return WeightedModels(
        options, log_hyperparameters[order], weights, np.isinf(scores[order]), coefficients[order]
    )


def _list_neighbor_priors(
    evaluator: CandidateEvaluator, state: SearchState, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return repeats of `rows`, and vectors on both sides along their least certain directions."""
    hyperprior = evaluator.space.get_hyperprior(evaluator.options[rows])
    precisions, directions = decompose_curvatures(
        state.evaluation.curvatures[rows], hyperprior.is_free
    )
    # With huge counts, rounding can leave an eigenvalue below the hyperprior's own precision.
    precisions = np.maximum(precisions, hyperprior.precision.min(axis=1, keepdims=True))
    steps = (NEIGHBOR_DISTANCE * directions / np.sqrt(precisions[:, None])).mT
    direction_count = 2 if evaluator.lattice.size < MAX_CELLS_FOR_TWO_DIRECTIONS else 1
    is_used = np.arange(direction_count) < hyperprior.is_free.sum(axis=1, keepdims=True)
    members, used_directions = (np.tile(indices, 2) for indices in np.nonzero(is_used))
    signs = np.repeat([1, -1], len(members) // 2)[:, None]
    neighbors = state.log_hyperparameters[rows[members]] + signs * steps[members, used_directions]
    return rows[members], select_members(hyperprior, members).clip(neighbors)


def _join_models(space: ModelSpace, parts: list[tuple[Lattice, WeightedModels]]) -> WeightedModels:
    """Join models from several search lattices, in the modes of one that contains them all."""
    shape = np.max([lattice.shape for lattice, _ in parts], axis=0).tolist()
    common = build_lattice(space.settings, shape)
    return concatenate_members(
        [
            replace(models, coefficients=resize_coefficients(models.coefficients, common))
            for _, models in parts
        ]
    )
