"""The batched trust-region step, against a general constrained optimiser."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from fieldfit_kernels.optimize.trust_region import compute_trust_region_steps, update_radii


@settings(max_examples=15)
@given(st.integers(0, 999))
def test_step_is_optimal_for_its_length_and_within_the_radius(seed):
    rng = np.random.default_rng(seed)
    roots, gradients = rng.normal(size=(3, 4, 4)), 5 * rng.normal(size=(3, 4))
    curvatures = roots @ roots.mT + 0.4 * np.eye(4)
    radii, is_movable = np.array([0.1, 1.5, 1e3]), rng.random((3, 4)) < 0.8
    result = compute_trust_region_steps(gradients, curvatures, radii, is_movable)
    assert not result.steps[~is_movable].any()
    for member, step in enumerate(result.steps):

        def compute_loss(s, member=member):
            s = s * is_movable[member]
            return s @ curvatures[member] @ s / 2 - gradients[member] @ s

        length = np.linalg.norm(step)
        ball = {"type": "ineq", "fun": lambda s, length=length: length**2 - s @ s}
        within = optimize.minimize(compute_loss, np.zeros(4), constraints=ball, tol=1e-10)
        free = optimize.minimize(compute_loss, np.zeros(4))
        assert min(radii[member] / 2, np.linalg.norm(free.x)) - 1e-3 <= length <= radii[member]
        assert -compute_loss(step) == pytest.approx(result.predicted_gains[member], abs=1e-9)
        assert result.predicted_gains[member] == pytest.approx(-within.fun, abs=1e-3)
        assert result.maximum_gains[member] == pytest.approx(-free.fun, abs=1e-3)


def test_radius_grows_only_after_an_accepted_step_that_did_not_overshoot():
    ones, slopes_after = np.ones((3, 1)), np.array([[0.5], [-0.9], [-2.0]])
    radii = update_radii(np.ones(3), ones, ones, slopes_after, np.array([True, True, False]))
    assert radii[0] > 1 > radii[1] > radii[2] > 0
