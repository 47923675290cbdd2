"""Run-time estimates that choose between devices, and between equivalent algorithms.

`COSTS` has the time of whole fits on each device. The functions are fitted to timings on one CPU
core, in nanoseconds, and only their ratios matter. A poor estimate costs time but no accuracy.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.fft import next_fast_len

from fieldfit_kernels.backend import Device


@dataclass(frozen=True)
class DeviceCosts:
    """Seconds on one core, fitted to benchmarks/sweeps.py, or on one GPU, which are estimates."""

    startup: float  # of the workers, until they can fit
    fit: float  # for each fit, whatever its size
    cell: float  # for each cell of a fit with a given prior
    row: float  # for each row that is binned or scored
    draw: float  # for each cell of each posterior draw
    min_batch: float  # a shorter batch is dominated by its fixed cost
    max_batch: float  # a longer batch delays progress, and is lost in an interruption


COSTS: dict[Device, DeviceCosts] = {
    "cpu": DeviceCosts(
        startup=4.0, fit=1e-3, cell=1.5e-6, row=2e-7, draw=6e-7, min_batch=0.5, max_batch=1.0
    ),
    "gpu": DeviceCosts(
        startup=7.0, fit=2e-4, cell=4e-8, row=2e-8, draw=3e-8, min_batch=0.5, max_batch=1.0
    ),
}
CHOLESKY_NS_PER_CUBED_SIZE = 0.011
"""Factorizing a matrix of n rows takes this times n³."""

FFT_OVERHEAD_NS = 15_000
"""The fixed cost of a transform by FFT, beyond that of a matrix product."""


def estimate_fft_line_time(length: int, is_periodic: bool) -> float:
    """Return the time to transform one line of `length` entries. A periodic line is complex."""
    has_large_factor = next_fast_len(length) > length
    return length * (8 if is_periodic else 4.5) * (2 if has_large_factor else 1)


def is_matrix_faster_than_fft(entry_count: int, line_count: float, fft_line_time: float) -> bool:
    """Whether a matrix of `entry_count` entries transforms `line_count` lines faster."""
    matrix_time = 0.06 * entry_count * (line_count + 3)
    return bool(matrix_time < FFT_OVERHEAD_NS + line_count * fft_line_time)


def estimate_block_cost_in_iterations(
    batch_size: int, mode_count: int, block_size: int | NDArray[np.int_]
) -> float | NDArray[np.float64]:
    """Return the time to build a preconditioner block, in conjugate-gradient iterations."""
    block_time = (
        1.5e5 / batch_size
        + 8 * mode_count
        + 6 * block_size**2
        + CHOLESKY_NS_PER_CUBED_SIZE * block_size**3
    )
    iteration_time = 7e4 / batch_size + 25 * mode_count + 0.3 * block_size**2
    return block_time / iteration_time


def estimate_block_logdet_time(block_size: int | NDArray[np.int_]) -> float | NDArray[np.float64]:
    """Return the time to gather and factorize the Hessian between `block_size` modes."""
    return 8 * block_size**2 + CHOLESKY_NS_PER_CUBED_SIZE / 2 * block_size**3  # in single precision


def estimate_lanczos_time(
    cell_count: int,
    mode_count: int,
    block_size: NDArray[np.int_],
    tail_fraction: NDArray[np.float64],
    concentration: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return the time of Lanczos quadrature with a block of `block_size`, in double precision.

    The steps and the probes grow with `tail_fraction`, the part of the log determinant outside the
    block, and with the `concentration` of the data. At least 8 probes take 6 steps.
    """
    product_time = 15 * (cell_count + mode_count) + 0.15 * block_size**2
    difficulty = np.maximum(1, (tail_fraction / 0.11) ** 2) * np.maximum(1, concentration / 10)
    product_count = np.minimum(48 * difficulty, 20_000)
    return 1.5 * estimate_block_logdet_time(block_size) + product_count * product_time


def find_affordable_rank(occupied_count: int, cell_count: int, max_time: float) -> int:
    """Return the rank of a factor on `occupied_count` of `cell_count` cells within `max_time`."""
    linear, quadratic = 10 * cell_count + 15 * occupied_count, 0.05 * occupied_count
    return int((math.sqrt(linear**2 + 4 * quadratic * max_time) - linear) / (2 * quadratic))


def estimate_tiled_logdet_time(node_count: int) -> float:
    """Return the time of Vecchia's approximation on `node_count` nodes."""
    return node_count * (6e4 + 0.5 * node_count)


def estimate_dense_logdet_time(cell_count: int, mode_count: int) -> float:
    """Return the time to build and factorize the matrix between all `cell_count` cells."""
    return cell_count * (25 * mode_count + 0.008 * cell_count**2)


def estimate_banded_logdet_time(entry_count: int, y_mode_count: int, bandwidth: int) -> float:
    """Return the time to build and factorize a band of `entry_count` entries.

    `bandwidth` is in cells.
    """
    return entry_count * (7 + 0.06 * y_mode_count + 0.04 * bandwidth)
