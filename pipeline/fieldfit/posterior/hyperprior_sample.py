"""An importance sample of a fit's free hyperparameters: the priors among which its chains move."""

from typing import NamedTuple

import numpy as np

from fieldfit.fitting.hyperparameters import Hyperprior

PROPOSAL_SCALE = 0.65
"""The logistic proposal's scale in posterior standard deviations, which makes it 1.2 as wide."""
MAX_NEWTON_STEP = 2.0
"""How far the proposal's centre may lie from the fit's hyperparameters, in standard deviations."""
HYPERCUBE_COUNT = 64
"""Enough Latin hypercubes to fill the sample when most of the proposal lies beyond a limit."""


class HyperparameterSample(NamedTuple):
    """Vectors of log hyperparameters, with ln(hyperprior / proposal) for each."""

    log_hyperparameters: np.ndarray
    """(prior, parameter)."""
    log_weights: np.ndarray
    """(prior,)."""


def sample_hyperparameters(
    hyperprior: Hyperprior,
    start: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    count: int,
    seed: int,
) -> HyperparameterSample:
    """Return `count` vectors around the maximum of the hyperparameters' posterior.

    `gradient` and `curvature` are those of the log evidence at `start`. The proposal is a Latin
    hypercube of a logistic distribution, whose tails are heavier than a skewed posterior's.
    """
    rng, free = np.random.default_rng(seed), np.flatnonzero(hyperprior.is_free)
    precision = (curvature + np.diag(hyperprior.precision))[np.ix_(free, free)]
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    covariance_root = eigenvectors / np.sqrt(eigenvalues.clip(hyperprior.precision.min()))
    covariance_root = covariance_root @ eigenvectors.T  # symmetric, so no sign is arbitrary
    step = (gradient - hyperprior.precision * (start - hyperprior.mean))[free] @ covariance_root
    centre = start.copy()
    centre[free] += covariance_root @ step / max(1, np.linalg.norm(step) / MAX_NEWTON_STEP)

    strata = rng.random((HYPERCUBE_COUNT, count, len(free))).argsort(axis=1).reshape(-1, len(free))
    levels = (strata + rng.uniform(0.1, 0.9, strata.shape)) / count
    vectors = np.tile(hyperprior.clip(centre), (len(levels), 1))
    vectors[:, free] += PROPOSAL_SCALE * np.log(levels / (1 - levels)) @ covariance_root
    valid = np.flatnonzero((vectors == hyperprior.clip(vectors)).all(axis=1))
    if not len(valid):
        return HyperparameterSample(np.tile(start, (count, 1)), np.zeros(count))
    selected = np.resize(valid, count)
    vectors, levels = vectors[selected], levels[selected]
    log_proposal = np.log(levels * (1 - levels)).sum(axis=1)
    return HyperparameterSample(vectors, hyperprior.compute_log_density(vectors) - log_proposal)
