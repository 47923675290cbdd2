"""Fitting a regression, and the dispatch of jobs between it and the lattice."""

import warnings
from collections.abc import Sequence

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting, parse_settings
from fieldfit.distributions.mixture import MixtureDistribution
from fieldfit.distributions.queries import compute_logpdf
from fieldfit.errors import DataWarning, InputError
from fieldfit.fitting.batch import Job, fit_many, fit_one
from fieldfit.fitting.calendar_periods import covers_cycle, list_candidate_periods
from fieldfit.fitting.dataset import PACKAGE_DIRECTORY, DatasetCache
from fieldfit.fitting.held_out import score_held_out
from fieldfit.fitting.result import FitResult
from fieldfit.observations import ChunkFactory
from fieldfit.regression.classifier import estimate_shares, fit_classifier
from fieldfit.regression.columns import build_predictors
from fieldfit.regression.continuous import fit_continuous
from fieldfit.regression.distribution import Response
from fieldfit.regression.result import AnyResult, RegressionModel, RegressionResult
from fieldfit.regression.rows import (
    MIN_ROWS,
    SelectedRows,
    TrainingRows,
    prepare_rows,
    read_rows,
    scale_weights,
)
from fieldfit_kernels.arrays.threads import configure_threads
from fieldfit_kernels.backend import Device, DeviceError, resolve_device

EXAMPLE_COUNT = 384
"""The rows behind `relevance`, whose relative error is then about a tenth."""
MIN_ZERO_SHARE = 0.4
"""Counts with this share of zeros get a classifier for 0, which a smooth density fits poorly."""
MIN_ROWS_ON_GPU = 5000
"""Below this, most of the work is on blocks so small that a CPU is as quick."""


def fit_jobs(
    jobs: Sequence[Job], device: Device, evidence: Sequence[bool]
) -> list[AnyResult | InputError]:
    """Do what `fit_many` does, for jobs of either kind. Regressions are fitted one at a time."""
    indices = [index for index, (_, settings) in enumerate(jobs) if not settings.is_regression]
    on_lattice = iter(fit_many([jobs[i] for i in indices], device, [evidence[i] for i in indices]))
    results: list[AnyResult | InputError] = []
    for dataset, settings in jobs:
        try:
            is_own = settings.is_regression
            results.append(
                fit_regression(dataset, settings, device) if is_own else next(on_lattice)
            )
        except InputError as error:
            results.append(error)
    return results


def score_fits(
    pairs: Sequence[tuple[AnyResult, ChunkFactory]], device: Device
) -> tuple[np.ndarray, np.ndarray]:
    """Do what `score_held_out` does, for fits of either kind."""
    scores = np.zeros((2, len(pairs)))
    on_lattice = {
        i: (fit, rows) for i, (fit, rows) in enumerate(pairs) if isinstance(fit, FitResult)
    }
    scores[:, list(on_lattice)] = score_held_out(list(on_lattice.values()), device)
    for index, (fit, source) in enumerate(pairs):
        if isinstance(fit, RegressionResult):
            for chunk in source():
                rows = fit.encode_rows(chunk)
                log_densities = compute_logpdf(fit.distribution, rows.values)
                # A category that occurs in one fold only would make every run's score −∞.
                weights = rows.weights * ((rows.values[-1] >= 0) | (fit.y_levels is None))
                scores[:, index] += weights @ np.where(weights > 0, log_densities, 0), weights.sum()
    return scores[0], scores[1]


def fit_regression(dataset: DatasetCache, settings: Settings, device: str) -> RegressionResult:
    """Fit `dataset` on `device`, which may be "auto". Raises `InputError`."""
    selected = read_rows(dataset.source, settings)
    for message in selected.warnings if dataset.warns else ():
        warnings.warn(message, DataWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
    settings = _add_calendar_periods(selected, settings)
    rows = prepare_rows(selected, settings)
    try:
        is_small = device == "auto" and len(rows.y) < MIN_ROWS_ON_GPU
        resolved_device = resolve_device("cpu" if is_small else device)
    except DeviceError as error:
        raise InputError(str(error)) from None
    with configure_threads(0):
        model, log_evidence = _fit_model(rows, settings, resolved_device)
    probabilities = rows.weights / rows.weights.sum()
    examples = np.random.default_rng(settings.seed).choice(
        len(rows.y), EXAMPLE_COUNT, p=probabilities
    )
    return RegressionResult(
        settings=settings,
        model=model,
        y_levels=rows.y_levels,
        example_x=[values[examples] for values in rows.x],
        device=resolved_device,
        row_count=len(selected.counts),
        effective_row_count=float(rows.weights.sum()),
        log_evidence=log_evidence,
        dates=selected.dates,
    )


def _add_calendar_periods(rows: SelectedRows, settings: Settings) -> Settings:
    """Return `settings` with the calendar columns of x that cover their cycle in `periodic`."""
    periods = {}
    for name, period in list_candidate_periods(settings).items():
        if name in settings.x and name not in settings.categorical:
            values = np.unique(rows.columns[name][~np.isnan(rows.columns[name])])
            if len(values) and covers_cycle(values[0], values[-1], np.array(len(values)), period):
                periods[name] = period
    return settings.add_periods(periods)


def _fit_model(
    rows: TrainingRows, settings: Settings, device: Device
) -> tuple[RegressionModel, float]:
    """Return the model, and the sum of its LOO log densities."""
    response = _describe_response(rows, settings)
    atoms = response.atom_values
    is_continuous = ~np.isin(rows.y, atoms)
    classes = np.where(is_continuous, len(atoms), np.searchsorted(atoms, rows.y))
    shares = estimate_shares(classes, rows.weights, len(atoms) + int(is_continuous.any()))
    classifier, continuous, score = None, None, rows.weights @ np.log(shares[classes])
    if rows.x:
        predictors, _, numeric_count = build_predictors(rows.x_columns, rows.x)
        if len(shares) > 1:
            classifier, mean_score = fit_classifier(
                predictors, numeric_count, classes, shares, rows.weights, settings.seed, device
            )
            score = mean_score * rows.weights.sum()
        if is_continuous.any():
            y, weights = rows.y[is_continuous], scale_weights(rows.weights[is_continuous])
            continuous, mean_score = fit_continuous(
                predictors[is_continuous],
                numeric_count,
                y,
                response.step,
                weights,
                settings.seed,
                device,
            )
            score += mean_score * rows.weights[is_continuous].sum()
    score -= np.log(response.spike_width) * rows.weights[~is_continuous].sum()
    return RegressionModel(rows.x_columns, response, shares, classifier, continuous), float(score)


def _describe_response(rows: TrainingRows, settings: Settings) -> Response:
    """Find the rounding, the point masses and the counts of y, as a fit without x does."""
    name = settings.y[0]
    low, high = bounds = settings.get_limits(name)
    if rows.y_levels:
        return Response(
            np.arange(len(rows.y_levels.labels), dtype=float), 1, 1, True, bounds, bounds
        )
    marginal = _fit_marginal(rows, settings)
    if marginal.is_discrete:
        low = max(low, 0) if rows.y.min() >= 0 else low
        has_zeros = low == 0 and np.average(rows.y == 0, weights=rows.weights) >= MIN_ZERO_SHARE
        atoms, others = np.zeros(int(has_zeros)), rows.y[(rows.y != 0) | (not has_zeros)]
        if len(others) < MIN_ROWS or np.ptp(others) == 0 or np.ptp(rows.y) == 1:
            atoms = np.unique(rows.y)
        limits = np.ceil(low) + has_zeros - 0.5, np.floor(high) + 0.5
        return Response(atoms, 1, 1, True, limits, bounds)
    distribution = marginal.distribution
    atoms, step = distribution.atom_values, distribution.continuous.recording_steps[-1]
    others = rows.y[~np.isin(rows.y, atoms)]
    if len(others) < MIN_ROWS or (np.ptp(others) == 0 and not step):
        raise InputError(
            f"y={name!r} has too few distinct values for a density given these x. Give more rows, "
            f"or set categorical=[{name!r}]."
        )
    width = distribution.point_masses.width if isinstance(distribution, MixtureDistribution) else 1
    # An atom beyond all other values, such as no rain, is where the continuous part ends.
    low = max([low, *atoms[atoms < others.min()][:1]])
    high = min([high, *atoms[atoms > others.max()][-1:]])
    return Response(atoms, float(step), float(width), False, (low, high), bounds)


def _fit_marginal(rows: TrainingRows, settings: Settings) -> FitResult:
    name = settings.y[0]
    resolution = get_column_setting(settings.resolution, name)
    own = {key: value for key, value in settings if key in ("discrete", "atoms")}
    own |= {"y": name, "resolution": "auto" if resolution is None else resolution}
    own |= {"bounds": {name: (settings.bounds or {}).get(name, (None, None))}}
    dataset = DatasetCache(lambda: iter([{name: rows.y}]), warns=False)
    return fit_one(dataset, parse_settings(own | {"correlation_time": 1}), "cpu")
