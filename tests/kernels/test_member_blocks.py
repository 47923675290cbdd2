"""Blocks with their own modes for each member, and the solve and evidence that use them."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.inference.evidence_gradient import compute_evidence_and_gradient
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.member_blocks import BlockRule, MemberModes, compute_member_blocks
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.optimize.member_solve import solve_members
from fieldfit_kernels.priors import MaternPrior
from fieldfit_kernels.solve import Method, solve

EDGES = st.sampled_from(["free", "reflect", "zero", "periodic"])


@st.composite
def lattices(draw):
    x_ndim, y_ndim = draw(st.integers(0, 2)), draw(st.integers(1, 2))
    max_cell_count = {1: 20, 2: 9, 3: 4, 4: 3}[x_ndim + y_ndim]
    axes = [Axis(draw(st.integers(2, max_cell_count)), draw(EDGES)) for _ in range(x_ndim + y_ndim)]
    return Lattice(tuple(axes[:x_ndim]), tuple(axes[x_ndim:]))


def build_prior(xp, log_hyperparameters):
    *lengths, amplitude, smoothness, trend = np.exp(log_hyperparameters).T
    return MaternPrior(*map(xp.asarray, (np.stack(lengths, axis=1), amplitude, smoothness, trend)))


@settings(max_examples=30)
@given(lattices(), st.integers(0, 99))
def test_blocks_match_the_dense_hessian(xp, lattice, seed):
    rng, size = np.random.default_rng(seed), math.prod(lattice.mode_shape)
    counts = xp.asarray(rng.poisson(3.0, (3, *lattice.shape)).astype(float))
    variances, z, ratios = map(xp.asarray, rng.random((3, 3, *lattice.mode_shape)))
    objective = SoftmaxObjective.from_counts(lattice, counts, variances)
    hessian = objective.compute_curvature(objective.evaluate(z))
    units = xp.asarray(np.eye(size).reshape(size, 1, *lattice.mode_shape).repeat(3, axis=1))
    dense = to_host(hessian.matvec(units)[0]).reshape(size, 3, size).transpose(1, 0, 2)

    modes = MemberModes.select_strongest(ratios, BlockRule(0.5, 30, np.inf, 30))
    blocks = to_host(compute_member_blocks(hessian, modes))
    for block, matrix, own_ratios in zip(blocks, dense, to_host(ratios), strict=True):
        flat = own_ratios.ravel()
        indices = np.sort([index for index in np.argsort(-flat)[:30] if flat[index] > 0.5])
        expected = np.eye(len(block))
        if len(indices):
            expected[: len(indices), : len(indices)] = matrix[np.ix_(indices, indices)]
        np.testing.assert_allclose(block, expected, atol=1e-8)


def test_modes_tied_at_the_size_limit_are_all_left_out(xp):
    ratios = xp.asarray(np.array([[9.0, 5.0, 5.0 + 1e-12, 1.0], [9.0, 5.0, 4.0, 1.0]]))
    modes = MemberModes.select_strongest(ratios, BlockRule(0.0, 1, 2.0, 2))
    assert to_host(modes.is_valid).tolist() == [[True, False], [True, True]]


def test_solve_and_evidence_do_not_depend_on_the_batch(xp):
    lattice, rng = Lattice((Axis(8, "free"),), (Axis(12, "free"),)), np.random.default_rng(0)
    rates = np.exp(3 * np.sin(np.arange(8)[:, None] / 3 + np.arange(12) / 2))
    counts = xp.asarray(rng.poisson(rates * np.array([0.05, 1, 1e4])[:, None, None]) * 1.0)
    log_hyperparameters = np.log([[2, 1, 1, 4, 5], [0.5, 0.2, 3, 2, 5], [0.1, 0.1, 9, 1, 5]])

    def evaluate(members):
        prior = build_prior(xp, log_hyperparameters[members])
        objective = SoftmaxObjective.from_counts(lattice, counts[members], prior.variances(lattice))
        iterate = solve_members(objective, 0 * objective.scale, xp.full(len(members), 0.05))
        jacobian = prior.compute_log_variance_jacobian(lattice)
        return objective, iterate, compute_evidence_and_gradient(objective, iterate, jacobian, 0)

    objective, iterate, together = evaluate(np.arange(3))
    exact = solve(lattice, counts, objective.scale**2, Method(tolerance=1e-8)).solution.iterate
    np.testing.assert_allclose(to_host(iterate.energy), to_host(exact.energy), atol=0.5, rtol=0)
    for member in np.arange(3)[:, None]:
        _, alone_iterate, alone = evaluate(member)
        expected_field = to_host(select_members(iterate, member).field)
        np.testing.assert_allclose(to_host(alone_iterate.field), expected_field, atol=1e-6)
        for actual, expected in zip(alone, together, strict=True):
            np.testing.assert_allclose(actual, expected[member], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shape", [(13,), (4, 7)])
def test_evidence_gradient_matches_finite_differences(shape):
    axes = tuple(Axis(cell_count, "free") for cell_count in shape)
    lattice = Lattice(axes[:-1], axes[-1:])
    counts = np.random.default_rng(0).poisson(2, (1, *shape)) * 1.0

    def estimate(log_hyperparameters):
        prior = build_prior(np, log_hyperparameters[None])
        result = solve(lattice, counts, prior.variances(lattice), Method(tolerance=1e-12))
        jacobian = prior.compute_log_variance_jacobian(lattice)
        return compute_evidence_and_gradient(
            result.objective, result.solution.iterate, jacobian, 0, 0.0, probe_count=64
        )

    origin = np.log([*[0.1] * len(shape), 3.0, 0.8, 2.0])
    differences = [
        estimate(origin + step).log_evidence - estimate(origin - step).log_evidence
        for step in 1e-3 * np.eye(len(origin))
    ]
    np.testing.assert_allclose(
        estimate(origin).gradient[0], np.ravel(differences) / 2e-3, atol=0.01
    )
