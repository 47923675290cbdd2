"""Multinomial logistic regression with a ridge penalty, by L-BFGS."""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special

FOLD_COUNT = 5
PENALTIES = (300.0, 30.0, 3.0, 0.3, 0.03)
"""Prior precisions, tried in turn until the cross-validated loss rises."""
MAX_ITERATIONS, TOLERANCE = 60, 1e-6


def minimize_log_loss(
    compute_logits: Callable[[np.ndarray], np.ndarray],
    backpropagate: Callable[[np.ndarray], np.ndarray],
    classes: np.ndarray,
    weights: np.ndarray,
    penalty: float,
    start: np.ndarray,
) -> np.ndarray:
    """Return the coefficients that minimise the weighted log loss plus `penalty` ‖·‖² / 2.

    `compute_logits` is affine, with results of shape (row, class). `backpropagate` is its adjoint.
    """
    rows = np.arange(len(classes))

    def compute_energy(vector: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = special.log_softmax(compute_logits(vector.reshape(start.shape)), axis=1)
        by_logits = np.exp(log_probabilities)
        by_logits[rows, classes] -= 1
        energy = penalty * (vector @ vector) / 2 - weights @ log_probabilities[rows, classes]
        return energy, backpropagate(weights[:, None] * by_logits).ravel() + penalty * vector

    options = {"maxiter": MAX_ITERATIONS, "ftol": TOLERANCE}
    result = optimize.minimize(
        compute_energy, start.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return np.asarray(result.x).reshape(start.shape)


def fit_logistic(
    design: np.ndarray, offsets: np.ndarray, classes: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return coefficients (feature, class), and each row's logits as fitted without its fold.

    `offsets` are added to the logits in the fit, and are not part of the result.
    """
    rows = np.arange(len(design))
    solutions = np.zeros((FOLD_COUNT, design.shape[1], len(offsets)))
    best_loss, best = np.inf, (solutions[0], np.zeros((len(rows), len(offsets))))
    for penalty in PENALTIES:
        logits = np.empty((len(rows), len(offsets)))
        for fold in range(FOLD_COUNT):
            is_fitted = rows % FOLD_COUNT != fold
            fitted = design[is_fitted]
            solutions[fold] = minimize_log_loss(
                lambda coefficients, fitted=fitted: offsets + fitted @ coefficients,  # type: ignore[misc]
                fitted.T.dot,
                classes[is_fitted],
                weights[is_fitted],
                penalty,
                solutions[fold],
            )
            logits[~is_fitted] = design[~is_fitted] @ solutions[fold]
        loss = -weights @ special.log_softmax(offsets + logits, axis=1)[rows, classes]
        if loss >= best_loss:
            break
        best_loss, best = loss, (solutions.mean(axis=0), logits)
    return best
