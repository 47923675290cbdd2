"""A log determinant from an exact block on the strongest modes and a local model of the rest.

ln det is the sum of the Cholesky pivots of the modes, taken strongest first. A mode of high
frequency interacts with the data locally, so its pivot is close to the mean over the cells of
ln(1 + h w), where h is its diagonal entry and w the relative cell weight (Szegő's formula). The
last pivots of the block calibrate that formula, which then supplies the *tail* of the sum.
"""

from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, sum_trailing_axes
from fieldfit_kernels.arrays.cholesky import Cholesky
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace, to_host
from fieldfit_kernels.binning import bin_points, interpolate
from fieldfit_kernels.lattice import Lattice, resize_coefficients
from fieldfit_kernels.objectives.member_blocks import (
    BOX_GRANULARITY,
    MemberModes,
    compute_member_blocks,
)
from fieldfit_kernels.objectives.mode_set import ModeSet
from fieldfit_kernels.objectives.observed import ObservedHessian
from fieldfit_kernels.objectives.softmax import SoftmaxHessian
from fieldfit_kernels.truncated_lattice import find_bounding_box, truncate_lattice

NEGLIGIBLE_RATIO = 0.01
"""A mode whose precision ratio is below this even where the data lie adds just its mean ratio."""
MIN_BLOCK_SIZE_PER_AXIS, MAX_BLOCK_SIZE = 64, 4096
"""A smaller block calibrates the formula on too few modes, and a larger one takes over 128 MiB."""
MAX_BOX_PAIRS = 2**24
"""Limits the table of pairs of modes in a block's bounding box."""
MIN_SIZE_BY_PAIR_TABLE = 180
"""From this size, a CPU gathers one block faster from a table of pairs than from moments."""
MIN_SINGLE_PRECISION_SIZE, ROUNDING_PER_TRACE = 600, 3e-7
"""From this size, the factorization dominates and single precision halves it. Its rounding changes
the result by at most about 6e-8 times the trace, which is kept well below the tolerance."""
LOG_RANGE, LOG_GRID = 20.0, Axis(80)
"""The formula is tabulated for ln h and ln w within ± this range, in steps of 0.5."""
CALIBRATION_RELAXATION = 0.25
"""Along the tail, the ratio of pivots to formula returns to 1. Its mean over the tail lies about
this fraction of the way from its value at the end of the block."""
MIN_TAIL_ERROR, TAIL_ERROR_PER_SHORTFALL, TAIL_ERROR_PER_DRIFT = 0.03, 0.1, 0.3
"""The error bound is a fraction of the tail. It grows as that ratio departs from 1, and with its
change between the block's last two quarters. The coefficients are fitted to exact determinants."""
TAIL_ERROR_AT_NYQUIST = 0.5
"""The formula fails as a block nears an axis's last mode. This times the cube of the fraction of
the axis that the block spans is added to the bound."""
ESTIMATED_DIAGONAL_TAIL_ERROR = 0.06
"""Added to the bound if the diagonal comes from random probes, which makes the ratio noisy."""
TYPICAL_TAIL_ERROR = 0.07
"""The first block is sized for this bound, so that about nine members in ten need no second one."""
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 0.2, 0.005
"""The error is within whichever is larger: nats, or a fraction of the log determinant."""


@dataclass(frozen=True)
class RankedHessian:
    """A Hessian without its negligible modes, and its strongest modes in order."""

    hessian: SoftmaxHessian
    """On a truncated lattice. Negligible modes inside its box have a scale of zero."""
    data_diagonal: Array
    negligible_trace: np.ndarray
    """(batch,): what the negligible modes add to the log determinant."""
    concentration: np.ndarray
    """(batch,): ⟨w²⟩/⟨w⟩² of the cell weights."""
    indices: np.ndarray
    """(batch, rank): flat indices into the truncated modes, strongest first."""
    tails: np.ndarray
    """(batch, rank + 1): Szegő's formula summed over all modes from each rank on."""
    coverages: np.ndarray
    """(batch, rank): the largest fraction of an axis's modes that the block up to a rank spans."""
    max_sizes: np.ndarray
    """(batch,): the size of the largest block that fits in memory and has no negligible mode."""

    @classmethod
    def from_hessian(cls, hessian: SoftmaxHessian) -> Self:
        """Truncate and rank each member of `hessian`, independently of the other members."""
        xp, ndim, batch_size = namespace(hessian.scale), hessian.lattice.ndim, len(hessian.scale)
        ratios, full_shape = hessian.estimate_precision_ratios(), hessian.lattice.mode_shape
        concentration = hessian.compute_concentration()
        is_kept = ratios > NEGLIGIBLE_RATIO / (concentration + TINY)
        negligible_trace = sum_trailing_axes(ratios * ~is_kept, ndim)
        lattice = truncate_lattice(hessian.lattice, find_bounding_box(is_kept))
        scale = resize_coefficients(hessian.scale, lattice) * resize_coefficients(is_kept, lattice)
        hessian = replace(hessian, lattice=lattice, scale=scale)
        data_diagonal = hessian.compute_data_diagonal()
        terms = _apply_szego_formula(hessian, data_diagonal).reshape(batch_size, -1)
        # In single precision, ratios that differ only by rounding tie, and the index decides.
        keys = -(resize_coefficients(ratios, lattice) * (scale > 0))
        keys = keys.reshape(batch_size, -1).astype("float32")
        indices = xp.argsort(keys, axis=1, kind="stable")[:, :MAX_BLOCK_SIZE]
        totals = sum_trailing_axes(terms, 1) + negligible_trace
        columns = [totals[:, None], -xp.take_along_axis(terms, indices, axis=1)]
        tails = to_host(xp.concatenate(columns, axis=1)).cumsum(axis=1).clip(0)
        host_indices = to_host(indices)
        negligible_trace, concentration, kept_counts = to_host(
            xp.stack([negligible_trace, concentration.ravel(), (keys < 0).sum(axis=1, dtype=float)])
        )
        extents = np.maximum.accumulate(np.unravel_index(host_indices, lattice.mode_shape), 2) + 1
        pair_counts = (extents * (extents + 1) / 2).prod(axis=0)
        max_sizes = np.minimum((pair_counts <= MAX_BOX_PAIRS).sum(axis=1), kept_counts.astype(int))
        return cls(
            hessian=hessian,
            data_diagonal=data_diagonal,
            negligible_trace=negligible_trace,
            concentration=concentration,
            indices=host_indices,
            tails=tails,
            coverages=(extents / append_axes(np.array(full_shape), 2)).max(axis=0),
            max_sizes=max_sizes.clip(1),
        )

    def estimate_prior_tail_errors(self) -> np.ndarray:
        """Return the part of the error bound that is known before a block is, (batch, rank)."""
        is_estimated = isinstance(self.hessian, ObservedHessian)
        noise_error = ESTIMATED_DIAGONAL_TAIL_ERROR if is_estimated else 0
        return np.asarray(TAIL_ERROR_AT_NYQUIST * self.coverages**3 + noise_error)

    def choose_block_sizes(self) -> np.ndarray:
        """Return the block size that should meet the tolerance, which may exceed `max_sizes`."""
        tail_errors = TYPICAL_TAIL_ERROR + self.estimate_prior_tail_errors()
        is_too_small = tail_errors * self.tails[:, 1:] > get_tolerance(self.tails[:, :1])
        sizes = np.logical_and.accumulate(is_too_small, axis=1).sum(axis=1) + 1
        min_size = MIN_BLOCK_SIZE_PER_AXIS * self.hessian.lattice.ndim
        result: np.ndarray = np.maximum(sizes, self.max_sizes.clip(1, min_size))
        return result

    def factorize_blocks(
        self, sizes: np.ndarray, is_for_pivots: bool = False
    ) -> tuple[MemberModes, Cholesky]:
        """Factorize each member's block on its first `sizes` modes, in the order of their rank.

        If only the pivots are needed, a CPU may factorize a large block in single precision.
        """
        xp, mode_shape = namespace(self.hessian.scale), self.hessian.lattice.mode_shape
        indices = self.indices[:, : sizes.max()]
        is_valid = np.arange(indices.shape[1]) < sizes[:, None]
        box_shape = tuple(
            min(count, BOX_GRANULARITY * (int(index.max()) // BOX_GRANULARITY + 1))
            for index, count in zip(
                np.unravel_index(indices[is_valid], mode_shape), mode_shape, strict=True
            )
        )
        modes = MemberModes(xp.asarray(indices), xp.asarray(is_valid), mode_shape, box_shape)
        if (
            is_on_host(self.hessian.scale)
            and len(sizes) == 1
            and sizes[0] >= MIN_SIZE_BY_PAIR_TABLE
        ):
            rounding_error = ROUNDING_PER_TRACE * self.data_diagonal.sum()
            is_single = is_for_pivots and sizes[0] >= MIN_SINGLE_PRECISION_SIZE
            is_single &= rounding_error < get_tolerance(self.tails[0, 0])
            blocks = self.hessian.compute_lower_triangle(
                ModeSet(indices[0], mode_shape, xp), np.float32 if is_single else np.float64
            )
        else:
            blocks = compute_member_blocks(self.hessian, modes)
        return modes, Cholesky.factorize(blocks)


class BlockEstimate(NamedTuple):
    """A log determinant for each member, on the host."""

    value: np.ndarray
    error_bound: np.ndarray


def get_tolerance(log_determinant: Array) -> Array:
    """Return the error, in nats, that is allowed in `log_determinant`, on the host."""
    return np.fmax(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * log_determinant)


def estimate_logdet_from_blocks(ranked: RankedHessian, sizes: np.ndarray) -> BlockEstimate:
    """Return the log determinant from each member's exact block on its first `sizes` modes."""
    _, factor = ranked.factorize_blocks(sizes, is_for_pivots=True)
    if factor.lower.dtype == np.float32 and factor.has_failed.any():
        _, factor = ranked.factorize_blocks(sizes)
    pivot_sums = np.pad(to_host(factor.compute_log_pivots()), ((0, 0), (1, 0))).cumsum(
        axis=1, dtype=float
    )
    boundaries = np.stack([sizes // 2, 3 * sizes // 4, sizes], axis=1)
    pivot_sums = np.take_along_axis(pivot_sums, boundaries, axis=1)
    tails = np.take_along_axis(ranked.tails, boundaries, axis=1)
    third_quarter, last_quarter = ((np.diff(pivot_sums) + TINY) / (TINY - np.diff(tails))).T
    shortfall = 1 - last_quarter
    mismatch_error = np.maximum(TAIL_ERROR_PER_SHORTFALL * shortfall, -shortfall)
    drift_error = TAIL_ERROR_PER_DRIFT * abs(last_quarter - third_quarter)
    prior_error = ranked.estimate_prior_tail_errors()[np.arange(len(sizes)), sizes - 1]
    tail_error = MIN_TAIL_ERROR + mismatch_error + drift_error + prior_error
    calibration = last_quarter + CALIBRATION_RELAXATION * shortfall
    block_logdet, tail = pivot_sums[:, -1], tails[:, -1]
    return BlockEstimate(block_logdet + calibration * tail, tail_error * tail)


def _apply_szego_formula(hessian: SoftmaxHessian, data_diagonal: Array) -> Array:
    """Return the mean of ln(1 + h w) over the padded lattice for each h in `data_diagonal`."""
    xp, batch_size, lattice = namespace(data_diagonal), len(data_diagonal), hessian.lattice
    weights = hessian.cell_weights.reshape(batch_size, -1)
    mean_weight = append_axes(sum_trailing_axes(weights, 1), 1) / (lattice.size * lattice.volume)
    fractions = weights / (mean_weight + TINY)
    # Each bin holds its cells' total weight, so that the formula tends to h for a small h.
    histogram = bin_points(
        Lattice((), (LOG_GRID,)), [_to_log_grid(fractions)], xp.nan_to_num(fractions)
    )
    saturation = histogram @ _get_saturation_table(xp) / (lattice.size * lattice.volume)
    flat = data_diagonal.reshape(batch_size, -1)
    log_saturation = interpolate([LOG_GRID], xp.log(saturation + TINY), [_to_log_grid(flat)])
    return flat * xp.exp(log_saturation)


def _to_log_grid(values: Array) -> Array:
    """Return the position of ln `values` on `LOG_GRID`. NaN goes to its lower end."""
    xp = namespace(values)
    return xp.log(xp.fmax(values, TINY)).clip(-LOG_RANGE, LOG_RANGE) / (2 * LOG_RANGE) + 0.5


@cache
def _get_saturation_table(xp: ModuleType) -> Array:
    """Return ln(1 + h w) / (h w) at the centres of `LOG_GRID`, of shape (w, h)."""
    centres = (np.arange(LOG_GRID.cell_count) + 0.5) / LOG_GRID.cell_count
    values = np.exp(LOG_RANGE * (2 * centres - 1))
    products = np.outer(values, values)
    return xp.asarray(np.log1p(products) / products)
