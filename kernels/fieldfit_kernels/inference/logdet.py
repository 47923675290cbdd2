"""The log determinant in the Laplace evidence, ln det(I + K⁻¹H), to a known accuracy.

Most members need only an exact block of modes (`logdet_block`). Under a rough prior that block is
too large, and Lanczos quadrature takes over. Both work on a batch, and a member's result does not
depend on the other members. A CPU may instead use a matrix between cells, if that is quicker.
"""

from collections.abc import Iterator

import numpy as np

from fieldfit_kernels import cost_model
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace
from fieldfit_kernels.inference.logdet_block import (
    RankedHessian,
    estimate_logdet_from_blocks,
    get_tolerance,
)
from fieldfit_kernels.inference.logdet_cells import (
    compute_logdet_dense,
    estimate_dense_time,
    estimate_logdet_banded,
    propose_bandwidths,
)
from fieldfit_kernels.inference.logdet_lanczos import estimate_logdet_lanczos
from fieldfit_kernels.inference.logdet_low_rank import estimate_logdet_low_rank
from fieldfit_kernels.inference.logdet_tiles import estimate_logdet_tiled
from fieldfit_kernels.objectives.observed import ObservedHessian
from fieldfit_kernels.objectives.softmax import SoftmaxHessian

HOST_BATCH_ENTRIES, GPU_BATCH_ENTRIES = 2**16, 2**27
"""The modes, or the entries of blocks, of the members that are processed together. They fit a CPU's
cache, or take 1 GiB of a GPU's memory."""
HOST_SIZE_STEP, GPU_SIZE_STEP = 1.2, 1.5
"""Blocks are padded to a common size if their sizes are within this factor."""
BLOCK_GROWTH = 1.5
"""A block whose error bound is too large is replaced by one this many times as large."""
LANCZOS_BLOCK_SIZES = np.array([512, 724, 1024, 1448, 2048, 2896, 4096])
"""The candidates for the block of the Lanczos preconditioner."""
MIN_TILED_CONCENTRATION, MIN_LOW_RANK_CONCENTRATION = 20, 100
"""Tiles and inducing cells need fewer dimensions than modes only for data this concentrated."""
MIN_TIME_FOR_LOW_RANK = 1e9
"""In nanoseconds. Inducing cells may fail, which is worth the risk only beside this time."""
MIN_TIME_FOR_CELLS = 2e6
"""In nanoseconds. Below this time for the modes, the alternatives are not worth estimating."""
RETRY_TIME_FACTOR = 4
"""The alternatives are tried again once a growing block costs this many times as much."""


def compute_log_determinant(hessian: SoftmaxHessian, seed: int = 0) -> np.ndarray:
    """Return ln det of each member of `hessian`, of shape (batch,), on the host.

    The error is within `logdet_block.get_tolerance`. `seed` fixes the random probes, where any are
    needed. A member that is not finite, or whose Cholesky factorization fails, gets NaN.
    """
    batch_size = len(hessian.scale)
    slice_size = max(1, _get_batch_entries(hessian) // hessian.scale[0].size)
    if batch_size > slice_size:
        slices = (slice(start, start + slice_size) for start in range(0, batch_size, slice_size))
        return np.concatenate(
            [compute_log_determinant(select_members(hessian, part), seed) for part in slices]
        )
    ranked = RankedHessian.from_hessian(hessian)
    result, sizes = np.empty(batch_size), ranked.choose_block_sizes()
    lanczos_sizes, lanczos_times = _plan_lanczos(ranked)
    is_pending, tried_times = np.ones(batch_size, bool), np.full(batch_size, MIN_TIME_FOR_CELLS)
    while True:
        block_times = cost_model.estimate_block_logdet_time(sizes)
        prefers_block = sizes <= ranked.max_sizes
        if is_on_host(
            hessian.scale
        ):  # a GPU factorizes any block that fits faster than it iterates
            prefers_block &= block_times <= lanczos_times
        if is_on_host(hessian.scale) and not isinstance(hessian, ObservedHessian):
            modal_times = np.where(prefers_block, block_times, lanczos_times)
            for member in np.flatnonzero(is_pending & (modal_times > tried_times)).tolist():
                tried_times[member] = RETRY_TIME_FACTOR * modal_times[member]
                value = _try_cell_methods(hessian, ranked, member, modal_times[member], seed)
                if value is not None:
                    result[member], is_pending[member] = value, False
        uses_block = is_pending & prefers_block
        if not uses_block.any():
            break
        for members in _group_by_size(hessian, sizes, uses_block):
            estimate = estimate_logdet_from_blocks(_select(ranked, members), sizes[members])
            result[members] = estimate.value
            is_pending[members] = estimate.error_bound > get_tolerance(estimate.value)
        grown = np.minimum((BLOCK_GROWTH * sizes).astype(int), ranked.max_sizes)
        sizes = np.maximum(grown, sizes + 1)
    sizes = lanczos_sizes
    for members in _group_by_size(hessian, sizes, is_pending):
        result[members] = estimate_logdet_lanczos(_select(ranked, members), sizes[members], seed)
    return result


def estimate_diagonal_terms(data_diagonal: Array, concentration: Array) -> Array:
    """Return a quick estimate of what each mode outside a block adds to the log determinant.

    A high-frequency mode interacts with the data locally. If they fill a fraction 1/κ of the box,
    where κ is `concentration`, that fraction of the modes has κ times the mean precision
    (h, `data_diagonal`) and the rest none, which gives ln(1 + κh)/κ.
    """
    return namespace(concentration).log1p(concentration * data_diagonal) / concentration


def _plan_lanczos(ranked: RankedHessian) -> tuple[np.ndarray, np.ndarray]:
    """Return each member's quickest block size for Lanczos quadrature, and its nanoseconds."""
    lattice, max_sizes = ranked.hessian.lattice, ranked.max_sizes[:, None]
    sizes = np.minimum(LANCZOS_BLOCK_SIZES, max_sizes)
    tail_fractions = np.take_along_axis(ranked.tails, sizes, 1) / (ranked.tails[:, :1] + TINY)
    mode_count = round(lattice.size * lattice.volume)  # which no truncation by the batch changes
    times = cost_model.estimate_lanczos_time(
        lattice.size, mode_count, sizes, tail_fractions, ranked.concentration[:, None]
    )
    times = np.nan_to_num(times, nan=np.inf)
    return sizes[np.arange(len(sizes)), times.argmin(axis=1)], times.min(axis=1)


def _try_cell_methods(
    hessian: SoftmaxHessian, ranked: RankedHessian, member: int, max_time: float, seed: int
) -> float | None:
    """Return the log determinant of `member`, if cells give it within `max_time` nanoseconds."""
    single = select_members(hessian, slice(member, member + 1))
    dense_time = estimate_dense_time(hessian.lattice)
    for bandwidth in propose_bandwidths(single, min(max_time, dense_time)):
        value, error_bound = estimate_logdet_banded(single, bandwidth)
        if error_bound <= get_tolerance(value):
            return value
    if dense_time < max_time:
        return compute_logdet_dense(single)
    lattice, concentration = hessian.lattice, ranked.concentration[member]
    if not lattice.x and lattice.ndim == 2 and concentration >= MIN_TILED_CONCENTRATION:
        return estimate_logdet_tiled(single, ranked.tails[member, 0], max_time)
    if concentration >= MIN_LOW_RANK_CONCENTRATION and max_time >= MIN_TIME_FOR_LOW_RANK:
        return estimate_logdet_low_rank(_select(ranked, np.array([member])), max_time, seed)
    return None


def _group_by_size(
    hessian: SoftmaxHessian, sizes: np.ndarray, is_included: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the indices of included members whose blocks of `sizes` are processed together."""
    step = HOST_SIZE_STEP if is_on_host(hessian.scale) else GPU_SIZE_STEP
    size_classes = np.where(is_included, np.log(sizes) // np.log(step), -1)
    for size_class in np.unique(size_classes[is_included]):
        members = np.flatnonzero(size_classes == size_class)
        count = max(1, _get_batch_entries(hessian) // int(sizes[members].max()) ** 2)
        yield from (members[start : start + count] for start in range(0, len(members), count))


def _get_batch_entries(hessian: SoftmaxHessian) -> int:
    return HOST_BATCH_ENTRIES if is_on_host(hessian.scale) else GPU_BATCH_ENTRIES


def _select(ranked: RankedHessian, members: np.ndarray) -> RankedHessian:
    """Return the `members` of `ranked`, without a copy if that is all of them."""
    return ranked if len(members) == len(ranked.indices) else select_members(ranked, members)
