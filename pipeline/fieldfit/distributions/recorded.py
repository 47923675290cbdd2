"""What an instrument records of a distribution: its values with errors, exposed, or censored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fieldfit.distributions.base import RowDistribution
from fieldfit.distributions.lattice import MIN_DENSITY, LatticeDistribution
from fieldfit.distributions.queries import compute_cdf, compute_logpdf
from fieldfit.observations import Rows
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.recorded_cells import BLUR_FLOOR
from fieldfit_kernels.observation import apply_blur

CLASSES_PER_E_FOLD = {1: 16, 2: 6}
"""Rows share a blur if their errors agree to the inverse of this, by the number of y. With one y,
that changes the log density of a row two errors from a spike by at most 0.1."""
MIN_TAIL_PROBABILITY = 1e-15
"""One minus a CDF has no digits left below this."""


def blur_distribution(
    distribution: LatticeDistribution, deviations: Sequence[float] | np.ndarray
) -> LatticeDistribution:
    """Return the distribution of y plus Gaussian errors of `deviations`, mirrored at the bounds.

    The frame must be linear in y, as that of a fit with `error` is.
    """
    axes, x_ndim = distribution.axes, distribution.x_ndim
    lattice = Lattice(axes[:x_ndim], axes[x_ndim:])
    widths = np.asarray(deviations) * distribution.frame.compute_central_slopes()
    values = apply_blur(lattice, widths[None], distribution.values[None, None].astype(float))[0, 0]
    return replace(distribution, values=values.clip(0) + BLUR_FLOOR)


def expose_distribution(
    distribution: LatticeDistribution, log_exposure: np.ndarray
) -> LatticeDistribution:
    """Multiply `distribution` by an exposure on its lattice, and renormalise it at each x."""
    values = distribution.values * np.exp(log_exposure)
    values /= values.mean(axis=tuple(range(-distribution.y_ndim, 0)), keepdims=True)
    return replace(distribution, values=values)


def iter_recorded_distributions(
    distribution: RowDistribution, rows: Rows, log_exposure: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, RowDistribution]]:
    """Yield indices into the `rows` of one dataset, and the distribution of their recorded y.

    `log_exposure` is applied after each blur. Without errors, `distribution` must include it.
    """
    if not rows.errors:
        yield np.arange(len(rows)), distribution
        return
    assert isinstance(distribution, LatticeDistribution)  # `error` excludes every other kind
    errors = np.stack(rows.errors, axis=1)
    cell_counts = np.array(distribution.values.shape[distribution.x_ndim :])
    widths = errors * distribution.frame.compute_central_slopes() * cell_counts  # in cells
    classes = np.rint(np.arcsinh(widths) * CLASSES_PER_E_FOLD[distribution.y_ndim]).astype(int)
    codes = np.ravel_multi_index(tuple(classes.T), classes.max(axis=0, initial=0) + 1)
    order = np.argsort(codes, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(rows) else ():
        recorded = blur_distribution(distribution, np.sqrt((errors[indices] ** 2).mean(axis=0)))
        if log_exposure is not None:
            recorded = expose_distribution(recorded, log_exposure)
        yield indices, recorded


def compute_log_likelihoods(
    distribution: RowDistribution, rows: Rows, log_exposure: np.ndarray | None = None
) -> np.ndarray:
    """Return the log density of each recorded value, or the log probability beyond its limit."""
    log_likelihoods = np.empty(len(rows))
    for indices, recorded in iter_recorded_distributions(distribution, rows, log_exposure):
        part = rows[indices]
        terms = compute_logpdf(recorded, part.values)
        if part.sides is not None:
            below = compute_cdf(recorded, part.values)
            tails = np.where(
                part.sides > 0, (1 - below).clip(MIN_TAIL_PROBABILITY), below.clip(MIN_DENSITY)
            )
            terms = np.where(part.sides == 0, terms, np.log(tails))
        log_likelihoods[indices] = terms
    return log_likelihoods
