"""Batched Cholesky factors, A = L Lᵀ. Vectors have shape (..., batch, size)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg import lapack

from fieldfit_kernels.arrays.batch import dot
from fieldfit_kernels.backend import Array, get_scipy_module, is_on_host, namespace

MAX_BATCHED_ROWS_PER_MEMBER = 100
"""A GPU takes matrices one at a time when they have more than this many rows for each member."""
MAX_HOST_INVERSE_SIZE = 160
"""Up to this size, inverting a factor costs a CPU less than LAPACK calls for each solve."""
MAX_DIAGONAL_ERROR = 1e-8
"""The relative error in the diagonal of L Lᵀ above which a factorization has failed."""


@dataclass
class Cholesky:
    """The factors of a batch of symmetric positive definite matrices (A)."""

    lower: Array
    """L, (batch, size, size). On the host, the upper triangle holds leftovers of A."""
    has_failed: Array = None
    """(batch,): which matrices were not positive definite, if they were factorized here."""
    inverse: Array | None = None
    """L⁻¹, kept on a GPU from its first use. A product with it is parallel, and a solve is not."""

    @classmethod
    def factorize(cls, matrices: Array) -> Self:
        """Factorize `matrices`, overwriting them.

        One that fails is marked in `has_failed`, and its log pivots are NaN. Its factor is the
        identity, which is still a valid preconditioner.
        """
        if is_on_host(matrices):
            potrf = lapack.spotrf if matrices.dtype == np.float32 else lapack.dpotrf
            errors = np.array([potrf(matrix.T, overwrite_a=True)[1] for matrix in matrices])
            has_failed = (errors != 0) | np.isnan(matrices[:, -1, -1])
            if has_failed.any():
                matrices[has_failed] = np.eye(matrices.shape[1])
            return cls(matrices, has_failed)
        xp = namespace(matrices)
        lower = _apply_batched(xp.linalg.cholesky, matrices)
        # cuSOLVER reports no error here, and its output after a failure is unspecified.
        error = xp.abs(dot(lower, lower, 1) / matrices.diagonal(0, 1, 2) - 1)
        is_valid = ((error < MAX_DIAGONAL_ERROR) & (lower.diagonal(0, 1, 2) > 0)).all(axis=1)
        return cls(xp.where(is_valid[:, None, None], lower, xp.eye(lower.shape[1])), ~is_valid)

    def compute_log_pivots(self) -> Array:
        """Return 2 ln diag L, (batch, size). Its partial sums are the leading log determinants."""
        xp = namespace(self.lower)
        pivots = 2 * xp.log(self.lower.diagonal(0, 1, 2))
        return (
            pivots
            if self.has_failed is None
            else xp.where(self.has_failed[:, None], xp.nan, pivots)
        )

    def solve_triangular(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L⁻¹ `vectors`, or L⁻ᵀ `vectors` if `transposed`."""
        stacked = vectors.reshape(-1, *vectors.shape[-2:]).transpose(1, 0, 2)
        if is_on_host(vectors) and self.lower.shape[1] > MAX_HOST_INVERSE_SIZE:
            solved = np.empty(stacked.shape)
            for member, lower in enumerate(self.lower):
                solved[member].T[...] = lapack.dtrtrs(
                    lower.T, stacked[member].T, trans=not transposed
                )[0]
        elif transposed:
            solved = stacked @ self._get_inverse()
        else:
            solved = (self._get_inverse() @ stacked.transpose(0, 2, 1)).transpose(0, 2, 1)
        return solved.transpose(1, 0, 2).reshape(vectors.shape)

    def solve(self, vectors: Array) -> Array:
        """Return A⁻¹ `vectors`."""
        return self.solve_triangular(self.solve_triangular(vectors), transposed=True)

    def compute_inverse_diagonal(self) -> Array:
        """Return the diagonal of A⁻¹, (batch, size)."""
        inverse = self._get_inverse()
        if is_on_host(inverse):
            return np.einsum("bij,bij->bj", inverse, inverse)
        return (inverse**2).sum(axis=1)

    def _get_inverse(self) -> Array:
        if self.inverse is None and is_on_host(self.lower):
            self.inverse = self.lower.copy()
            for matrix in self.inverse:
                lapack.dtrtri(matrix.T, overwrite_c=True)
        if self.inverse is None:
            xp, linalg = namespace(self.lower), get_scipy_module(self.lower, "linalg")
            identity = xp.broadcast_to(xp.eye(self.lower.shape[1]), self.lower.shape)
            # CuPy's solution comes column by column, so L⁻ᵀ transposed needs no copy.
            solve = partial(linalg.solve_triangular, trans="T", lower=True)
            transposed = _apply_batched(solve, self.lower, identity)
            self.inverse = xp.ascontiguousarray(transposed.swapaxes(1, 2))
        return self.inverse


def _apply_batched(routine: Callable[..., Array], *stacks: Array) -> Array:
    """Apply a CuPy `routine` to `stacks` of matrices, in a loop if they are few and large."""
    batch_size, size, _ = stacks[0].shape
    if size <= MAX_BATCHED_ROWS_PER_MEMBER * batch_size:
        return routine(*stacks)
    return namespace(stacks[0]).stack(
        [routine(*matrices) for matrices in zip(*stacks, strict=True)]
    )
