"""A parametric model of the two tails of a y axis, which extrapolates beyond the extreme rows.

The model gives the cumulative hazard, −ln P(beyond), at each distance past a threshold. Its *shape*
is 0 for an exponential tail. A positive shape ξ is a generalised Pareto tail, which falls as
distance^(−1/ξ). A negative one is a Weibull-type tail, such as a Gaussian's, which falls faster
than an exponential but never ends.
"""

from typing import NamedTuple

import numpy as np

from fieldfit_kernels.backend import Array, namespace

SIGNS = np.array([-1.0, 1.0])
"""The direction of the lower and of the upper tail."""
ANCHOR_HAZARD = float(np.log(5))
"""A tail's length is its distance to this hazard. No other single quantile of an exponential tail
estimates its scale as well."""
MIN_WEIBULL_EXPONENT, MIN_PARETO_SHAPE, MAX_LOG_HAZARD_RATIO = 0.05, 1e-9, 30.0
"""They keep the powers finite."""


class TailModel(NamedTuple):
    """The lower and the upper tail. Each array has shape ([member,] 2)."""

    threshold: Array
    """Where the model starts, in the units of the input of the axis's `CdfTransform`."""
    length: Array
    """The distance past `threshold` at which the hazard has grown by `ANCHOR_HAZARD`."""
    threshold_hazard: Array
    """−ln of the fraction of the rows that are past `threshold`."""
    row_count: Array
    """The number of those rows, or 0 if the tail was not fitted."""
    shape: Array
    shape_error: Array
    """The posterior mean and standard deviation of the shape."""


def compute_hazard(distance: Array, shape: Array, threshold_hazard: Array) -> Array:
    """Return the growth of the hazard over `distance` ≥ 0, in tail lengths."""
    xp = namespace(distance)
    pareto_shape = xp.maximum(shape, MIN_PARETO_SHAPE)
    # The quantile is linear in hazard^exponent: 1 is an exponential tail, and 1/2 a Gaussian one.
    exponent = xp.exp(xp.minimum(shape, 0) * threshold_hazard).clip(MIN_WEIBULL_EXPONENT, 1)
    is_pareto = shape >= 0
    power = xp.where(is_pareto, pareto_shape, exponent)
    anchor = xp.where(is_pareto, ANCHOR_HAZARD, xp.log1p(ANCHOR_HAZARD / threshold_hazard))
    growth = xp.log1p(xp.expm1(power * anchor) * distance) / power
    weibull_hazard = threshold_hazard * xp.expm1(xp.minimum(growth, MAX_LOG_HAZARD_RATIO))
    return xp.where(is_pareto, growth, weibull_hazard)
