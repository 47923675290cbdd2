"""From the arrays of a solved batch to one `FitResult` for each job."""

import math
from dataclasses import replace
from operator import itemgetter

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.distributions.mixture import build_distribution
from fieldfit.fitting.atom_shares import AtomShares
from fieldfit.fitting.dataset import FramedDataset
from fieldfit.fitting.evidence import FAILED_EVIDENCE_MESSAGE
from fieldfit.fitting.final_solve import SolvedModels
from fieldfit.fitting.hyperparameters import name_hyperparameters
from fieldfit.fitting.model_space import ModelSpace
from fieldfit.fitting.problem import BinnedProblem
from fieldfit.fitting.result import FitResult, SolverReport
from fieldfit.frames.frame import Frame
from fieldfit_kernels.optimize.minimize import SolverStatus


def build_result(
    space: ModelSpace,
    solved: SolvedModels,
    member: int,
    dataset: FramedDataset,
    settings: Settings,
    frame: Frame,
    atoms: AtomShares | None,
) -> FitResult:
    """Return the result of `member` of `solved`, whose job fitted `dataset` with `settings`."""
    option, validated = solved.options[member], dataset.batch.prepared.validated
    point_masses, atom_term = atoms.build_point_masses(frame) if atoms else (None, 0.0)
    log_hyperparameters = solved.log_hyperparameters[member]
    is_free = space.priors.hyperprior.is_free[space.options.jobs[option]]
    log_evidence = float(solved.log_evidences[member]) + atom_term
    status, history = solved.statuses[member], solved.histories[member]
    message = _explain_status(status, settings, history)
    if not message and solved.has_failed_evidence[member]:
        message = FAILED_EVIDENCE_MESSAGE
    observation = solved.observation.map_arrays(itemgetter(member))
    if observation.log_exposure is not None and not observation.log_exposure.any():
        observation = replace(observation, log_exposure=None)  # it only filled out the batch
    # A box frame is fitted without sorting the rows.
    quantiles = validated.uniform_quantiles if settings.frame == "box" else validated.quantiles
    return FitResult(
        distribution=build_distribution(frame, solved.densities[member], point_masses),
        problem=BinnedProblem(
            settings=settings,
            lattice=solved.lattice,
            counts=solved.counts[member],
            observation=observation,
            log_hyperparameters=log_hyperparameters,
            quantization_steps=space.options.step_widths[option],
            log_jacobian=float(solved.log_jacobians[member]) + atom_term,
        ),
        report=SolverReport(
            energy=float(solved.energies[member]),
            converged=not message,
            message=message,
            history=history,
            device=space.device,
        ),
        field=solved.fields[member],
        multiplier=solved.multipliers[member, ...],
        hyperparameters=name_hyperparameters(settings, log_hyperparameters, is_free)
        | _name_other_choices(settings, dataset, frame, solved.lattice.shape),
        quantiles=quantiles[dataset.member],
        row_count=int(validated.row_counts[dataset.member]),
        effective_row_count=float(validated.effective_row_counts[dataset.member]),
        log_evidence=None if math.isnan(log_evidence) else log_evidence,
        atom_fit=atoms.category_fit if atoms else None,
        dates=tuple(sorted(validated.dates)),
        band_factor=float(validated.band_factors[dataset.member]),
    )


def _name_other_choices(
    settings: Settings, dataset: FramedDataset, frame: Frame, shape: tuple[int, ...]
) -> dict[str, str | float]:
    """Return what else than the prior `settings` left free, by their dotted names."""
    prepared = dataset.batch.prepared
    steps = prepared.steps[dataset.member].tolist()
    chosen: dict[str, str | float] = {"frame": frame.name} if settings.frame == "auto" else {}
    for name, cell_count, step in zip(settings.axes, shape, steps, strict=True):
        if get_column_setting(settings.grid, name) is None:
            chosen[f"grid.{name}"] = cell_count
        is_detected = get_column_setting(settings.resolution, name) in ("auto", None)
        # Passing resolution=0 back to a fit would turn off point masses and copies.
        is_reproducible = step or not prepared.point_mass_counts[dataset.member]
        is_reproducible = is_reproducible and prepared.multiplicities[dataset.member] == 1
        if name in settings.y and is_detected and is_reproducible:
            chosen[f"resolution.{name}"] = step
    if settings.correlation_time == "auto":
        chosen["correlation_time"] = float(prepared.validated.correlation_times[dataset.member])
    return chosen


def _explain_status(status: SolverStatus, settings: Settings, history: np.ndarray) -> str:
    """Return why the solver did not converge and the remedy, or "" if it did."""
    if status is SolverStatus.CONVERGED:
        return ""
    _, _, residual = history[-1]
    remedy = "Raise max_steps" if status is SolverStatus.STEP_LIMIT else "Use a less extreme prior"
    alternative = "raise tolerance" if settings.solver == "newton" else "use solver='newton'"
    return (
        f"The fit did not converge: solver={settings.solver!r} {status.value} after "
        f"{len(history) - 1} steps, about {residual:.2g} nats above the minimum. "
        f"{remedy}, or {alternative}."
    )
