"""What model selection needs of a MAP field: evidence, its derivatives, discretization error."""

import math
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, dot, sum_trailing_axes
from fieldfit_kernels.arrays.softmax import softmax
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import TINY, Array, namespace, to_host
from fieldfit_kernels.inference.logdet import estimate_diagonal_terms
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.member_blocks import (
    BlockRule,
    MemberModes,
    MemberPreconditioner,
    get_target_block_size,
)
from fieldfit_kernels.objectives.protocols import NormalizedIterate
from fieldfit_kernels.objectives.softmax import SoftmaxHessian, SoftmaxObjective

MIN_BLOCK_RATIO, REQUIRED_BLOCK_RATIO = 0.1, 5.0
"""The diagonal approximation is accurate for a mode below the first precision ratio, and errs by
whole nats for modes above the second."""
MAX_BLOCK_SIZE = 500
PROBE_COUNT = 8
"""Probes of the posterior variance. Their noise then costs the next step about 0.01 nat."""
MAX_LOG_CHANGE = 50
"""Between neighbouring cells. It prevents overflow, far beyond what a lattice resolves."""
MIN_MASS = 1e-30
"""Keeps the logarithm of an empty cell's probability finite."""


class EvidenceEstimate(NamedTuple):
    """A Laplace log evidence and its derivatives by log hyperparameter, on the host."""

    log_evidence: Array
    """(batch,)."""
    gradient: Array
    """(batch, hyperparameter). It includes the change in the determinant as the MAP field moves."""
    curvature: Array
    """(batch, hyperparameter, hyperparameter). It is the average of the observed and the expected
    information, which is positive semidefinite."""


class DiscretizationLoss(NamedTuple):
    """What the finite size of the cells costs, in nats, on the host."""

    loss_per_row: Array
    """(batch, axis): the log likelihood that a new row loses to binning and interpolation."""
    hidden_evidence: Array
    """(batch,): the log evidence that binning removes."""


def compute_evidence_and_gradient(
    objective: SoftmaxObjective,
    iterate: NormalizedIterate,
    jacobian: Array | None,
    seed: int,
    min_block_ratio: float = MIN_BLOCK_RATIO,
    probe_count: int = PROBE_COUNT,
) -> EvidenceEstimate:
    """Estimate the log evidence quickly, with no error bound, and differentiate it.

    A member's results do not depend on the rest of the batch.

    Parameters
    ----------
    objective, iterate
        The objective and its minimum.
    jacobian
        ∂ ln variance / ∂ ln hyperparameter, (hyperparameter, batch, *mode_shape). With None, the
        derivatives are empty.
    seed
        Fixes the random probes of the posterior variance.
    min_block_ratio, probe_count
        Trade speed for accuracy. The results are exact if the block holds every mode, and there
        are as many probes.
    """
    xp, lattice, batch_size = namespace(iterate.z), objective.lattice, len(iterate.z)
    hessian, ndim, z = objective.compute_curvature(iterate), lattice.ndim, iterate.z
    data_diagonal = hessian.compute_data_diagonal()
    target_size = get_target_block_size(lattice)
    rule = BlockRule(min_block_ratio, target_size, REQUIRED_BLOCK_RATIO, MAX_BLOCK_SIZE)
    modes = MemberModes.select_strongest(data_diagonal, rule)
    concentration = _compute_concentration(hessian, modes)
    preconditioner = MemberPreconditioner.from_hessian(hessian, modes, data_diagonal)
    factor = preconditioner.factor
    diagonal_terms = modes.scatter(estimate_diagonal_terms(data_diagonal, concentration), 0)
    logdet = factor.compute_log_pivots().sum(axis=1) + diagonal_terms.sum(axis=lattice.array_axes)
    log_evidence = -iterate.energy - 0.5 * logdet
    if jacobian is None:
        return EvidenceEstimate(
            to_host(log_evidence), np.empty((batch_size, 0)), np.empty((batch_size, 0, 0))
        )

    # The fraction of each mode's prior variance that the data remove.
    variance_reduction = modes.scatter(
        data_diagonal / (1 + concentration * data_diagonal), 1 - factor.compute_inverse_diagonal()
    )
    logdet_gradient = _estimate_logdet_gradient(hessian, preconditioner, probe_count, seed)
    adjoint = preconditioner.solve(logdet_gradient)
    gradient = 0.5 * dot(jacobian, z * (z - adjoint) - variance_reduction, ndim)

    shifts = jacobian * z
    block_shifts = modes.gather(shifts)
    responses = modes.scatter(  # (I − A⁻¹) shifts, for the Hessian A
        shifts * concentration * variance_reduction, block_shifts - factor.solve(block_shifts)
    )
    curvature = 0.5 * dot(shifts[:, None], responses[None], ndim)

    parts = [log_evidence[None], gradient, curvature.reshape(-1, batch_size)]
    packed, count = to_host(xp.concatenate(parts)).T, len(jacobian)  # one round trip
    return EvidenceEstimate(
        log_evidence=packed[:, 0],
        gradient=packed[:, 1 : count + 1],
        curvature=packed[:, count + 1 :].reshape(batch_size, count, count),
    )


def estimate_discretization_error(
    objective: SoftmaxObjective, iterate: NormalizedIterate
) -> DiscretizationLoss:
    """Estimate what the cell size of `objective` costs the density at `iterate`.

    Binning and interpolation each blur the density by a variance of a sixth of a cell squared,
    which adds a twelfth of its second difference.
    """
    loss = _measure_blur(objective.lattice, iterate.mass, objective.totals)
    if objective.observation.log_exposure is not None:
        interpolation_loss = _measure_interpolation_error(objective, iterate)
        loss = loss._replace(loss_per_row=np.maximum(loss.loss_per_row, interpolation_loss))
    if objective.observation.is_local:
        return loss
    # The cells must resolve the true density, but binning acts on the recorded one.
    counts = objective.compute_curvature(iterate).cell_weights
    totals = counts.sum(axis=objective.lattice.y_array_axes, keepdims=True)
    recorded_loss = _measure_blur(objective.lattice, counts / (totals + TINY), totals)
    return loss._replace(hidden_evidence=recorded_loss.hidden_evidence)


def _measure_interpolation_error(objective: SoftmaxObjective, iterate: NormalizedIterate) -> Array:
    """Return half the mean squared error of ln P between the cells, (batch, axis), on the host.

    An exposure can flatten the recorded density, which hides a steep P from `_measure_blur`. The
    mean is over the recorded rows and over P alike, since the mass of P normalizes every row.
    """
    lattice, field, xp = objective.lattice, iterate.field, namespace(iterate.field)
    y_ndim = len(lattice.y)
    true_mass, log_total = softmax(field, y_ndim)
    log_density, weights = field - log_total, objective.totals * (iterate.mass + true_mass) / 2
    losses = []
    for array_axis, axis in zip(lattice.array_axes, lattice.axes, strict=True):
        cells = _list_cells_with_neighbors(axis, xp)
        ratio = 1 - 2 / 12
        for neighbors in (cells[2:], cells[:-2]):
            change = log_density.take(neighbors, axis=array_axis) - log_density
            ratio += xp.exp(xp.minimum(change, MAX_LOG_CHANGE)) / 12
        losses.append(dot(weights, xp.log(ratio) ** 2, lattice.ndim) / 2)
    row_count = sum_trailing_axes(objective.totals, lattice.ndim)
    return to_host(xp.stack(losses, axis=1) / row_count[:, None])


def _list_cells_with_neighbors(axis: Axis, xp: ModuleType) -> Array:
    """Return the indices of the cells of `axis`, with the neighbour beyond each end."""
    cells = xp.arange(-1, axis.cell_count + 1)
    return (
        cells % axis.cell_count if axis.edge == "periodic" else cells.clip(0, axis.cell_count - 1)
    )


def _measure_blur(lattice: Lattice, mass: Array, totals: Array) -> DiscretizationLoss:
    """Return `estimate_discretization_error` for the probabilities `mass` of `totals` rows."""
    xp, mass = namespace(mass), mass + MIN_MASS
    log_mass = xp.log(mass)
    row_count = totals.sum(axis=lattice.array_axes)
    losses, hidden_evidence = [], 0
    for array_axis, axis in zip(lattice.array_axes, lattice.axes, strict=True):
        cells = _list_cells_with_neighbors(axis, xp)
        second_difference = (
            mass.take(cells[2:], axis=array_axis)
            + mass.take(cells[:-2], axis=array_axis)
            - 2 * mass
        )
        blurred_twice, blurred_once = mass + second_difference / 6, mass + second_difference / 12
        divergence = mass * (log_mass - xp.log(blurred_twice)) + second_difference / 6
        losses.append((totals * divergence).sum(axis=lattice.array_axes) / row_count)
        entropy_gain = mass * log_mass - blurred_once * xp.log(blurred_once)
        hidden_evidence += (totals * entropy_gain).sum(axis=lattice.array_axes)
    packed = to_host(xp.stack([*losses, hidden_evidence])).T  # one round trip
    return DiscretizationLoss(loss_per_row=packed[:, :-1], hidden_evidence=packed[:, -1])


def _estimate_logdet_gradient(
    hessian: SoftmaxHessian, preconditioner: MemberPreconditioner, probe_count: int, seed: int
) -> Array:
    """Return ∂ ln det `hessian` / ∂z, from the posterior variance of the centred field."""
    lattice, xp = hessian.lattice, namespace(hessian.mass)
    modes, scale = preconditioner.modes, hessian.scale
    block_probes = _make_probes(probe_count, (MAX_BLOCK_SIZE,), seed, xp)[:, None, : len(modes)]
    block_probes = xp.broadcast_to(block_probes, (probe_count, *modes.is_valid.shape))
    inside = preconditioner.factor.solve_triangular(block_probes, transposed=True)
    probes = _make_probes(probe_count, lattice.mode_shape, seed + 1, xp)[:, None]
    outside = probes * (scale / xp.sqrt(preconditioner.diagonal))
    draws = lattice.to_cells(modes.scatter(outside, inside * modes.gather(scale)))
    return scale * lattice.to_modes(hessian.compute_trace_gradient(draws))


@lru_cache(maxsize=16)
def _make_probes(probe_count: int, shape: tuple[int, ...], seed: int, xp: ModuleType) -> Array:
    """Return probes, (`probe_count`, *`shape`), of which one has a random sign at each entry.

    Their outer products add up to the identity on average, and exactly on the first `probe_count`
    entries.
    """
    size = math.prod(shape)
    signs = np.random.default_rng(seed).integers(2, size=size) * 2.0 - 1
    is_owned = np.arange(size) % probe_count == np.arange(probe_count)[:, None]
    return xp.asarray((signs * is_owned).reshape(probe_count, *shape))


def _compute_concentration(hessian: SoftmaxHessian, modes: MemberModes) -> Array:
    """Return κ = ⟨w²⟩/⟨w⟩² of the expected counts (w), low-pass filtered to each member's box."""
    lattice, moments, xp = hessian.lattice, hessian.cell_weights, namespace(hessian.mass)
    total_counts, indices = sum_trailing_axes(moments, lattice.ndim), modes.list_axis_indices()
    for array_axis in reversed(lattice.array_axes):
        count = modes.box_shape[array_axis]
        moments = lattice.axes[array_axis].to_modes(moments, array_axis, count)
        is_inside = xp.arange(count) <= indices[array_axis].max(axis=1, keepdims=True)
        shape = [count if axis == array_axis else 1 for axis in lattice.array_axes]
        moments *= is_inside.reshape(-1, *shape)
    ratio = lattice.volume * dot(moments, moments, lattice.ndim) / (total_counts**2 + TINY)
    return append_axes(ratio.clip(1, None), lattice.ndim)
