"""The probabilities of classes: the categories of y, or its point masses and the rest.

The process predicts each class's indicator. A logistic regression then combines those predictions
with the classes of similar rows and with a linear model, all of them out of sample.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from fieldfit.regression.logistic import fit_logistic, minimize_log_loss
from fieldfit.regression.process.encoding import Features
from fieldfit.regression.process.ensemble import MAX_PREDICTED_ROWS, Ensemble, fit_ensemble
from fieldfit.regression.process.gradient import LossGradient
from fieldfit.regression.process.hyperparameters import GroupPrior
from fieldfit.regression.process.prediction import NEIGHBOUR_COUNTS, Prediction
from fieldfit_kernels.backend import Device

PSEUDO_COUNT = 0.5
"""Jeffreys' prior of the overall shares."""
SHARE_FLOOR = 0.1
"""The soft minimum of a predicted indicator, relative to its class's share, before a logarithm."""
STACKING_PENALTY = 4.0
"""The prior precision of the coefficients that correct the process's own logits."""


@dataclass(frozen=True, eq=False)
class SoftmaxLoss:
    """The `Loss` of logits that are linear in the predicted, standardised indicators.

    Its parameters are the log of the common slope, and then an offset for each class.
    """

    classes: np.ndarray
    weights: np.ndarray
    shares: np.ndarray

    @property
    def prior(self) -> GroupPrior:
        return GroupPrior(np.append(0.5, np.log(self.shares)), 1.0, 0.5)

    @cached_property
    def deviations(self) -> np.ndarray:
        """The standard deviation of each class's indicator."""
        variances = self.shares * (1 - self.shares)
        deviations: np.ndarray = np.sqrt(variances)
        return deviations

    def compute_targets(self, parameters: np.ndarray, rows: np.ndarray) -> np.ndarray:
        indicators = self.classes[rows, None] == np.arange(len(self.shares))
        return np.asarray((indicators - self.shares) / self.deviations)

    def compute_logits(self, parameters: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Return the logits for predicted targets `means`, of shape (row, class)."""
        return np.asarray(parameters[1:] + np.exp(parameters[0]) * means)

    def differentiate(
        self, parameters: np.ndarray, rows: np.ndarray, residuals: np.ndarray, variances: np.ndarray
    ) -> LossGradient:
        means, slope = self.compute_targets(parameters, rows) - residuals, np.exp(parameters[0])
        by_logits = special.softmax(self.compute_logits(parameters, means), axis=1)
        by_logits[np.arange(len(rows)), self.classes[rows]] -= 1
        by_logits *= self.weights[rows, None]
        by_parameters = np.append(slope * (by_logits * means).sum(), by_logits.sum(axis=0))
        return LossGradient(-slope * by_logits, np.zeros(len(rows)), by_parameters)

    def backpropagate(
        self, parameters: np.ndarray, rows: np.ndarray, by_targets: np.ndarray
    ) -> np.ndarray:
        return np.zeros(len(parameters))


@dataclass(frozen=True, eq=False)
class Classifier:
    """P(class | x) as an equal mixture over the members of `ensemble`."""

    ensemble: Ensemble
    classes: np.ndarray
    """Of the training rows."""
    shares: np.ndarray
    linear_coefficients: np.ndarray
    """(feature, class)."""
    stacking_coefficients: np.ndarray
    """One for each term, and then an offset for each class."""

    def predict(self, predictors: np.ndarray) -> np.ndarray:
        """Return the probabilities for `predictors`, of shape (row, class)."""
        loss = SoftmaxLoss(self.classes, self.ensemble.weights, self.shares)
        linear = _build_design(self.ensemble.encoder.encode(predictors)) @ self.linear_coefficients
        probabilities = []
        pairs = zip(self.ensemble.members, self.ensemble.predict(predictors), strict=True)
        for member, prediction in pairs:
            terms = _build_terms(
                loss, member.covariance.parameters.loss_parameters, prediction, linear
            )
            logits = _combine_terms(terms, self.stacking_coefficients)
            probabilities.append(special.softmax(logits, axis=1))
        return np.asarray(np.mean(probabilities, axis=0))


def estimate_shares(classes: np.ndarray, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Return the posterior mean of each class's overall probability."""
    counts = np.bincount(classes, weights, class_count) + PSEUDO_COUNT
    return np.asarray(counts / counts.sum())


def fit_classifier(
    predictors: np.ndarray,
    numeric_count: int,
    classes: np.ndarray,
    shares: np.ndarray,
    weights: np.ndarray,
    seed: int,
    device: Device,
) -> tuple[Classifier, float]:
    """Fit `classes`, of rows in random order. Also return their mean LOO log probability."""
    loss, all_rows = SoftmaxLoss(classes, weights, shares), np.arange(len(classes))
    ensemble, singles, _ = fit_ensemble(
        predictors,
        numeric_count,
        weights,
        loss,
        lambda parameters: loss.compute_targets(parameters, all_rows),
        np.random.default_rng(seed),
        device,
    )
    member_rows, predictions = zip(*singles, strict=True)
    first = slice(MAX_PREDICTED_ROWS)
    design = _build_design(ensemble.encoder.encode(predictors[first]))
    coefficients, linear = fit_logistic(design, np.log(shares), classes[first], weights[first])
    member_terms = [
        _build_terms(loss, member.covariance.parameters.loss_parameters, prediction, linear[rows])
        for member, rows, prediction in zip(ensemble.members, member_rows, predictions, strict=True)
    ]
    terms, rows = np.concatenate(member_terms, axis=1), np.concatenate(member_rows)
    stacking = minimize_log_loss(
        lambda vector: _combine_terms(terms, vector),
        lambda by_logits: np.append(np.tensordot(terms, by_logits), by_logits.sum(axis=0)),
        classes[rows],
        weights[rows],
        STACKING_PENALTY,
        np.zeros(len(terms) + len(shares)),
    )
    log_probabilities = special.log_softmax(_combine_terms(terms, stacking), axis=1)
    score = np.average(
        log_probabilities[np.arange(len(rows)), classes[rows]], weights=weights[rows]
    )
    return Classifier(ensemble, classes, shares, coefficients, stacking), float(score)


def _build_design(features: Features) -> np.ndarray:
    return np.hstack([np.ones((len(features.linear), 1)), features.linear, features.indicators])


def _build_terms(
    loss: SoftmaxLoss, parameters: np.ndarray, prediction: Prediction, linear: np.ndarray
) -> np.ndarray:
    """Return candidate logits, of shape (term, row, class). The first are the process's own."""
    ratios = 1 + prediction.mean * loss.deviations / loss.shares
    terms = [
        loss.compute_logits(parameters, prediction.mean),
        np.log((ratios + np.hypot(ratios, 2 * SHARE_FLOOR)) / 2),
        linear,
    ]
    starts = len(loss.shares) * np.arange(len(linear))[:, None]
    for count in NEIGHBOUR_COUNTS:
        nearest = prediction.neighbours[:, :count]
        cells, weights = (starts + loss.classes[nearest]).ravel(), loss.weights[nearest].ravel()
        counts = np.bincount(cells, weights, linear.size).reshape(linear.shape)
        terms.append(np.log1p(counts / loss.shares))
    return np.array(terms)


def _combine_terms(terms: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    slopes, offsets = np.split(coefficients, [len(terms)])
    return np.asarray(terms[0] + np.tensordot(slopes, terms, 1) + offsets)
