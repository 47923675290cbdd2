"""How much each x matters: the log likelihood per row that is lost when its values are shuffled."""

import numpy as np

from fieldfit.distributions.queries import compute_logpdf, draw_samples
from fieldfit.fitting.result import FitResult
from fieldfit.regression.result import AnyResult

SAMPLE_COUNT = 16
"""Values of y for each row. They come from the fit, which need not hold the observed ones."""
LATTICE_EXAMPLE_COUNT = 4096
MAX_LOSS = 100.0
"""Of one value, in nats, so that a density that underflows does not decide the mean."""


def compute_relevance(fit: AnyResult) -> np.ndarray:
    """Return, for each x, the mean Kullback-Leibler divergence that shuffling it causes."""
    rng = np.random.default_rng(0)
    x = _sample_lattice_x(fit, rng) if isinstance(fit, FitResult) else fit.example_x
    samples = draw_samples(fit.distribution, x, SAMPLE_COUNT, rng)
    y = list(samples.reshape(-1, samples.shape[-1]).T)

    def score_samples(given: list[np.ndarray]) -> np.ndarray:
        return compute_logpdf(fit.distribution, [v.repeat(SAMPLE_COUNT) for v in given] + y)

    original, losses = score_samples(x), []
    for index, values in enumerate(x):
        shuffled = [*x[:index], np.roll(values, 1), *x[index + 1 :]]  # the order is random
        losses.append(np.minimum(original - score_samples(shuffled), MAX_LOSS).mean())
    return np.asarray(np.maximum(losses, 0))


def _sample_lattice_x(fit: FitResult, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the centres of random x cells, in proportion to their counts."""
    frame = fit.distribution.continuous.frame
    counts = fit.problem.counts.sum(axis=tuple(range(frame.x_ndim, len(frame.transforms))))
    cells = rng.choice(counts.size, LATTICE_EXAMPLE_COUNT, p=counts.ravel() / counts.sum())
    axes = zip(frame.transforms, np.unravel_index(cells, counts.shape), counts.shape, strict=False)
    return [transform.inverse((index + 0.5) / size, None) for transform, index, size in axes]
