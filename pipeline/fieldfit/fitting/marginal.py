"""The `FitResult` of one of two y, derived from that of both, for its queries and figures."""

from dataclasses import replace

import numpy as np

from fieldfit.distributions.lattice import MIN_DENSITY
from fieldfit.distributions.marginal import Marginalization
from fieldfit.fitting.result import FitResult
from fieldfit_kernels.observation import Observation


def marginalize_fit(fit: FitResult, marginalization: Marginalization) -> FitResult:
    """Return `fit` with one y. It describes the marginal, and is no problem that can be solved."""
    settings, distribution = fit.settings, marginalization.apply(fit.distribution)
    y = (settings.y[marginalization.y_index],)
    error = {name: each for name, each in (settings.error or {}).items() if name in y} or None
    update = {"y": y, "discrete": y if fit.is_discrete else (), "error": error}
    settings = settings.model_copy(update=update)
    counts = _project_counts(fit.problem.counts, marginalization)
    observation = _marginalize_observation(fit, marginalization, has_error=bool(error))
    x_ndim = len(settings.x)
    return replace(
        fit,
        distribution=distribution,
        problem=replace(fit.problem, settings=settings, counts=counts, observation=observation),
        field=np.log(np.maximum(distribution.continuous.values, MIN_DENSITY)),
        quantiles=fit.quantiles[[*range(x_ndim), x_ndim + marginalization.y_index]],
    )


def _project_counts(counts: np.ndarray, marginalization: Marginalization) -> np.ndarray:
    """Return `counts` on the marginal's lattice, with the same total."""
    projected = marginalization.project(counts)
    return np.asarray(projected * (counts.sum() / (projected.sum() or 1)))


def _marginalize_observation(
    fit: FitResult, marginalization: Marginalization, has_error: bool
) -> Observation:
    """Return the kept y's blur, and the exposure averaged over the other y under the fit."""
    joint, marginal = fit.problem.observation, Observation()
    if joint.log_exposure is not None:
        values = fit.distribution.continuous.values
        exposed = marginalization.project(values * np.exp(joint.log_exposure))
        exposure = exposed.clip(0) / np.maximum(marginalization.project(values), MIN_DENSITY)
        with np.errstate(divide="ignore"):  # a masked cell has the log exposure −inf
            marginal = replace(marginal, log_exposure=np.log(exposure))
    if not has_error or joint.blur_widths is None or joint.group_counts is None:
        return marginal
    return replace(
        marginal,
        blur_widths=joint.blur_widths[:, [marginalization.y_index]],
        group_counts=np.array([_project_counts(c, marginalization) for c in joint.group_counts]),
    )
