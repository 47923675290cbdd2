"""Softmax over y and its Hessian: the passes over all cells that a solve repeats most."""

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, dot
from fieldfit_kernels.arrays.threads import run_threaded
from fieldfit_kernels.backend import Array, is_on_host
from fieldfit_kernels.cuda import passes as cuda


def softmax(field: Array, y_ndim: int) -> tuple[Array, Array]:
    """Return e^φ / Σ e^φ and ln Σ e^φ, for φ = `field`, summing over its last `y_ndim` axes."""
    if not is_on_host(field):
        return cuda.softmax(field, y_ndim)
    y_axes = tuple(range(-y_ndim, 0))
    maximum = field.max(axis=y_axes, keepdims=True)
    mass = run_threaded(np.subtract, field, maximum)
    run_threaded(np.exp, mass, out=mass)
    total = mass.sum(axis=y_axes, keepdims=True)
    return run_threaded(np.multiply, mass, 1 / total, out=mass), maximum + np.log(total)


def apply_softmax_hessian(change: Array, mass: Array, cell_weights: Array, y_ndim: int) -> Array:
    """Return `cell_weights` · (δ − Σ `mass` · δ) for δ = `change`, summing over `y_ndim` axes."""
    if not is_on_host(change):
        return cuda.apply_softmax_hessian(change, mass, cell_weights, y_ndim)
    weighted = run_threaded(np.subtract, change, append_axes(dot(mass, change, y_ndim), y_ndim))
    return run_threaded(np.multiply, weighted, cell_weights, out=weighted)
