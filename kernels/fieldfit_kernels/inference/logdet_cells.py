"""The log determinant under a rough prior, from cells rather than modes.

det(I + K⁻¹H) is also det(I + H^½ K⁻¹ H^½), a matrix between cells, which is factorized whole on a
small lattice. With one x and one y it is a block matrix with one *slab* of y cells for each x. The
data in a few slabs make the next nearly independent of all earlier ones, so short overlapping
windows of slabs give nearly the same Cholesky pivots as the whole matrix.
"""

import math

import numpy as np

from fieldfit_kernels import cost_model
from fieldfit_kernels.arrays.batch import append_axes, sum_trailing_axes
from fieldfit_kernels.arrays.cholesky import Cholesky
from fieldfit_kernels.arrays.softmax import apply_softmax_hessian
from fieldfit_kernels.backend import TINY, Array, namespace, to_host
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.softmax import SoftmaxHessian

MAX_ENTRIES = 2**24
"""Limits the dense matrix, or the band that the windows cover, to 128 MiB."""
CHUNK_ENTRIES = 2**17
"""The dense matrix is built this many entries at a time, which stay in the cache."""
MIN_BANDWIDTH = 3
"""The error bound compares the pivots at the two narrower bandwidths."""
CORRELATION_CUTOFF = 0.6
"""The first bandwidth reaches to where the prior's correlation along x falls to this value."""
MIN_SLAB_COUNT_RATIO = 0.2
"""A slab with a smaller fraction of the counts of some slab on each side is a gap in the data.
Correlations reach across a gap, so the band is not used."""
ERROR_BOUND_FACTOR = 2.5
"""A safety factor on the geometric extrapolation of the band's error."""


def estimate_dense_time(lattice: Lattice) -> float:
    """Return the nanoseconds of `compute_logdet_dense`, or infinity if `lattice` is too large."""
    if lattice.size**2 > MAX_ENTRIES:
        return math.inf
    return cost_model.estimate_dense_logdet_time(lattice.size, math.prod(lattice.mode_shape))


def compute_logdet_dense(hessian: SoftmaxHessian) -> float:
    """Return the exact log determinant of `hessian`, a batch of one."""
    lattice, xp, y_ndim = hessian.lattice, namespace(hessian.mass), len(hessian.lattice.y)
    root_weights, cells = xp.sqrt(hessian.cell_weights), xp.arange(lattice.size)
    matrix, chunk_size = xp.eye(lattice.size), math.ceil(CHUNK_ENTRIES / lattice.size)
    for start in range(0, lattice.size, chunk_size):
        rows = slice(start, start + chunk_size)
        vectors = (cells == cells[rows, None]).reshape(-1, *root_weights.shape) * root_weights
        vectors -= hessian.mass * append_axes(sum_trailing_axes(vectors, y_ndim), y_ndim)
        fields = lattice.to_cells(lattice.to_modes(vectors, hessian.scale), hessian.scale)
        products = apply_softmax_hessian(fields, hessian.mass, root_weights, y_ndim)
        matrix[rows] += products.reshape(len(fields), -1)
    return float(to_host(Cholesky.factorize(matrix[None]).compute_log_pivots().sum()))


def propose_bandwidths(hessian: SoftmaxHessian, max_time: float) -> list[int]:
    """Return the bandwidths, in slabs, for which the band takes under `max_time` nanoseconds.

    The list is empty unless `hessian` is a batch of one, with one x axis and one y axis.
    """
    lattice, xp = hessian.lattice, namespace(hessian.scale)
    if not len(hessian.scale) == len(lattice.x) == len(lattice.y) == 1:
        return []
    x_axis, y_axis = lattice.axes
    slab_count, slab_size = lattice.shape

    def is_quicker(bandwidth: int) -> bool:
        entry_count = 2 * bandwidth * slab_count * slab_size**2
        if 4 * bandwidth > slab_count or entry_count > MAX_ENTRIES:
            return False
        return max_time > cost_model.estimate_banded_logdet_time(
            entry_count, y_axis.mode_count, bandwidth * slab_size
        )

    if not is_quicker(MIN_BANDWIDTH):
        return []
    middle = slab_count // 2
    impulse = x_axis.to_modes(1.0 * (xp.arange(slab_count) == middle), -1)
    covariance = x_axis.to_cells(impulse * (hessian.scale[0] ** 2).sum(axis=1), -1)
    covariance, totals = to_host(xp.stack([covariance, hessian.cell_weights[0].sum(axis=1)]))
    envelope = np.minimum(np.maximum.accumulate(totals), np.maximum.accumulate(totals[::-1])[::-1])
    if x_axis.edge == "periodic":
        envelope = totals.max()
    if (totals < MIN_SLAB_COUNT_RATIO * envelope).any():
        return []
    is_correlated = covariance[middle:] > CORRELATION_CUTOFF * covariance[middle]
    bandwidth = max(MIN_BANDWIDTH, int(is_correlated.sum()))
    return list(filter(is_quicker, (bandwidth, 2 * bandwidth)))


def estimate_logdet_banded(hessian: SoftmaxHessian, bandwidth: int) -> tuple[float, float]:
    """Return the log determinant of `hessian`, a batch of one, and an error bound.

    Each slab is conditioned on at least `bandwidth` earlier ones. The first slabs of a window are
    also the last of the previous window, where they are conditioned on more. The difference shows
    how the error falls with the bandwidth.
    """
    x_axis, band = hessian.lattice.x[0], _compute_band(hessian, 2 * bandwidth)
    slab_count = x_axis.cell_count
    if x_axis.edge == "periodic":
        starts = np.arange(0, slab_count, bandwidth)
    else:
        starts = np.arange(0, slab_count - bandwidth, bandwidth).clip(0, slab_count - 2 * bandwidth)
    windows = (starts[:, None] + np.arange(2 * bandwidth)) % slab_count
    window_pivots = [_compute_window_pivots(band, window.tolist()) for window in windows]
    pivots = to_host(namespace(band).stack(window_pivots))
    best_pivots = np.full(slab_count, np.inf)
    np.minimum.at(best_pivots, windows, pivots)
    previous, last = (pivots - best_pivots[windows]).sum(axis=0)[bandwidth - 2 : bandwidth]
    decrease = max(previous - last, previous / bandwidth, TINY)
    return best_pivots.sum(), ERROR_BOUND_FACTOR * last * previous / decrease


def _compute_band(hessian: SoftmaxHessian, lag_count: int) -> Array:
    """Return the blocks of I + H^½ K⁻¹ H^½, of shape (lag_count, slab, y cell, y cell)."""
    xp, axes = namespace(hessian.mass), hessian.lattice.axes
    slab_count, slab_size = hessian.lattice.shape
    x_basis, y_basis = (axis.to_cells(xp.eye(axis.mode_count), -2) for axis in axes)
    roots = y_basis - (hessian.mass[0] @ y_basis)[:, None]
    roots *= xp.sqrt(hessian.cell_weights[0])[..., None]
    band = xp.empty((lag_count, slab_count, slab_size, slab_size))
    for lag in range(lag_count):
        earlier = (xp.arange(slab_count) - lag) % slab_count
        covariance = (x_basis * x_basis[earlier]) @ hessian.scale[0] ** 2
        scaled = roots[earlier]
        scaled *= covariance[:, None]
        xp.matmul(roots, scaled.transpose(0, 2, 1), out=band[lag])
    band[0] += xp.eye(slab_size)
    return band


def _compute_window_pivots(band: Array, window: list[int]) -> Array:
    """Return the log determinant that each slab of `window` adds to those before it."""
    slab_count, slab_size = len(window), band.shape[-1]
    lower = namespace(band).zeros((slab_count, slab_size, slab_count, slab_size))
    for row, slab in enumerate(window):
        lower[row, :, : row + 1] = band[row::-1, slab].transpose(1, 0, 2)
    factor = Cholesky.factorize(lower.reshape(1, slab_count * slab_size, -1))
    return factor.compute_log_pivots().reshape(slab_count, slab_size).sum(axis=1)
