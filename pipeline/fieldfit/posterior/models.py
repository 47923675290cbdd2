"""From the lattice problems of fits to batches that the sampler can run."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.fitting.hyperparameters import Hyperprior, PriorFamilies, build_matern
from fieldfit.fitting.problem import BinnedProblem
from fieldfit.posterior.hyperprior_sample import HyperparameterSample, sample_hyperparameters
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.arrays.threads import configure_threads
from fieldfit_kernels.backend import Array, Device, get_device_namespace
from fieldfit_kernels.inference.evidence_gradient import compute_evidence_and_gradient
from fieldfit_kernels.inference.laplace import (
    PosteriorModel,
    build_posterior_model,
    select_block_modes,
)
from fieldfit_kernels.observation import Observation
from fieldfit_kernels.solve import Method, solve

MIN_PRIOR_COUNT, MAX_PRIOR_COUNTS, PRIOR_ENTRIES = 8, {1: 64, 2: 32, 3: 32, 4: 32}, 2**24
"""A fit has as many priors as `PRIOR_ENTRIES` numbers can hold, up to a limit for its number of
axes. Beyond one axis, solving for 64 would take a fifth of the time of 400 draws."""
ARRAYS_PER_PRIOR = 8
"""The arrays over the modes that each prior needs at the peak."""
DRAW_BUFFER_LENGTH = 1024
"""About as many arrays over the cells hold a member's draws on their way to a band."""
BATCH_ENTRIES: dict[Device, int] = {"cpu": 2**23, "gpu": 2**29}
"""The numbers that a batch holds in all. A CPU gains nothing beyond its cache."""
MAP_METHOD = Method(tolerance=1e-16, max_steps=50)
"""Near the rounding error, because the chains amplify any dependence of this field on its batch."""


@dataclass(frozen=True)
class ModelBatch:
    """The posteriors of the problems at `indices`, which are the members of `model`."""

    indices: list[int]
    model: PosteriorModel
    log_hyperparameters: np.ndarray
    """Of each prior, (member, prior, parameter)."""
    seed: int


def iter_model_batches(
    problems: Sequence[BinnedProblem], seeds: Sequence[int], device: Device
) -> Iterator[ModelBatch]:
    """Yield batches that together hold each of `problems` once."""
    groups = defaultdict[Hashable, list[int]](list)
    for index, (problem, seed) in enumerate(zip(problems, seeds, strict=True)):
        kind = (
            problem.settings.prior_is_given,
            problem.settings.prior.kind,
            tuple(vars(problem.observation.map_arrays(np.shape)).values()),
        )
        groups[problem.lattice, seed, kind].append(index)
    for group in groups.values():
        _, batch_size = _plan_batch(problems[group[0]], 0, device)
        for indices in _split_list(group, batch_size):
            members = [problems[index] for index in indices]
            for batch in _build_batches(members, seeds[group[0]], device):
                yield replace(batch, indices=[indices[member] for member in batch.indices])


def _plan_batch(problem: BinnedProblem, block_size: int, device: Device) -> tuple[int, int]:
    """Return the number of priors for each problem like this one, and of problems in a batch."""
    entry_count = block_size**2 + ARRAYS_PER_PRIOR * math.prod(problem.lattice.mode_shape)
    max_count = MAX_PRIOR_COUNTS[problem.lattice.ndim]
    prior_count = int(np.clip(PRIOR_ENTRIES // entry_count, MIN_PRIOR_COUNT, max_count))
    prior_count = 1 if problem.settings.prior_is_given else prior_count
    draw_entry_count = DRAW_BUFFER_LENGTH * problem.lattice.size
    batch_size = BATCH_ENTRIES[device] // (prior_count * entry_count + draw_entry_count)
    return prior_count, max(1, batch_size)


def _split_list(indices: list[int], size: int) -> Iterator[list[int]]:
    return (indices[start : start + size] for start in range(0, len(indices), size))


def _build_batches(
    problems: Sequence[BinnedProblem], seed: int, device: Device
) -> Iterator[ModelBatch]:
    """Yield `problems`, which share a lattice, grouped by the size of their exact blocks."""
    xp, lattice = get_device_namespace(device), problems[0].lattice
    starts = np.array([problem.log_hyperparameters for problem in problems])
    counts = xp.asarray(np.array([problem.counts for problem in problems]))
    observation = Observation.combine(np.stack, [problem.observation for problem in problems])
    variances = _compute_variances(problems, starts[:, None], device)[:, 0]
    with configure_threads(lattice.size):
        result = solve(lattice, counts, variances, MAP_METHOD, observation.map_arrays(xp.asarray))
        objective, iterate, evidence = result.objective, result.solution.iterate, None
        blocks = select_block_modes(objective, iterate)
        if not problems[0].settings.prior_is_given:
            jacobian = build_matern(starts, device).compute_log_variance_jacobian(lattice)
            evidence = compute_evidence_and_gradient(objective, iterate, jacobian, seed)

    def sample_priors(member: int, count: int) -> HyperparameterSample:
        if evidence is None:
            return HyperparameterSample(starts[member, None], np.zeros(1))
        hyperprior = Hyperprior.from_settings(problems[member].settings)
        gradient, curvature = evidence.gradient[member], evidence.curvature[member]
        return sample_hyperparameters(hyperprior, starts[member], gradient, curvature, count, seed)

    groups = defaultdict[int, list[int]](list)
    for member, block in enumerate(blocks):
        groups[2 ** math.ceil(math.log2(len(block)))].append(member)
    for block_size, group in groups.items():
        prior_count, batch_size = _plan_batch(problems[0], block_size, device)
        for members in _split_list(group, batch_size):
            samples = [sample_priors(member, prior_count) for member in members]
            vectors, log_weights = map(np.array, zip(*samples, strict=True))
            variances = _compute_variances([problems[m] for m in members], vectors, device)
            selected = select_members(objective, xp.asarray(members))
            with configure_threads(lattice.size):
                model = build_posterior_model(
                    selected,
                    select_members(iterate, xp.asarray(members)),
                    [blocks[member] for member in members],
                    xp.where(selected.scale[:, None] > 0, xp.sqrt(variances), 0),
                    xp.asarray(log_weights),
                )
            yield ModelBatch(members, model, vectors, seed)


def _compute_variances(
    problems: Sequence[BinnedProblem], log_hyperparameters: np.ndarray, device: Device
) -> Array:
    """Return the variances, (member, prior, *modes), of `log_hyperparameters`."""
    member_count, prior_count, parameter_count = log_hyperparameters.shape
    repeated, lattice = [p for p in problems for _ in range(prior_count)], problems[0].lattice
    variances = PriorFamilies.from_settings([p.settings for p in repeated]).compute_variances(
        log_hyperparameters.reshape(-1, parameter_count),
        np.array([problem.quantization_steps for problem in repeated]),
        lattice,
        device,
    )
    return variances.reshape(member_count, prior_count, *lattice.mode_shape)
