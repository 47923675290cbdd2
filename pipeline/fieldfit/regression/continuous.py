"""The model of a continuous y: its location, then the scale and the shape of the residuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from fieldfit.regression.components import Components
from fieldfit.regression.extrapolation import Extrapolation, fit_extrapolation, measure_isolation
from fieldfit.regression.process.ensemble import Ensemble, fit_ensemble
from fieldfit.regression.process.prediction import Prediction, Validation
from fieldfit.regression.scale import ScaleModel, build_scale_features, fit_scale
from fieldfit.regression.shape import ShapeInputs, ShapeModel, fit_shape
from fieldfit.regression.warp import Warp, WarpedStudentLoss
from fieldfit_kernels.backend import TINY, Device

RANK_SCORES = np.linspace(-3, 3, 33)
RANK_LEVELS = special.ndtr(RANK_SCORES)
MIN_RANK_DEVIATION = 0.25
"""Ranks are those under a Gaussian at least this wide, in units of the targets or of the log scale.
Among rows with equal x, a LOO mean falls slightly as the row's own y rises. Exact ranks would
magnify that, and so reveal y."""
MAX_RESIDUAL = 3.0
"""In predictive deviations: limits the influence of an outlier on the shrinkage."""


@dataclass(frozen=True, eq=False)
class MemberScaling:
    """What makes one member's predictions comparable with those of the others."""

    warp: Warp
    location_quantiles: np.ndarray
    typical_deviation: float
    centre: float
    """The mean of the targets."""
    shrinkage: float
    """The share of a prediction's distance from `centre` that held-out rows did not confirm."""

    def shrink_mean(self, prediction: Prediction) -> Prediction:
        """Return `prediction` with its mean moved towards `centre`."""
        return prediction._replace(
            mean=prediction.mean - self.shrinkage * (prediction.mean - self.centre)
        )


@dataclass(frozen=True, eq=False)
class ContinuousModel:
    """p(y|x) as an equal mixture over the members of `ensemble`."""

    ensemble: Ensemble
    y: np.ndarray
    """Of the training rows. Rounded values are spread uniformly over their step."""
    scalings: tuple[MemberScaling, ...]
    scale: ScaleModel
    extrapolation: Extrapolation
    scale_quantiles: np.ndarray
    shape: ShapeModel

    def predict(self, predictors: np.ndarray) -> list[Components]:
        """Return each member's densities for `predictors`, of shape (row, column)."""
        predictions = self.ensemble.predict(predictors)
        return [self.build_components(*pair)[0] for pair in enumerate(predictions)]

    def build_components(
        self, member: int, prediction: Prediction
    ) -> tuple[Components, ShapeInputs]:
        """Return the densities for the `prediction` of one `member`, and what shaped them."""
        scaling, degrees = self.scalings[member], self.scale.degrees
        prediction = scaling.shrink_mean(prediction)
        summary = _summarize(prediction, scaling, self._targets[member], self.ensemble.weights)
        log_ratios = self.scale.predict(summary.scale_features)
        log_ratios += self.extrapolation.predict(measure_isolation(prediction))
        inputs = summary.build_shape_inputs(log_ratios, self.scale_quantiles)
        scale = prediction.deviation * np.exp(log_ratios)
        heights = self.shape.predict(inputs, degrees)
        return Components(scaling.warp, degrees, prediction.mean, scale[:, None], heights), inputs

    @cached_property
    def _targets(self) -> list[np.ndarray]:
        return [scaling.warp.forward(self.y)[0] for scaling in self.scalings]


def fit_continuous(
    predictors: np.ndarray,
    numeric_count: int,
    recorded_y: np.ndarray,
    step: float,
    weights: np.ndarray,
    seed: int,
    device: Device,
) -> tuple[ContinuousModel, float]:
    """Fit `recorded_y`, which was rounded to `step`. Also return the mean LOO log density.

    The rows must be in random order.
    """
    rng = np.random.default_rng(seed)
    y = recorded_y + step * rng.uniform(-0.5, 0.5, len(recorded_y))
    linear = Warp.from_values(y)
    loss = WarpedStudentLoss(linear, linear.clip_outliers(y), weights)

    def compute_targets(parameters: np.ndarray) -> np.ndarray:
        return loss.build_warp(parameters).forward(linear.clip_outliers(recorded_y))[0][:, None]

    ensemble, singles, gaps = fit_ensemble(
        predictors, numeric_count, weights, loss, compute_targets, rng, device
    )
    member_rows, predictions = zip(*singles, strict=True)
    warps = [loss.build_warp(m.covariance.parameters.loss_parameters) for m in ensemble.members]
    scalings = _fit_scalings(warps, loss, member_rows, predictions)
    pooled, pooled_residuals, pooled_weights = _pool_members(singles, scalings, y, weights)
    scale, log_ratios = fit_scale(pooled.scale_features, pooled_residuals, pooled_weights)
    # The LOO ratio depends on the row's own residual. As an input it would reveal that residual.
    fitted_ratios = scale.predict(pooled.scale_features)
    scale_quantiles = _compute_rank_quantiles(pooled.log_deviations + fitted_ratios)
    inputs = pooled.build_shape_inputs(fitted_ratios, scale_quantiles)
    standardized = pooled_residuals * np.exp(-log_ratios)
    shape = fit_shape(inputs, standardized, pooled_weights, scale.degrees, seed, device)
    in_gaps, gap_residuals, gap_weights = _pool_members(gaps, scalings, y, weights)
    gap_residuals *= np.exp(-scale.predict(in_gaps.scale_features))
    extrapolation = fit_extrapolation(
        pooled.isolation, in_gaps.isolation, gap_residuals, gap_weights, scale.degrees
    )
    model = ContinuousModel(
        ensemble, y, tuple(scalings), scale, extrapolation, scale_quantiles, shape
    )
    densities = [
        model.build_components(member, predictions[member])[0].pdf(y[rows, None])[:, 0]
        for member, rows in enumerate(member_rows)
    ]
    return model, float(
        np.average(np.log(np.concatenate(densities) + TINY), weights=pooled_weights)
    )


def _fit_scalings(
    warps: Sequence[Warp],
    loss: WarpedStudentLoss,
    member_rows: Sequence[np.ndarray],
    predictions: Sequence[Prediction],
) -> list[MemberScaling]:
    """Regress the residuals on the predictions, which removes a signal that is only noise."""
    centres, product, square = [], 0.0, TINY
    for warp, rows, prediction in zip(warps, member_rows, predictions, strict=True):
        targets, means = warp.forward(loss.y)[0], prediction.mean[:, 0]
        centres.append(float(np.average(targets, weights=loss.weights)))
        signals = (means - centres[-1]) / prediction.deviation
        residuals = ((targets[rows] - means) / prediction.deviation).clip(
            -MAX_RESIDUAL, MAX_RESIDUAL
        )
        product += loss.weights[rows] @ (signals * residuals)
        square += loss.weights[rows] @ signals**2
    shrinkage = float(np.clip(-product / square, 0, 1))
    return [
        MemberScaling(
            warp=warp,
            location_quantiles=_compute_rank_quantiles(
                centre + (1 - shrinkage) * (prediction.mean - centre)
            ),
            typical_deviation=float(np.median(prediction.deviation)),
            centre=centre,
            shrinkage=shrinkage,
        )
        for warp, centre, prediction in zip(warps, centres, predictions, strict=True)
    ]


class _Summary(NamedTuple):
    """A `Prediction` in terms that all members share."""

    scale_features: list[np.ndarray]
    log_deviations: np.ndarray
    isolation: np.ndarray
    unscaled: ShapeInputs
    """In units of the predictive deviation, and without scale ranks."""

    def build_shape_inputs(self, log_ratios: np.ndarray, quantiles: np.ndarray) -> ShapeInputs:
        ratios = np.exp(log_ratios)[:, None]
        return self.unscaled._replace(
            scale_ranks=np.interp(self.log_deviations + log_ratios, quantiles, RANK_LEVELS),
            offsets=self.unscaled.offsets / ratios,
            residuals=self.unscaled.residuals / ratios,
        )


def _summarize(
    prediction: Prediction, scaling: MemberScaling, targets: np.ndarray, weights: np.ndarray
) -> _Summary:
    ranks = np.interp(prediction.mean[:, 0], scaling.location_quantiles, RANK_LEVELS)
    offsets = (targets[prediction.neighbours] - prediction.mean) / prediction.deviation[:, None]
    return _Summary(
        build_scale_features(prediction, ranks, offsets, scaling.typical_deviation),
        np.log(prediction.deviation / scaling.typical_deviation),
        measure_isolation(prediction),
        ShapeInputs(
            location_ranks=ranks,
            scale_ranks=np.empty(0),
            offsets=offsets,
            residuals=prediction.neighbour_residuals,
            kriging_weights=prediction.kriging_weights,
            weights=weights[prediction.neighbours],
        ),
    )


def _pool_members(
    validations: Sequence[Validation],
    scalings: Sequence[MemberScaling],
    y: np.ndarray,
    weights: np.ndarray,
) -> tuple[_Summary, np.ndarray, np.ndarray]:
    """Concatenate the members' summaries, standardised residuals and weights."""
    summaries, residuals = [], []
    for (rows, unshrunk), scaling in zip(validations, scalings, strict=True):
        prediction, targets = scaling.shrink_mean(unshrunk), scaling.warp.forward(y)[0]
        summaries.append(_summarize(prediction, scaling, targets, weights))
        residuals.append((targets[rows] - prediction.mean[:, 0]) / prediction.deviation)
    features, log_deviations, isolation, inputs = zip(*summaries, strict=True)
    pooled = _Summary(
        [np.concatenate(group) for group in zip(*features, strict=True)],
        np.concatenate(log_deviations),
        np.concatenate(isolation),
        ShapeInputs(*map(np.concatenate, zip(*inputs, strict=True))),
    )
    return pooled, np.concatenate(residuals), weights[np.concatenate([v.rows for v in validations])]


def _compute_rank_quantiles(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.mean() + max(values.std(), MIN_RANK_DEVIATION) * RANK_SCORES)
