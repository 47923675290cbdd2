"""Trust-region steps for a batch of small maximisation problems with bounds, on the host.

Each member maximises the quadratic model gᵀs − ½ sᵀCs over steps s with |s| <= radius. See Nocedal
and Wright, Numerical Optimization, chapter 4.
"""

from typing import NamedTuple

import numpy as np

DAMPING_VALUES = np.append(0, 2.0 ** np.arange(-3, 40))
"""The Levenberg-Marquardt parameters that are tried in turn, in place of solving for the one whose
step ends on the boundary. The step is then at least half as long as the radius."""
OVERSHOOT_SLOPE_RATIO = -0.3
"""A step overshot if the slope along it fell below this multiple of its initial slope."""
GROWTH_FACTOR, OVERSHOOT_FACTOR = 1.5, 1 / 2
"""After an accepted step: the factor on the radius, or on the step's length if it overshot."""
PAST_MAXIMUM_FACTOR, INCONSISTENT_FACTOR = 1 / 3, 1 / 8
"""After a rejected step, the factor on its length. If the gradient still points along the step, it
contradicts the scores, so one of them is noise and little is left to gain."""


class TrustRegionSteps(NamedTuple):
    """A proposal for each member."""

    steps: np.ndarray
    """(batch, parameter)."""
    predicted_gains: np.ndarray
    """The increase of the quadratic model over `steps`."""
    maximum_gains: np.ndarray
    """Its increase over the Newton step, which ignores the radius."""


def compute_trust_region_steps(
    gradients: np.ndarray, curvatures: np.ndarray, radii: np.ndarray, is_movable: np.ndarray
) -> TrustRegionSteps:
    """Maximise each member's quadratic model within its radius.

    Parameters
    ----------
    gradients, curvatures
        Shapes (batch, parameter) and (batch, parameter, parameter). The curvature is minus the
        Hessian, and must be positive definite.
    radii
        The maximum Euclidean length of each step.
    is_movable
        Shape (batch, parameter). The step is 0 where it is false.

    Examples
    --------
    >>> problem = np.array([[4.0, 1.0]]), 2 * np.eye(2)[None], np.array([3.0])
    >>> compute_trust_region_steps(*problem, np.array([[True, False]])).steps
    array([[2., 0.]])
    """
    eigenvalues, eigenvectors = decompose_curvatures(curvatures, is_movable)
    slopes = np.vecmat(gradients * is_movable, eigenvectors)
    damped_steps = slopes[:, None] / (eigenvalues[:, None] + DAMPING_VALUES[:, None])
    is_inside = np.vecdot(damped_steps, damped_steps) <= radii[:, None] ** 2
    components = damped_steps[np.arange(len(radii)), is_inside.argmax(axis=1)]
    components *= is_inside.any(axis=1, keepdims=True)
    return TrustRegionSteps(
        steps=np.matvec(eigenvectors, components) * is_movable,
        predicted_gains=np.vecdot(components, slopes - eigenvalues * components / 2),
        maximum_gains=np.vecdot(damped_steps[:, 0], slopes) / 2,
    )


def decompose_curvatures(
    curvatures: np.ndarray, is_movable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending eigenvalues and eigenvectors (columns), restricted to `is_movable`.

    Each other parameter gets an eigenvector of its own, and the largest eigenvalue.
    """
    restricted = np.where(is_movable[:, :, None] & is_movable[:, None, :], curvatures, 0.0)
    upper_bounds = 1 + 2 * np.trace(restricted, axis1=1, axis2=2)[:, None]
    restricted += np.eye(is_movable.shape[1]) * (upper_bounds * ~is_movable)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(restricted)
    # Rounding can make the smallest eigenvalue of an ill-conditioned matrix negative.
    return np.maximum(eigenvalues, np.finfo(float).eps * upper_bounds), eigenvectors


def update_radii(
    radii: np.ndarray,
    steps: np.ndarray,
    gradients_before: np.ndarray,
    gradients_after: np.ndarray,
    is_accepted: np.ndarray,
) -> np.ndarray:
    """Return the next radii, from the slopes at both ends of `steps`."""
    lengths = np.linalg.norm(steps, axis=1)
    slopes_before = np.vecdot(steps, gradients_before)
    slopes_after = np.vecdot(steps, gradients_after)
    has_overshot = slopes_after < OVERSHOOT_SLOPE_RATIO * slopes_before
    if_accepted = np.where(has_overshot, OVERSHOOT_FACTOR * lengths, GROWTH_FACTOR * radii)
    if_rejected = lengths * np.where(slopes_after < 0, PAST_MAXIMUM_FACTOR, INCONSISTENT_FACTOR)
    return np.where(is_accepted, if_accepted, if_rejected)
