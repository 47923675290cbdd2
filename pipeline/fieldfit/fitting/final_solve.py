"""The solve of each job's best model on its final lattice, with the average and the evidence."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.fitting.averaging import average_densities
from fieldfit.fitting.evidence import compute_log_evidence
from fieldfit.fitting.members import split_evenly
from fieldfit.fitting.memory import get_solve_batch_size, report_memory_errors
from fieldfit.fitting.model_space import ModelSpace
from fieldfit.fitting.selection import WeightedModels
from fieldfit.frames.tail_cells import apply_tail_models
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.backend import Array, to_host
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.observation import Observation
from fieldfit_kernels.solve import Method, solve


@dataclass(frozen=True)
class SolvedModels:
    """Host arrays with one member for each job."""

    lattice: Lattice
    options: np.ndarray
    """Indices into `ModelSpace.options`."""
    log_hyperparameters: np.ndarray
    counts: np.ndarray
    observation: Observation
    log_jacobians: np.ndarray
    densities: np.ndarray
    """P, averaged over the plausible models."""
    fields: np.ndarray
    multipliers: np.ndarray
    energies: np.ndarray
    statuses: np.ndarray
    histories: np.ndarray
    log_evidences: np.ndarray
    """NaN where it was not requested."""
    has_failed_evidence: np.ndarray
    """True if the search found no finite evidence, or the requested one is not finite."""


def build_method(settings: Settings) -> Method:
    """Return the solver's part of `settings`."""
    return Method(**{field.name: getattr(settings, field.name) for field in fields(Method)})


def solve_models(
    space: ModelSpace, lattice: Lattice, models: WeightedModels, needs_evidence: np.ndarray
) -> Iterator[SolvedModels]:
    """Solve the jobs of `models` in slices that suit the device.

    `needs_evidence` has an entry for each job of `space`.
    """
    starts = np.flatnonzero(models.find_first_models(space))
    ends = np.append(starts[1:], len(models.options))
    neighbour = None  # adjacent jobs of a sweep differ little
    for jobs in split_evenly(np.arange(len(starts)), get_solve_batch_size(lattice, space.device)):
        start, end = starts[jobs[0]], ends[jobs[-1]]
        rows = np.arange(start, end)
        with report_memory_errors(lattice, space.device):
            solved, neighbour = _solve_slice(
                space, lattice, select_members(models, rows), needs_evidence, neighbour
            )
        yield solved


def _solve_slice(
    space: ModelSpace,
    lattice: Lattice,
    models: WeightedModels,
    needs_evidence: np.ndarray,
    neighbour: Array | None,
) -> tuple[SolvedModels, Array]:
    """Also return the last member's coefficients, which are the next slice's `neighbour`."""
    best = select_members(models, np.flatnonzero(models.find_first_models(space)))
    method, binned = build_method(space.settings), space.bin_rows(best.options, lattice)
    variances = space.compute_variances(best.options, best.log_hyperparameters, lattice)
    # The other solvers exist to be compared with each other, so they get no warm start.
    starts = best.coefficients if method.solver == "newton" else None
    result = solve(lattice, binned.counts, variances, method, binned.observation, starts, neighbour)
    solution, iterate = result.solution, result.solution.iterate
    energies, log_jacobians = to_host(iterate.energy), to_host(binned.log_jacobian)

    log_evidences = np.full(len(energies), np.nan)
    has_failed_evidence = best.is_unscored.copy()
    members = np.flatnonzero(needs_evidence[space.options.jobs[best.options]])
    if len(members) and method.parametrization == "softmax":
        objective, at_members = result.objective, iterate
        if len(members) < len(energies):
            objective = select_members(objective, members)
            at_members = select_members(iterate, members)
        log_evidences[members] = compute_log_evidence(
            objective, at_members, energies[members], log_jacobians[members], space.settings.seed
        )
        has_failed_evidence[members] |= np.isnan(log_evidences[members])
    densities = average_densities(space, lattice, models, iterate.field, result.density)
    if method.parametrization == "softmax":  # the others are chosen for their own tails
        densities = _apply_tail_models(space, best.options, densities)
    solved = SolvedModels(
        lattice=lattice,
        options=best.options,
        log_hyperparameters=best.log_hyperparameters,
        counts=to_host(binned.counts),
        observation=binned.observation.map_arrays(to_host),
        log_jacobians=log_jacobians,
        densities=to_host(densities),
        fields=to_host(iterate.field),
        multipliers=to_host(result.multiplier).reshape(-1, *lattice.shape[: len(lattice.x)]),
        energies=energies,
        statuses=solution.status,
        histories=solution.histories,
        log_evidences=log_evidences,
        has_failed_evidence=has_failed_evidence,
    )
    return solved, result.objective.scale[-1:] * iterate.z[-1:]


def _apply_tail_models(space: ModelSpace, options: np.ndarray, densities: Array) -> Array:
    """Return `densities` with the fitted tails of the frames of `options`."""
    for rows, frame in space.group_frames(options):
        if any(transform.tails for transform in frame.transforms):
            densities[rows] = apply_tail_models(frame, densities[rows])
    return densities
