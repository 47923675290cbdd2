"""All the draws of one fit's posterior, kept in memory."""

import warnings
from dataclasses import dataclass

import numpy as np

from fieldfit.distributions.base import Distribution
from fieldfit.errors import ConvergenceWarning, InputError
from fieldfit.fitting.result import FitResult
from fieldfit.posterior.chains import MAX_DRAWS, ChainDiagnostics
from fieldfit.posterior.models import iter_model_batches
from fieldfit.posterior.sampling import DrawBatch, check_can_sample
from fieldfit.posterior.tempering import temper_counts
from fieldfit.resources import get_available_memory
from fieldfit_kernels.backend import to_host

MAX_TRACE_COUNT = 2**17
"""The most draws that the diagnostics see."""
BYTES_PER_DRAW = 100
"""Besides its parameters: its hyperparameters and its share of the traces."""


@dataclass(frozen=True, eq=False)
class PosteriorDraws:
    """The draws, their mean, and the diagnostics of their chains."""

    predictive: Distribution
    draws: Distribution
    """Its parameters have a leading draw axis, along which the chains take turns. The density on
    the lattice is in single precision."""
    log_hyperparameters: np.ndarray
    """(draw, chain, parameter)."""
    diagnostics: ChainDiagnostics


def draw_posterior(fit: FitResult, draw_count: int, seed: int) -> PosteriorDraws:
    """Run the chains of `fit` on its device, and keep at least `draw_count` draws."""
    check_can_sample(fit)
    check_draw_arguments(draw_count, seed)
    _check_memory(fit, draw_count)
    fit, device = temper_counts(fit), fit.report.available_device
    (batch,) = iter_model_batches([fit.problem], [seed], device)
    sampler = DrawBatch([fit], batch, draw_count, device, MAX_TRACE_COUNT)
    plan, (values, *others) = sampler.plan, fit.distribution.parameters
    draws: list[np.ndarray] = [np.empty((plan.draw_count, *values.shape), np.float32)]
    draws += [np.empty((plan.draw_count, *other.shape)) for other in others]
    sums = [np.zeros(parameter.shape) for parameter in fit.distribution.parameters]
    prior_indices, end = np.empty(plan.draw_count, int), 0
    for _, parameters, priors in sampler.iter_blocks():
        start, end = end, end + len(priors)
        prior_indices[start:end] = to_host(priors)
        for kept, total, parameter in zip(draws, sums, map(to_host, parameters), strict=True):
            kept[start:end] = parameter
            total += parameter.sum(axis=0)
    (diagnostics,) = sampler.diagnose_members()
    if diagnostics.message:
        warnings.warn(diagnostics.message, ConvergenceWarning, stacklevel=3)
    return PosteriorDraws(
        predictive=fit.distribution.replace_parameters(*(s / plan.draw_count for s in sums)),
        draws=fit.distribution.replace_parameters(*draws),
        log_hyperparameters=batch.log_hyperparameters[0, prior_indices.reshape(plan.length, -1)],
        diagnostics=diagnostics,
    )


def check_draw_arguments(draw_count: int, seed: int) -> None:
    """Raise `InputError` unless `draw_count` and `seed` are valid."""
    if not isinstance(draw_count, int | np.integer) or not 1 <= draw_count <= MAX_DRAWS:
        raise InputError(
            f"draws={draw_count!r} is not valid. Give a whole number from 1 to {MAX_DRAWS:,}; "
            "1000 suit a 90% band."
        )
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed={seed!r} is not valid. Give a whole number, 0 or more.")


def _check_memory(fit: FitResult, draw_count: int) -> None:
    """Require twice the memory of the draws, since `Posterior.draws` makes a copy."""
    values, *others = fit.distribution.parameters
    draw_bytes = 4 * values.size + sum(other.nbytes for other in others) + BYTES_PER_DRAW
    if draw_count > (max_count := get_available_memory() // (2 * draw_bytes)):
        raise InputError(
            f"draws={draw_count} of {values.size:,} cells would take "
            f"{draw_count * draw_bytes / 2**30:,.1f} GiB, and memory allows about {max_count:,} "
            "draws. Reduce draws or grid, or set draws in a workflow, which keeps only the mean "
            "and the band."
        )
