"""The log determinant for clumped data under a smooth prior, from inducing cells, on the host.

Clumped data constrain a few combinations of very many modes. A pivoted Cholesky factor of the prior
covariance between the occupied cells, K⁻¹ ≈ RᵀR, finds them. The remainder is positive
semidefinite, so the log determinant exceeds ln det(I + R H Rᵀ) by at most tr(K⁻¹H) − tr(R H Rᵀ).
"""

from functools import reduce

import numpy as np
from scipy import linalg

from fieldfit_kernels import cost_model
from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.inference.logdet_block import RankedHessian, get_tolerance
from fieldfit_kernels.inference.logdet_lanczos import draw_signs
from fieldfit_kernels.objectives.softmax import SoftmaxHessian

PIVOTS_PER_ROUND = 48
"""Enough for efficient matrix products, and few enough that the pivots are seldom redundant."""
SKETCH_SIZE = 8
"""Draws from the remainder, whose mean square estimates its diagonal for choosing pivots."""
MAX_FACTOR_ENTRIES, MAX_CHUNK_ENTRIES = 2**26, 2**21
"""Limit the factor to 512 MiB, and the fields that are transformed together to 16 MiB."""
DROPPED_TRACE = 0.1
"""In nats: about what the lightest cells, which are left to the remainder, may add to it."""
MIN_RELATIVE_PIVOT = 1e-11
"""A smaller fraction of the prior's variance is rounding error."""


def estimate_logdet_low_rank(ranked: RankedHessian, max_time: float, seed: int) -> float | None:
    """Return the log determinant of a batch of one, or None if it takes over `max_time` ns."""
    hessian, lattice, rng = ranked.hessian, ranked.hessian.lattice, np.random.default_rng(seed)
    prior_variance = (hessian.scale**2).sum() / lattice.volume
    cells = _find_occupied_cells(hessian.cell_weights.ravel(), DROPPED_TRACE / prior_variance)
    if not len(cells):
        return None
    weights = hessian.cell_weights.ravel()[cells]
    max_rank = cost_model.find_affordable_rank(len(cells), lattice.size, max_time)
    max_rank = min(max_rank, MAX_FACTOR_ENTRIES // len(cells), len(cells))
    factor, gram, rank = np.empty((max_rank, len(cells))), np.zeros((max_rank, max_rank)), 0
    noise = draw_signs(lattice, SKETCH_SIZE, rng, np)[:, 0]
    sketch = lattice.to_cells(noise, hessian.scale).reshape(SKETCH_SIZE, -1)[:, cells]
    remainder, previous_bound = float(ranked.data_diagonal.sum()), 0.0
    while rank < max_rank:
        # The largest of these keys are a sample without replacement, weighted by the remainder.
        keys = weights * (sketch**2).sum(axis=0) / rng.exponential(size=len(cells))
        pivots = np.argsort(-keys)[: min(PIVOTS_PER_ROUND, max_rank - rank)]
        rows = _compute_covariance_rows(hessian, cells[pivots], cells)
        rows -= factor[:rank, pivots].T @ factor[:rank]
        upper, order, count, _ = linalg.lapack.dpstrf(
            rows[:, pivots], tol=MIN_RELATIVE_PIVOT * prior_variance
        )
        if not count:
            return None
        order, inverse = order[:count] - 1, linalg.inv(np.triu(upper[:count, :count])).T
        new = slice(rank, rank + count)
        rank += count
        factor[new] = inverse @ rows[order]
        sketch -= (inverse @ sketch[:, pivots[order]].T).T @ factor[new]
        weighted = _apply_data_hessian(factor[new], weights, cells // lattice.y_size)
        gram[new, :rank] = weighted @ factor[:rank].T
        previous, remainder = remainder, remainder - float(np.trace(gram[new, new]))
        lower, _ = linalg.lapack.dpotrf(gram[:rank, :rank] + np.eye(rank), lower=True)
        lower_bound = 2 * np.log(lower.diagonal()).sum()
        gap = remainder + ranked.negligible_trace[0]
        # Each round gains a larger share of what it takes from the remainder, and never all of it.
        share = np.clip((lower_bound - previous_bound) / (previous - remainder), 0, 1)
        if (1 - share) * gap / 2 <= get_tolerance(lower_bound):
            return float(lower_bound + (1 + share) * gap / 2)
        # The remainder falls ever more slowly, so this is the best that the other rounds can do.
        best_remainder = remainder * (remainder / previous) ** ((max_rank - rank) / count)
        if best_remainder / 8 > get_tolerance(2 * max(lower_bound, ranked.tails[0, 0])):
            return None
        previous_bound = lower_bound
    return None


def _find_occupied_cells(weights: np.ndarray, dropped_weight: float) -> np.ndarray:
    """Return the sorted indices of `weights`, less the smallest ones up to `dropped_weight`."""
    order = np.argsort(weights)
    return np.asarray(np.sort(order[weights[order].cumsum() > dropped_weight]))


def _compute_covariance_rows(
    hessian: SoftmaxHessian, row_cells: np.ndarray, column_cells: np.ndarray
) -> np.ndarray:
    """Return the prior covariance between the flat indices `row_cells` and `column_cells`."""
    lattice, variances, bases = hessian.lattice, hessian.scale**2, []
    for index, cells in enumerate(np.unravel_index(row_cells, lattice.shape)):
        axis = lattice.axes[index]
        impulses = 1.0 * (cells[:, None] == np.arange(axis.cell_count))
        basis = axis.to_modes(impulses, -1, lattice.mode_shape[index])
        bases.append(
            append_axes(basis.reshape(len(cells), *[1] * index, -1), lattice.ndim - 1 - index)
        )
    rows = np.empty((len(row_cells), len(column_cells)))
    chunk_size = max(1, MAX_CHUNK_ENTRIES // lattice.size)
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        fields = lattice.to_cells(reduce(np.multiply, [basis[chunk] for basis in bases]), variances)
        rows[chunk] = fields.reshape(len(fields), -1).take(column_cells, axis=1)
    return rows


def _apply_data_hessian(fields: np.ndarray, weights: np.ndarray, x_cells: np.ndarray) -> np.ndarray:
    """Return `weights` times `fields`, (count, cell), centred within each run of `x_cells`."""
    _, starts, lengths = np.unique(x_cells, return_index=True, return_counts=True)
    means = np.add.reduceat(weights * fields, starts, axis=1) / np.add.reduceat(weights, starts)
    return np.asarray(weights * (fields - means.repeat(lengths, axis=1)))
