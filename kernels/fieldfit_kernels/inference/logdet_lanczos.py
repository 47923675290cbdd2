"""The part of a log determinant that a preconditioner misses, by stochastic Lanczos quadrature.

With the Hessian A and its preconditioner M = L Lᵀ, ln det A = ln det M + tr ln B for B = L⁻¹ A L⁻ᵀ.
B has a unit diagonal, so vᵀ(B − I)v has mean zero over probes v and serves as a control variate.
Each member stops adding steps and probes by its own results alone.
"""

import math
from types import EllipsisType, ModuleType
from typing import NamedTuple

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, dot, select_members, sum_trailing_axes
from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace, to_host
from fieldfit_kernels.inference.logdet_block import RankedHessian, get_tolerance
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.member_blocks import MemberPreconditioner
from fieldfit_kernels.objectives.observed import ObservedHessian
from fieldfit_kernels.objectives.softmax import SoftmaxHessian

STEPS_PER_LEVEL, MAX_LEVELS = 3, 60
"""The quadrature is evaluated, with a round trip, after each level of steps."""
PROBES_PER_ROUND, MAX_ROUNDS = 8, 128
HOST_CHUNK_ENTRIES, GPU_CHUNK_ENTRIES = 2**21, 2**27
"""Limits the entries of the probes that are processed together."""
ERROR_BOUND_SIGMAS = 3.5
"""The error bound of a random estimate, in standard errors."""
MIN_EIGENVALUE = 1e-12
"""Rounding can make a Ritz value negative once the recurrence has broken down."""


class _Samples(NamedTuple):
    """The results of some probes (v), of shape (probe, batch), on the host."""

    controls: np.ndarray
    """vᵀ(B − I)v."""
    estimates: np.ndarray
    """vᵀ ln(B) v."""


def estimate_logdet_lanczos(ranked: RankedHessian, sizes: np.ndarray, seed: int) -> np.ndarray:
    """Return each member's log determinant, with a preconditioner block of `sizes` modes."""
    hessian, xp, ndim = ranked.hessian, namespace(ranked.data_diagonal), ranked.hessian.lattice.ndim
    modes, factor = ranked.factorize_blocks(sizes)
    preconditioner = MemberPreconditioner(modes, factor, 1 + ranked.data_diagonal)
    log_pivots = modes.scatter(xp.log(preconditioner.diagonal), factor.compute_log_pivots())
    base = to_host(sum_trailing_axes(log_pivots, ndim)) + ranked.negligible_trace
    result, members = np.empty(len(sizes)), np.arange(len(sizes))
    samples, rng = _Samples(*np.empty((2, 0, len(sizes)))), np.random.default_rng(seed)
    for _ in range(MAX_ROUNDS):
        signs = draw_signs(hessian.lattice, PROBES_PER_ROUND, rng, xp)
        member_entries = max(hessian.scale.size, hessian.mass.size)
        chunk_entries = HOST_CHUNK_ENTRIES if is_on_host(signs) else GPU_CHUNK_ENTRIES
        chunk_size = max(1, chunk_entries // member_entries)
        chunks = [
            _run_lanczos(hessian, preconditioner, signs[start : start + chunk_size], base[members])
            for start in range(0, len(signs), chunk_size)
        ]
        samples = _Samples(*map(np.concatenate, zip(samples, *chunks, strict=True)))
        if isinstance(hessian, ObservedHessian):  # its diagonal is an estimate, so B's is not 1
            samples.controls[...] = 0
        mean, error_bound = _compute_controlled_mean(samples)
        result[members] = base[members] + mean
        remaining = np.flatnonzero(error_bound > get_tolerance(result[members]))
        if not len(remaining):
            break
        if len(remaining) < len(members):
            members, samples = members[remaining], _Samples(*(s[:, remaining] for s in samples))
            hessian = select_members(hessian, remaining)
            preconditioner = select_members(preconditioner, remaining)
    return result


def draw_signs(lattice: Lattice, count: int, rng: np.random.Generator, xp: ModuleType) -> Array:
    """Return ±1 of shape (count, 1, *mode_shape), the same under any truncation of `lattice`."""
    full_shape = tuple(axis.mode_count for axis in lattice.axes)
    bits = rng.integers(2, size=(count, 1, *full_shape), dtype=bool)
    leading: tuple[EllipsisType | slice, ...] = (..., *map(slice, lattice.mode_shape))
    return 2.0 * xp.asarray(bits[leading].copy()) - 1


def _compute_controlled_mean(samples: _Samples) -> tuple[np.ndarray, np.ndarray]:
    """Return each member's mean estimate, adjusted by the controls, and its error bound."""
    centred = samples.controls - samples.controls.mean(axis=0)
    slope = (centred * samples.estimates).sum(axis=0) / ((centred**2).sum(axis=0) + TINY)
    adjusted = samples.estimates - slope * samples.controls
    standard_error = adjusted.std(axis=0, ddof=2) / math.sqrt(len(adjusted))
    return adjusted.mean(axis=0), ERROR_BOUND_SIGMAS * standard_error


def _run_lanczos(
    hessian: SoftmaxHessian, preconditioner: MemberPreconditioner, signs: Array, base: np.ndarray
) -> _Samples:
    """Run each probe until its quadrature converges. `base` is ln det M, (batch,)."""
    xp, ndim = namespace(signs), hessian.lattice.ndim
    vector = signs * (hessian.scale > 0)
    squared_norm = dot(vector, vector, ndim)
    vector /= append_axes(xp.sqrt(squared_norm) + TINY, ndim)
    previous, beta, coefficients = 0.0, xp.zeros(squared_norm.shape), []
    squared_norm = to_host(squared_norm)
    estimates, is_active = np.full(squared_norm.shape, np.inf), np.ones(squared_norm.shape, bool)
    for level in range(1, MAX_LEVELS + 1):
        for _ in range(STEPS_PER_LEVEL):
            product, _ = hessian.matvec(preconditioner.solve_triangular(vector, transposed=True))
            product = preconditioner.solve_triangular(product)
            alpha = dot(vector, product, ndim)
            product -= append_axes(alpha, ndim) * vector + append_axes(beta, ndim) * previous
            beta = xp.sqrt(dot(product, product, ndim))
            previous, vector = vector, product / append_axes(beta + TINY, ndim)
            coefficients.append(xp.stack([alpha, beta]))
        alphas, betas = to_host(xp.stack(coefficients, axis=-1))
        previous_estimates = estimates.copy()
        log_entries = _apply_gauss_rule(alphas[is_active], betas[is_active])
        estimates[is_active] = squared_norm[is_active] * log_entries
        # An estimate falls towards its limit, at worst as one over the square of the steps.
        remaining_decrease = (previous_estimates - estimates) * (level + 1)
        is_active &= remaining_decrease > get_tolerance(base + estimates) / 2
        if not is_active.any():
            break
    return _Samples(squared_norm * (alphas[..., 0] - 1), estimates)


def _apply_gauss_rule(alphas: np.ndarray, betas: np.ndarray) -> np.ndarray:
    """Return (ln T)₀₀ for tridiagonal matrices T with diagonal `alphas` and subdiagonal `betas`."""
    identity = np.eye(alphas.shape[1])
    nodes, vectors = np.linalg.eigh(
        alphas[:, None] * identity + betas[:, None] * np.eye(len(identity), k=-1)
    )
    return np.asarray((vectors[:, 0] ** 2 * np.log(nodes.clip(MIN_EIGENVALUE))).sum(axis=1))
