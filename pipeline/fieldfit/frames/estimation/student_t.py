"""A robust location and scale: the maximum-likelihood fit of Student's t distribution."""

from fieldfit_kernels.arrays.batch import dot
from fieldfit_kernels.backend import Array, namespace

DEGREES_OF_FREEDOM = 4
"""The usual compromise between efficiency on Gaussian rows and resistance to outliers."""
ITERATION_COUNT = 6
"""From a robust start, this brings the estimates well within their sampling error."""
MAX_STANDARD_SCORE = 1e50
"""Outliers are clipped to this many scales, so that their squares do not overflow."""


def fit_student_t(
    values: Array, weights: Array, start: tuple[Array, Array], min_scale: Array | float
) -> tuple[Array, Array]:
    """Return the location and the scale, (member,), of `values`, (member, row).

    The iteration is expectation-maximisation from the location and the scale `start`.
    """
    xp, (location, scale) = namespace(values), start
    for _ in range(ITERATION_COUNT):
        scale = xp.maximum(scale, min_scale)
        limit = MAX_STANDARD_SCORE * scale[:, None]
        scores = xp.minimum(xp.maximum(values - location[:, None], -limit), limit) / scale[:, None]
        precisions = weights / (DEGREES_OF_FREEDOM + scores**2)
        total = precisions.sum(axis=1)
        shift = dot(precisions, scores, 1) / total
        location = location + scale * shift
        scale = scale * xp.sqrt(dot(precisions, (scores - shift[:, None]) ** 2, 1) / total)
    return location, xp.maximum(scale, min_scale)
