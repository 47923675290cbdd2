"""Tuning of the hyperparameters by stochastic variational inference on blocks of rows.

Point estimates overfit small tables. So each gradient is taken at a draw from a diagonal Gaussian
posterior, whose precision is the prior's plus the variance of the gradient.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fieldfit.regression.process.covariance import Covariance
from fieldfit.regression.process.encoding import Features
from fieldfit.regression.process.gradient import Loss, compute_gradient
from fieldfit.regression.process.hyperparameters import GroupPrior, Hyperparameters, build_priors
from fieldfit_kernels.backend import namespace, to_host

STEP_COUNT, LEARNING_RATE = 100, 0.15
"""Adam's steps, and its rate in the first half of them. The rate then falls linearly."""
MOMENTUM_RATE, SQUARE_RATE, FISHER_RATE = 0.2, 0.05, 0.1
"""The weight of the newest gradient in its running mean, mean square and variance."""
MIN_GRADIENT_NORM = 1e-6
"""Adam's ε."""
CLUSTER_COUNT = 4
"""A block holds the neighbours of this many random rows, and as many random rows as one cluster.
Neighbours show the short lengths at the density of the whole table, and random rows the trends."""
MIN_BLOCK_SIZE, GROWTH_SHARE = 128, 0.7
"""Blocks grow from this size during this share of the steps, since early steps need no detail."""
STEPS_PER_SEARCH = 10
"""Neighbours are searched for this many steps at once, since that embeds the whole table."""
INITIAL_DEVIATION_RATIO, MAX_INITIAL_DEVIATION, MAX_DEVIATION = 0.3, 0.1, 1.0
"""Limits of the posterior deviation: at first relative to the prior's and absolute, then always."""
HIERARCHY_START, HIERARCHY_RATE, HIERARCHY_RANGE = 15, 0.2, (0.05, 2.0)
"""From this step, a hierarchical deviation moves at this rate towards its evidence estimate,
within this range of its initial value."""


@dataclass
class _Posterior:
    """The variational posterior and Adam's running moments, as flat vectors."""

    mean: np.ndarray
    deviation: np.ndarray
    momentum: np.ndarray
    square: np.ndarray
    fisher: np.ndarray


def tune_covariance(
    features: Features,
    indicator_columns: np.ndarray,
    loss: Loss,
    rows: np.ndarray,
    max_block_size: int,
    rng: np.random.Generator,
) -> Covariance:
    """Return the covariance at the posterior mean given `rows`."""
    priors = build_priors(features, loss.prior)
    layout = Hyperparameters(**{name: prior.mean for name, prior in priors.items()})

    def broadcast(values: Iterable[float | np.ndarray]) -> np.ndarray:
        pairs = zip(values, layout, strict=True)
        return np.concatenate([np.broadcast_to(v, group.shape).ravel() for v, group in pairs])

    prior_mean, deviation = layout.to_vector(), broadcast(p.deviation for p in priors.values())
    step_factors = broadcast(prior.step_factor for prior in priors.values())
    initial_deviation = np.minimum(INITIAL_DEVIATION_RATIO * deviation, MAX_INITIAL_DEVIATION)
    state = _Posterior(prior_mean.copy(), initial_deviation, *np.zeros((3, len(prior_mean))))
    blocks: list[np.ndarray] = []
    for step in range(1, STEP_COUNT + 1):
        if not blocks:
            current = Covariance(layout.replace_values(state.mean), indicator_columns)
            growth = min(1, step / (GROWTH_SHARE * STEP_COUNT))
            size = MIN_BLOCK_SIZE * (max_block_size / MIN_BLOCK_SIZE) ** growth
            blocks = _sample_blocks(current, features, rows, int(size) | 1, rng)
        block = blocks.pop()
        noise = np.minimum(state.deviation, MAX_DEVIATION) * rng.standard_normal(len(state.mean))
        drawn = Covariance(layout.replace_values(state.mean + noise), indicator_columns)
        share = len(block) / len(rows)
        gradient = compute_gradient(drawn, features, loss, block).to_vector() / share
        gradient += (state.mean - prior_mean) / deviation**2
        _update_moments(state, gradient, step, share)
        state.deviation = (state.fisher + deviation**-2) ** -0.5
        state.mean -= np.minimum(step_factors, 2 * deviation) * _compute_adam_step(state, step)
        if step > HIERARCHY_START:
            groups = map(layout.replace_values, (state.mean, state.deviation, deviation))
            for prior, *arrays in zip(priors.values(), *groups, strict=True):
                _update_prior_deviation(prior, *arrays)
    return Covariance(layout.replace_values(state.mean), indicator_columns)


def _update_moments(state: _Posterior, gradient: np.ndarray, step: int, share: float) -> None:
    """Add a `gradient`, which is scaled up from this `share` of the rows, to the moments."""
    state.momentum += MOMENTUM_RATE * (gradient - state.momentum)
    state.square += SQUARE_RATE * (gradient**2 - state.square)
    variance = (gradient - state.momentum) ** 2 * share
    state.fisher += max(FISHER_RATE, 1 / step) * (variance - state.fisher)


def _compute_adam_step(state: _Posterior, step: int) -> np.ndarray:
    rate = LEARNING_RATE * min(1, 2 * (STEP_COUNT + 2 - step) / STEP_COUNT)
    momentum = state.momentum / (1 - (1 - MOMENTUM_RATE) ** step)
    norm = np.sqrt(state.square / (1 - (1 - SQUARE_RATE) ** step))
    return np.asarray(rate * momentum / (norm + MIN_GRADIENT_NORM))


def _update_prior_deviation(
    prior: GroupPrior, mean: np.ndarray, posterior_deviation: np.ndarray, deviation: np.ndarray
) -> None:
    """Move the prior `deviation` of a hierarchical group towards MacKay's estimate, in place."""
    if prior.is_hierarchical:
        determined_count = np.sum(1 - (posterior_deviation / deviation) ** 2)
        estimate = np.sqrt((np.sum(mean**2) + 1e-6) / (determined_count + 1e-3))
        updated = deviation * (estimate / deviation) ** HIERARCHY_RATE
        deviation[...] = updated.clip(*np.multiply(HIERARCHY_RANGE, prior.deviation))


def _sample_blocks(
    covariance: Covariance,
    features: Features,
    rows: np.ndarray,
    block_size: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return `STEPS_PER_SEARCH` subsets of `rows`, each of an odd size of at most `block_size`."""
    if len(rows) <= block_size:
        odd_count = len(rows) - 1 + len(rows) % 2
        return [rng.permutation(rows)[:odd_count] for _ in range(STEPS_PER_SEARCH)]
    xp, cluster_size = namespace(features.linear), block_size // (CLUSTER_COUNT + 1)
    points = covariance.embed(features).select_rows(xp.asarray(rows))
    centres = xp.asarray(rng.integers(len(rows), size=STEPS_PER_SEARCH * CLUSTER_COUNT))
    similarities = to_host(covariance.compute_correlations(points.select_rows(centres), points))
    nearest = np.argpartition(-similarities, cluster_size, axis=1)[:, :cluster_size]
    blocks = []
    for clusters in nearest.reshape(STEPS_PER_SEARCH, -1):
        priority = rng.random(len(rows))
        priority[clusters] = -1
        blocks.append(rows[np.argpartition(priority, block_size)[:block_size]])
    return blocks
