"""Gaussian approximations around MAP fields: the change of variables in which the sampler moves.

Each member of a batch is one set of counts under several priors. Its modes fall into three classes:
the *block*, on which the Hessian is factorized exactly; the rest of the *box* of leading modes,
which chains move in too; and the *weak* modes beyond the box, which the data hardly constrain.
Members share the union of their blocks and boxes, and masks keep each to its own, so that a
member's draws do not depend on its batch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, select_members, sum_trailing_axes
from fieldfit_kernels.arrays.cholesky import Cholesky
from fieldfit_kernels.backend import Array, is_on_host, namespace, to_host
from fieldfit_kernels.lattice import Lattice, resize_coefficients
from fieldfit_kernels.objectives.mode_set import ModeSet
from fieldfit_kernels.objectives.protocols import NormalizedIterate
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.optimize.preconditioner import TwoLevelPreconditioner, rank_modes
from fieldfit_kernels.solve import Method, solve
from fieldfit_kernels.truncated_lattice import truncate_lattice

WEAK_RATIO, STRONG_RATIO = 0.01, 0.5
"""Precision ratios above which a mode helps, and is needed, in the exact block."""
MIN_BOX_RATIO, BOX_PRIOR_QUANTILE = 0.1, 0.9
"""A mode is weak if, under this share of the priors, the data change its variance by less than the
ratio even where they are dense. The few rougher priors are far out in the proposal's tails."""
MIN_RATIO = 1e-30
"""Excludes the modes that have no prior variance."""
MIN_BLOCK_SIZE_PER_AXIS, MAX_BLOCK_SIZE = 48, 1600
"""The minimum serves priors that are rougher than the most probable one."""
CHEAP_BLOCK_SIZE, CHEAP_BLOCK_SIZE_PER_ROOT_CELL = 400, 5
"""Up to the larger of these sizes, a product with the block costs about one lattice transform."""
HOST_BATCH_CELLS, GPU_BATCH_CELLS = 2**15, 2**24
"""The MAP fields of the priors are solved in batches of about this many cells."""
MAP_METHOD = Method(tolerance=0.05)
"""The centre only affects how fast chains mix, so it can be approximate."""


@dataclass(frozen=True)
class LaplaceApproximation:
    """z = centre + L⁻ᵀu on the box, for each of a batch, where L Lᵀ is the two-level Hessian.

    The posterior of u is close to white noise under every prior. How close affects only how fast
    chains mix, and not their stationary distribution.
    """

    scale: Array
    """The prior's standard deviations, (batch, *box_shape)."""
    centre: Array
    """The z of the MAP field, (batch, *box_shape)."""
    preconditioner: TwoLevelPreconditioner
    energy_offset: Array
    """ln det L, less the log probability of the prior, (batch,)."""

    def to_z(self, u: Array) -> Array:
        """Return the z of `u`, (batch, *box_shape)."""
        z = self.preconditioner.solve_triangular(u, transposed=True)
        z += self.centre
        return z

    def evaluate(self, objective: SoftmaxObjective, u: Array) -> NormalizedIterate:
        """Return the iterate at `u`, whose energy is −ln p(u, prior | data) up to a constant."""
        iterate = replace(objective, scale=self.scale).evaluate(self.to_z(u))
        return replace(iterate, energy=iterate.energy + self.energy_offset)

    def compute_residual_gradient(self, objective: SoftmaxObjective, u: Array) -> Array:
        """Return the gradient with respect to `u` of E − ½|u|², the non-Gaussian part of E."""
        objective = replace(objective, scale=self.scale)
        gradient = objective.compute_gradient(objective.evaluate(self.to_z(u)))
        gradient = self.preconditioner.solve_triangular(gradient)
        gradient -= u
        return gradient


@dataclass(frozen=True)
class PosteriorModel:
    """What the sampler needs of a batch. Entries for (member, prior) are flattened, prior last."""

    lattice: Lattice
    objective: SoftmaxObjective
    """The members' counts, on the lattice truncated to the box."""
    laplace: LaplaceApproximation
    """For each (member, prior)."""
    weak_scale: Array
    """The posterior deviation of each weak mode, and 0 in the box: (member · prior, *modes)."""
    weak_slope: Array
    """The derivative of the log likelihood by each mode's coefficient, (member, *modes)."""

    @property
    def member_count(self) -> int:
        return len(self.weak_slope)

    @property
    def prior_count(self) -> int:
        return len(self.weak_scale) // self.member_count


def select_block_modes(objective: SoftmaxObjective, iterate: NormalizedIterate) -> list[Array]:
    """Return the flat indices of each member's exact block, on the host.

    Chains mix slowly unless the block holds all strong modes. Weak ones fill a cheap block.
    """
    lattice = objective.lattice
    cheap_size = max(CHEAP_BLOCK_SIZE, CHEAP_BLOCK_SIZE_PER_ROOT_CELL * math.isqrt(lattice.size))
    blocks = []
    for ratios in to_host(objective.compute_curvature(iterate).estimate_precision_ratios()):
        size = max(
            min((ratios > WEAK_RATIO).sum(), cheap_size),
            (ratios > STRONG_RATIO).sum(),
            MIN_BLOCK_SIZE_PER_AXIS * lattice.ndim,
        )
        blocks.append(rank_modes(ratios[None], MIN_RATIO, int(min(size, MAX_BLOCK_SIZE)))[0])
    return blocks


def build_posterior_model(
    objective: SoftmaxObjective,
    iterate: NormalizedIterate,
    blocks: Sequence[Array],
    scales: Array,
    log_priors: Array,
) -> PosteriorModel:
    """Approximate the posterior of each member's counts under each of its priors.

    Parameters
    ----------
    objective, iterate
        A batch under priors typical of `scales`, and its minimum.
    blocks
        Each member's exact block, from `select_block_modes`.
    scales
        The priors' standard deviations, (member, prior, *mode_shape).
    log_priors
        The priors' log probabilities, (member, prior).
    """
    xp, lattice = namespace(scales), objective.lattice
    member_count, prior_count = log_priors.shape
    unit_objective = replace(objective, scale=xp.ones_like(objective.scale))
    slope = -unit_objective.compute_gradient(replace(iterate, z=xp.zeros_like(iterate.z)))
    hessian = unit_objective.compute_curvature(iterate)
    precision = hessian.compute_data_diagonal()
    # A mode matters if the data constrain it where they are dense, or pull it far from zero.
    typical_scale = xp.sort(scales, axis=1)[:, int(BOX_PRIOR_QUANTILE * prior_count)]
    influence = typical_scale**2 * (precision * hessian.compute_concentration() + slope**2)

    in_block = np.zeros((member_count, *lattice.mode_shape), bool)
    for mask, block in zip(in_block, blocks, strict=True):
        mask.flat[block] = True
    in_box, box_shapes = _find_bounding_boxes(in_block | to_host(influence > MIN_BOX_RATIO))
    truncated = truncate_lattice(lattice, tuple(box_shapes.max(axis=0).tolist()))
    box: tuple[Any, ...] = (..., *map(slice, truncated.mode_shape))

    # Weak modes are independent Gaussians, which gives their posterior and their log evidence.
    weak_variance = scales**2 * xp.asarray(~in_box[:, None])
    shrinkage = 1 + weak_variance * precision[:, None]
    weak_variance /= shrinkage
    weak_terms = weak_variance * slope[:, None] ** 2 - xp.log(shrinkage)
    log_priors = log_priors + sum_trailing_axes(weak_terms, lattice.ndim) / 2

    box_scales = scales[box] * xp.asarray(in_box[box][:, None])
    starts, centres = objective.scale * iterate.z, []
    for member, box_shape in enumerate(box_shapes.tolist()):
        own = select_members(objective, xp.asarray([member]))
        own = replace(own, lattice=truncate_lattice(lattice, tuple(box_shape)))
        centre = _solve_centres(own, box_scales[member], starts[member])
        centres.append(resize_coefficients(centre, truncated))
    box_objective = replace(objective, lattice=truncated, scale=box_scales[:, 0])
    laplace = _approximate_posteriors(
        box_objective,
        box_scales.reshape(-1, *truncated.mode_shape),
        xp.concatenate(centres),
        in_block[box],
    )
    return PosteriorModel(
        lattice,
        box_objective,
        replace(laplace, energy_offset=laplace.energy_offset - log_priors.ravel()),
        xp.sqrt(weak_variance).reshape(-1, *lattice.mode_shape),
        slope,
    )


def _find_bounding_boxes(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the box of leading modes that holds each member's `masks`, as a mask and a shape."""
    in_box, mode_axes, lengths = np.ones_like(masks), range(1, masks.ndim), []
    for axis in mode_axes:
        is_used = masks.any(axis=tuple(a for a in mode_axes if a != axis), keepdims=True)
        is_inside = np.flip(np.logical_or.accumulate(np.flip(is_used, axis), axis), axis)
        in_box &= is_inside
        lengths.append(is_inside.sum(axis).ravel())
    return in_box, np.stack(lengths, axis=1)


def _iter_prior_batches(scales: Array, lattice: Lattice) -> Iterator[slice]:
    size = max(1, (HOST_BATCH_CELLS if is_on_host(scales) else GPU_BATCH_CELLS) // lattice.size)
    return (slice(start, start + size) for start in range(0, len(scales), size))


def _solve_centres(objective: SoftmaxObjective, scales: Array, start: Array) -> Array:
    """Return the MAP z of one member's `objective` under each of `scales`, from `start`.

    The solver stops early, at a point that depends on its batch. So a batch holds one member.
    """
    xp, lattice, centres = namespace(scales), objective.lattice, []
    for priors in _iter_prior_batches(scales, lattice):
        variances = resize_coefficients(scales[priors], lattice) ** 2
        copies = select_members(objective, xp.zeros(len(variances), int))
        starts = xp.broadcast_to(resize_coefficients(start, lattice), variances.shape)
        result = solve(lattice, copies.counts, variances, MAP_METHOD, copies.observation, starts)
        centres.append(result.solution.iterate.z)
    return xp.concatenate(centres)


def _approximate_posteriors(
    objective: SoftmaxObjective, scales: Array, centres: Array, in_block: np.ndarray
) -> LaplaceApproximation:
    """Factorize the Hessian of each (member, prior) on the member's modes `in_block`."""
    xp, lattice = namespace(scales), objective.lattice
    modes = ModeSet(np.flatnonzero(in_block.any(axis=0)), lattice.mode_shape, xp)
    member_indices = xp.arange(len(scales)) // (len(scales) // len(in_block))
    block_masks = modes.gather(xp.asarray(in_block))[member_indices]
    parts = []
    for batch in _iter_prior_batches(scales, lattice):
        copies = replace(select_members(objective, member_indices[batch]), scale=scales[batch])
        hessian = copies.compute_curvature(copies.evaluate(centres[batch]))
        diagonal, mask = 1 + hessian.compute_data_diagonal(), block_masks[batch]
        block = xp.where(
            mask[:, :, None] & mask[:, None, :],
            hessian.compute_block(modes),
            append_axes(modes.gather(diagonal), 1) * xp.eye(len(modes)),
        )
        parts.append((Cholesky.factorize(block).lower, diagonal))
    lower, diagonal = map(xp.concatenate, zip(*parts, strict=True))
    factor = Cholesky(lower)
    log_pivots = modes.scatter(xp.log(diagonal), factor.compute_log_pivots())
    return LaplaceApproximation(
        scales,
        centres,
        TwoLevelPreconditioner(modes, factor, diagonal),
        sum_trailing_axes(log_pivots, lattice.ndim) / 2,
    )
