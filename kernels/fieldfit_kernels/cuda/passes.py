"""GPU versions of the functions of the same names in `arrays`, which define them in NumPy."""

import numpy as np

from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.cuda.launch import LaunchConfig, plan_launch, to_periodic_rows


def dot(values: Array, weights: Array | None, ndim: int) -> Array:
    """Return Σ `values` · `weights` over the last `ndim` axes. None stands for weights of 1."""
    xp = namespace(values)
    if weights is not None and weights.shape != values.shape:
        shape = np.broadcast_shapes(values.shape, weights.shape)
        if weights.size > values.size:
            values, weights = weights, values
        values = xp.broadcast_to(values, shape)
    config = plan_launch(values.shape, ndim)
    partial = _compute_partial_dots(config, xp.ascontiguousarray(values, float), weights, ndim)
    return (
        partial.reshape(values.shape[:-ndim])
        if config.chunks_per_row == 1
        else dot(partial, None, 1)
    )


def softmax(field: Array, y_ndim: int) -> tuple[Array, Array]:
    """Return the softmax of `field` over its last `y_ndim` axes, and the log normalizers."""
    xp, config = namespace(field), plan_launch(field.shape, y_ndim)
    field, partial = xp.ascontiguousarray(field, float), None
    if config.chunks_per_row > 1:
        partial = xp.empty((config.row_count, config.chunks_per_row))
        config.launch("passes", "log_sum_exp", field, partial)
    mass, log_total = xp.empty(field.shape), xp.empty(field.shape[:-y_ndim] + (1,) * y_ndim)
    config.launch("passes", "softmax", field, partial, mass, log_total)
    return mass, log_total


def apply_softmax_hessian(change: Array, mass: Array, cell_weights: Array, y_ndim: int) -> Array:
    """Return `cell_weights` · (`change` − Σ `mass` · `change`), summing over `y_ndim` axes."""
    xp, config = namespace(change), plan_launch(change.shape, y_ndim)
    change, result = xp.ascontiguousarray(change, float), xp.empty(change.shape)
    partial = (
        _compute_partial_dots(config, change, mass, y_ndim) if config.chunks_per_row > 1 else None
    )
    weights = (
        *to_periodic_rows(mass, change.shape, y_ndim),
        *to_periodic_rows(cell_weights, change.shape, y_ndim),
    )
    config.launch("passes", "apply_softmax_hessian", change, *weights, partial, result)
    return result


def multiply_add(factor: Array, change: Array, base: Array, out: Array | None) -> Array:
    """Return `factor` · `change` + `base`. The last two have one shape, and `out` is contiguous."""
    xp, shape = namespace(change), change.shape
    # If the factor is constant along some trailing axes, they make a row with one factor.
    sizes = enumerate(reversed(factor.shape))
    constant_ndim = next((count for count, size in sizes if size > 1), factor.ndim)
    ndim = constant_ndim or factor.ndim
    factor_shape = shape[:-ndim] + (1,) * ndim if constant_ndim else shape
    factors, stride = to_periodic_rows(factor, factor_shape, ndim), 0 if constant_ndim else 1
    out = xp.empty(shape) if out is None else out
    change, base = xp.ascontiguousarray(change, float), xp.ascontiguousarray(base, float)
    plan_launch(shape, ndim).launch("passes", "multiply_add", *factors, stride, change, base, out)
    return out


def _compute_partial_dots(
    config: LaunchConfig, values: Array, weights: Array | None, ndim: int
) -> Array:
    partial = namespace(values).empty((*values.shape[:-ndim], config.chunks_per_row))
    weighting = (None, 1) if weights is None else to_periodic_rows(weights, values.shape, ndim)
    config.launch("passes", "dot", values, *weighting, partial)
    return partial
