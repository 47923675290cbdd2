"""Batched Cholesky factors against dense linear algebra, on every device."""

import numpy as np
import pytest

from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.arrays.cholesky import Cholesky
from fieldfit_kernels.backend import to_host


def make_positive_definite(batch_size, size):
    roots = np.random.default_rng(size).standard_normal((batch_size, size, size))
    return roots @ roots.mT + np.eye(size)


@pytest.mark.parametrize(("batch_size", "size"), [(1, 1), (5, 7), (2, 230)])
def test_solves_determinant_and_inverse_diagonal_match_dense(xp, batch_size, size):
    matrices = make_positive_definite(batch_size, size)
    lower, factor = np.linalg.cholesky(matrices), Cholesky.factorize(xp.asarray(matrices.copy()))
    for leading_shape in [(), (3, 2)]:
        vectors = np.random.default_rng(0).standard_normal((*leading_shape, batch_size, size))
        on_device = xp.asarray(vectors.copy())
        for actual, matrix in [
            (factor.solve(on_device), matrices),
            (factor.solve_triangular(on_device), lower),
            (factor.solve_triangular(on_device, transposed=True), lower.mT),
        ]:
            expected = np.linalg.solve(matrix, vectors[..., None])[..., 0]
            np.testing.assert_allclose(to_host(actual), expected, atol=1e-10)
    determinants = to_host(factor.compute_log_pivots()).sum(axis=1)
    np.testing.assert_allclose(determinants, np.linalg.slogdet(matrices)[1])
    diagonals = np.linalg.inv(matrices).diagonal(0, 1, 2)
    np.testing.assert_allclose(to_host(factor.compute_inverse_diagonal()), diagonals)
    last = select_members(factor, xp.asarray([batch_size - 1]))
    np.testing.assert_allclose(to_host(last.compute_inverse_diagonal()), diagonals[-1:])


@pytest.mark.parametrize("size", [6, 310])
@pytest.mark.parametrize("invalid_entry", [1e4, np.nan])
def test_failed_member_is_reported_and_others_are_unaffected(xp, size, invalid_entry):
    matrices, vectors = make_positive_definite(3, size), np.ones((3, size))
    expected = np.linalg.solve(matrices, vectors[..., None])[..., 0]
    matrices[1, 2, 4] = matrices[1, 4, 2] = invalid_entry
    expected[1] = 1
    factor = Cholesky.factorize(xp.asarray(matrices))
    np.testing.assert_allclose(to_host(factor.solve(xp.asarray(vectors))), expected, atol=1e-9)
    assert to_host(factor.has_failed).tolist() == [False, True, False]
    assert np.isnan(to_host(factor.compute_log_pivots())).all(axis=1).tolist() == [
        False,
        True,
        False,
    ]
