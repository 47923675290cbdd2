"""The printed form of a fit: its rows, its selected model, and how the solver ended."""

import math
from collections.abc import Sequence

from fieldfit.config.priors import Matern
from fieldfit.fitting.chosen import nest_chosen_settings
from fieldfit.fitting.result import FitResult, SolverReport
from fieldfit.formatting import format_count, format_list, format_value
from fieldfit.regression.result import AnyResult, RegressionResult

PRIOR_DIGITS = 3
"""The search resolves a hyperparameter to a few per cent, so more digits would be noise."""


def format_formula(x: Sequence[str], y: Sequence[str]) -> str:
    """Return the name of the density of the columns `y` given the columns `x`.

    >>> format_formula(["day"], ["rain", "wind"])
    'p(rain, wind | day)'
    """
    condition = f" | {', '.join(x)}" if x else ""
    return f"p({', '.join(y)}{condition})"


def summarize_fit(fit: AnyResult) -> tuple[str, dict[str, str]]:
    """Return a title and the non-empty facts about `fit`. The evidence is shown only if known."""
    rows = format_value(int(fit.row_count))
    if abs(fit.effective_row_count - fit.row_count) >= 0.5:
        rows += f", which count as {format_value(float(fit.effective_row_count))}"
    details = _describe_lattice(fit) if isinstance(fit, FitResult) else _describe_regression(fit)
    title = f"Density {format_formula(fit.settings.x, fit.settings.y)}"
    return title, {name: text for name, text in ({"rows": rows} | details).items() if text}


def _describe_regression(fit: RegressionResult) -> dict[str, str]:
    settings, response = fit.settings, fit.model.response
    is_rounded = response.step and not response.is_discrete
    return {
        "model": "Gaussian process, which holds the training rows" if settings.x else "shares",
        "categorical": format_list(settings.categorical),
        "categories": format_list(fit.y_levels.labels) if fit.y_levels else "",
        "rounding": f"{settings.y[0]} to {format_value(response.step)}" if is_rounded else "",
        "censored": f"by {settings.censored}" if settings.censored else "",
        "error": ", ".join(f"{y} ± {format_value(e)}" for y, e in (settings.error or {}).items()),
        "discrete": settings.y[0] if response.is_discrete and not fit.y_levels else "",
        "point masses": ", ".join(map(format_value, fit.distribution.atom_values)),
        "leave-one-out log likelihood": f"{fit.log_evidence:,.2f}",
        "solver": _format_report(fit.report) if fit.model.continuous else "",
    }


def _describe_lattice(fit: FitResult) -> dict[str, str]:
    settings, continuous = fit.settings, fit.distribution.continuous
    steps = zip(settings.axes, continuous.recording_steps, strict=True)
    shape = " × ".join(map(str, continuous.values.shape))
    evidence = fit.log_evidence
    return {
        "lattice": f"{shape} cells, {continuous.frame.name} frame",
        "prior": _format_prior(fit),
        "rounding": ", ".join(f"{name} to {format_value(float(s))}" for name, s in steps if s),
        "censored": f"by {settings.censored}" if settings.censored else "",
        "error": ", ".join(f"{y} ± {format_value(e)}" for y, e in (settings.error or {}).items()),
        "discrete": ", ".join(settings.y) if fit.is_discrete else "",
        "point masses": ", ".join(map(format_value, fit.distribution.atom_values)),
        "log evidence": "" if evidence is None or math.isnan(evidence) else f"{evidence:,.2f}",
        "solver": _format_report(fit.report),
    }


def _format_report(report: SolverReport) -> str:
    outcome = "converged" if report.converged else "did not converge"
    text = f"{outcome} in {format_count(report.step_count, 'step')} on the {report.device.upper()}"
    return f"{text}. {report.message}" if report.message else text


def _format_prior(fit: FitResult) -> str:
    if not isinstance(fit.settings.prior, Matern):
        return repr(fit.settings.prior)
    prior = nest_chosen_settings(fit).get("prior") or fit.settings.prior.model_dump()
    length = prior["length"]
    if not isinstance(length, dict):
        length_text = format_value(length, PRIOR_DIGITS)
    elif len(length) == 1:
        length_text = format_value(length[fit.settings.y[0]], PRIOR_DIGITS)
    else:
        length_text = " and ".join(
            f"{format_value(length[name], PRIOR_DIGITS)} along {name}" for name in fit.settings.axes
        )
    names = ["amplitude", "smoothness", "trend"] if prior["trend"] else ["amplitude", "smoothness"]
    parts = [f"{name} {format_value(prior[name], PRIOR_DIGITS)}" for name in names]
    return ", ".join(["Matérn", f"length {length_text}", *parts])
