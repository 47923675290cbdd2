"""One or several processes over the same rows, with out-of-sample predictions of those rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldfit.regression.process.covariance import Embedding
from fieldfit.regression.process.encoding import FeatureEncoder, Features
from fieldfit.regression.process.gradient import Loss
from fieldfit.regression.process.prediction import (
    Prediction,
    SolvedProcess,
    Validation,
    solve_process,
)
from fieldfit.regression.process.tuning import tune_covariance
from fieldfit_kernels.backend import Device, get_device_namespace

MEMBER_COUNT, MAX_ENSEMBLE_ROWS = 3, 2000
"""Up to this many rows, hyperparameters overfit. Each member is then tuned without one fold, whose
residuals are therefore out of sample."""
ENSEMBLE_BLOCK_SIZE, SINGLE_BLOCK_SIZE = 480, 540
"""The most rows in a gradient. Larger blocks resemble the final solve more, and cost the square."""
MAX_PREDICTED_ROWS = 30_000
"""The later stages have few parameters, and learn nothing from more rows than this."""
NOISE_TABLE_SIZE = 2048
"""Posterior draws reuse the random numbers of training rows whose indices differ by this."""


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Processes that share their training rows, which are in random order."""

    predictors: np.ndarray
    weights: np.ndarray
    encoder: FeatureEncoder
    members: tuple[SolvedProcess, ...]

    def predict(self, predictors: np.ndarray) -> list[Prediction]:
        """Return each member's prediction for `predictors`, of shape (row, column)."""
        features = self.encoder.encode(predictors)
        return [
            member.predict(training, self.weights, member.covariance.embed(features))
            for member, training in zip(self.members, self._embeddings, strict=True)
        ]

    def sample_errors(
        self, predictors: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return `SolvedProcess.sample_errors` for each member, with `shape` draws of each row."""
        features, size = self.encoder.encode(predictors), min(len(self.weights), NOISE_TABLE_SIZE)
        return [
            member.sample_errors(
                training,
                self.weights,
                member.covariance.embed(features),
                rng.normal(size=(size, *shape)),
            )
            for member, training in zip(self.members, self._embeddings, strict=True)
        ]

    @cached_property
    def _embeddings(self) -> list[Embedding]:
        features = self.encoder.encode(self.predictors)
        return [member.covariance.embed(features) for member in self.members]


def fit_ensemble(
    predictors: np.ndarray,
    numeric_count: int,
    weights: np.ndarray,
    loss: Loss,
    compute_targets: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
    device: Device,
) -> tuple[Ensemble, list[Validation], list[Validation]]:
    """Return the ensemble, and each member's predictions of single rows and of gaps.

    `compute_targets` maps the tuned parameters of `loss` to the targets of all rows.
    """
    encoder = FeatureEncoder.from_predictors(predictors, numeric_count)
    features = Features(*map(get_device_namespace(device).asarray, encoder.encode(predictors)))
    rows = np.arange(len(predictors))
    if len(rows) <= MAX_ENSEMBLE_ROWS:
        folds = [rows % MEMBER_COUNT == fold for fold in range(MEMBER_COUNT)]
        splits, block_size = [(~fold, fold) for fold in folds], ENSEMBLE_BLOCK_SIZE
    else:
        splits, block_size = [(rows >= 0, rows < MAX_PREDICTED_ROWS)], SINGLE_BLOCK_SIZE
    members, singles, gaps = [], [], []
    for is_tuned, is_predicted in splits:
        covariance = tune_covariance(
            features, encoder.indicator_columns, loss, rows[is_tuned], block_size, rng
        )
        targets = compute_targets(covariance.parameters.loss_parameters)
        points = covariance.embed(features)
        member, single, gap = solve_process(covariance, points, targets, weights, is_predicted)
        members.append(member)
        singles.append(single)
        gaps.append(gap)
    ensemble = Ensemble(predictors, weights, encoder, tuple(members))
    return ensemble, singles, gaps
