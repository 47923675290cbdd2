"""The counts from which draws are made, if rows are more correlated at coarse scales."""

from dataclasses import replace

from fieldfit.fitting.result import FitResult


def temper_counts(fit: FitResult) -> FitResult:
    """Return `fit` with its counts, and those of its point masses, divided by its `band_factor`."""
    if fit.band_factor == 1:
        return fit
    observation = fit.problem.observation
    recorded_counts = {
        name: counts / fit.band_factor
        for name in ("group_counts", "censored_counts")
        if (counts := getattr(observation, name)) is not None
    }
    problem = replace(
        fit.problem,
        counts=fit.problem.counts / fit.band_factor,
        observation=replace(observation, **recorded_counts),
    )
    atom_fit = fit.atom_fit and temper_counts(replace(fit.atom_fit, band_factor=fit.band_factor))
    return replace(fit, problem=problem, atom_fit=atom_fit, band_factor=1.0)
