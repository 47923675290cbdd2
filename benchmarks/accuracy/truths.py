"""Synthetic problems. Each returns rows, x first, with their true log density."""

import numpy as np
from scipy import special, stats


def _sample_mixture(rng, row_count, weights, means, scales):
    weights, means, scales = (
        np.broadcast_to(np.transpose(part), (row_count, len(means)))
        for part in (weights, means, scales)
    )
    component = (
        np.arange(row_count),
        (rng.random((row_count, 1)) > weights.cumsum(axis=1)[:, :-1]).sum(axis=1),
    )
    y = rng.normal(means[component], scales[component])
    return y, special.logsumexp(stats.norm.logpdf(y[:, None], means, scales), axis=1, b=weights)


def sample_bimodal(rng, row_count):
    y, log_densities = _sample_mixture(rng, row_count, [0.3, 0.7], [-2, 1], [0.4, 1])
    return y[:, None], log_densities


def sample_lognormal(rng, row_count):
    y = stats.lognorm(1.2).rvs(row_count, rng)
    return y[:, None], stats.lognorm(1.2).logpdf(y)


def sample_heteroscedastic(rng, row_count):
    x = rng.gamma(3, 1, row_count)
    distribution = stats.gamma(4, np.sin(x) * 3, 0.2 + x / 6)
    y = distribution.rvs(random_state=rng)
    return np.c_[x, y], distribution.logpdf(y)


def sample_branching(rng, row_count):
    x = rng.random(row_count)
    y, log_densities = _sample_mixture(
        rng, row_count, [0.2 + 0.6 * x, 0.8 - 0.6 * x], [-3 * x**2, 2 * x], [0.3, 0.5]
    )
    return np.c_[x, y], log_densities


def sample_curved_joint(rng, row_count):
    a, b = rng.normal(size=(2, row_count))
    return np.c_[a, a**2 + b / 2], stats.norm.logpdf(a) + stats.norm.logpdf(b) + np.log(2)


def sample_surface(rng, row_count):
    a, b = rng.uniform(-2, 2, (2, row_count))
    distribution = stats.t(5, np.sin(2 * a) * np.cos(b), 0.2 + 0.1 * (a + 2))
    y = distribution.rvs(random_state=rng)
    return np.c_[a, b, y], distribution.logpdf(y)


PROBLEMS = {
    "bimodal": (sample_bimodal, 0),
    "lognormal": (sample_lognormal, 0),
    "heteroscedastic": (sample_heteroscedastic, 1),
    "branching": (sample_branching, 1),
    "curved joint": (sample_curved_joint, 0),
    "surface": (sample_surface, 2),
}
"""Each problem's sampler, and its number of x columns."""
