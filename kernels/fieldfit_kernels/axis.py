"""One axis of the lattice, and the basis in which its second difference is diagonal."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import ModuleType
from typing import Literal

import numpy as np

from fieldfit_kernels import cost_model
from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.arrays.threads import run_threaded
from fieldfit_kernels.backend import Array, get_scipy_module, is_on_host, namespace
from fieldfit_kernels.cuda import fourier

type Edge = Literal["reflect", "zero", "periodic", "free"]

MAX_HOST_MATRIX_MODES, MAX_GPU_MATRIX_MODES, MAX_MATRIX_ENTRIES = 1024, 512, 2**22
"""Above these sizes the FFT is always faster than a matrix product."""
CACHE_LINE_ENTRIES = 8
"""The float64 entries in a CPU cache line."""


@dataclass(frozen=True)
class Axis:
    """The unit interval divided into equal cells, with a boundary condition.

    The modes (ψ) are ordered by frequency and are orthonormal under Σ ψψ′ / cell_count, so a
    coefficient means the same at every resolution. They are cosines (reflect, free), sines (zero)
    or Hartley's cos + sin (periodic).

    Parameters
    ----------
    cell_count
        The number of cells in the unit interval.
    edge
        The boundary condition. A free axis reflects only at the end of its padding.
    margin
        The length of the padding beyond each edge of a free axis, as a fraction of the interval.
    """

    cell_count: int
    edge: Edge = "reflect"
    margin: float = 0.25

    @cached_property
    def padding(self) -> int:
        """The number of cells beyond each edge, which hold field but no data and no probability."""
        return math.ceil(self.margin * self.cell_count) if self.edge == "free" else 0

    @cached_property
    def mode_count(self) -> int:
        """The number of modes, which is the number of cells with the padding."""
        return self.cell_count + 2 * self.padding

    def count_half_waves(self, index: Array) -> Array:
        """Return the half periods of the modes `index` on the padded axis, signed if periodic."""
        if self.edge == "periodic":
            return np.where(index % 2, index + 1, -index)
        return index + (self.edge == "zero")

    def compute_eigenvalues(self) -> Array:
        """Return the eigenvalue of minus the second difference (−∂²) for each mode."""
        half_waves = self.count_half_waves(np.arange(self.mode_count))
        angles = np.pi * half_waves / (2 * self.mode_count)
        return (2 * self.cell_count * np.sin(angles)) ** 2

    def compute_amplitudes(self, index: Array) -> Array:
        """Return the factors that normalize the sinusoids of the modes `index`."""
        is_dc_or_nyquist = self.count_half_waves(index) % self.mode_count == 0
        has_unit_mean_square = is_dc_or_nyquist | (self.edge == "periodic")
        return np.sqrt(np.where(has_unit_mean_square, 1, 2) * self.cell_count / self.mode_count)

    def to_cells(self, coefficients: Array, array_axis: int) -> Array:
        """Return Σ `coefficients` · ψ at each cell, along the negative `array_axis`."""
        xp = namespace(coefficients)
        if self.prefers_matrix(coefficients, self.mode_count):
            matrix = _build_basis_matrix(self, self.mode_count, xp)
            return apply_matrix(matrix, coefficients, array_axis)
        if not is_on_host(coefficients):
            tables = [get_fourier_tables(self, xp)]
            values = fourier.to_cells(tables, xp.moveaxis(coefficients, array_axis, -1))
            return xp.moveaxis(values, -1, array_axis)
        fft = get_scipy_module(coefficients, "fft")
        if self.edge == "periodic":
            _, mode_of_bin, weights = _get_hartley_tables(self)
            spectrum = (np.moveaxis(coefficients, array_axis, -1) * weights)[..., mode_of_bin]
            return np.moveaxis(fft.fft(spectrum).real, -1, array_axis)
        inverse = fft.idst if self.edge == "zero" else fft.idct
        buffer = _allocate_buffer(coefficients.shape, array_axis, self.mode_count)
        run_threaded(np.multiply, coefficients, math.sqrt(self.cell_count), out=buffer)
        values = inverse(buffer, axis=array_axis, norm="ortho", overwrite_x=True)
        return _slice_axis(values, array_axis, self.padding, self.cell_count)

    def to_modes(self, values: Array, array_axis: int, mode_count: int | None = None) -> Array:
        """Return Σ `values` · ψ along the negative `array_axis`, for the first `mode_count` modes.

        This is the adjoint of `to_cells`, not its inverse. By default it returns all modes.
        """
        xp, mode_count = namespace(values), mode_count or self.mode_count
        if self.prefers_matrix(values, mode_count):
            return apply_matrix(_build_basis_matrix(self, mode_count, xp).T, values, array_axis)
        if not is_on_host(values):
            tables = [get_fourier_tables(self, xp)]
            coefficients = fourier.to_modes(tables, xp.moveaxis(values, array_axis, -1))
            return xp.moveaxis(coefficients[..., :mode_count], -1, array_axis)
        fft = get_scipy_module(values, "fft")
        if self.edge == "periodic":
            bin_of_mode, _, weights = _get_hartley_tables(self)
            spectrum = fft.fft(np.moveaxis(values, array_axis, -1))[..., bin_of_mode[:mode_count]]
            return np.moveaxis((spectrum * weights[:mode_count]).real, -1, array_axis)
        buffer = _allocate_buffer(values.shape, array_axis, self.mode_count)
        for start in (0, self.padding + self.cell_count):
            _slice_axis(buffer, array_axis, start, self.padding)[...] = 0
        interior = _slice_axis(buffer, array_axis, self.padding, self.cell_count)
        run_threaded(np.multiply, values, math.sqrt(self.cell_count), out=interior)
        forward = fft.dst if self.edge == "zero" else fft.dct
        coefficients = forward(buffer, axis=array_axis, norm="ortho", overwrite_x=True)
        return _slice_axis(coefficients, array_axis, 0, mode_count)

    def prefers_matrix(self, array: Array, mode_count: int) -> bool:
        """Whether a matrix of `mode_count` modes transforms `array` faster than the FFT."""
        is_host, entry_count = is_on_host(array), mode_count * self.cell_count
        max_modes = MAX_HOST_MATRIX_MODES if is_host else MAX_GPU_MATRIX_MODES
        if mode_count > max_modes or entry_count > MAX_MATRIX_ENTRIES:
            return False
        return not is_host or cost_model.is_matrix_faster_than_fft(
            entry_count, array.size / self.mode_count, self._fft_line_time
        )

    @cached_property
    def _fft_line_time(self) -> float:
        return cost_model.estimate_fft_line_time(self.mode_count, self.edge == "periodic")


def apply_matrix(matrix: Array, array: Array, array_axis: int) -> Array:
    """Multiply every line of `array` along the negative `array_axis` by `matrix`."""
    leading_shape, trailing_shape = array.shape[:array_axis], array.shape[array_axis:][1:]
    xp, (row_count, column_count) = namespace(array), matrix.shape
    result = xp.empty((*leading_shape, row_count, *trailing_shape))
    if trailing_shape:
        lines = array.reshape(-1, column_count, math.prod(trailing_shape))
        out = result.reshape(len(lines), row_count, -1)
        run_threaded(partial(xp.matmul, matrix), lines, out=out, core_axis=-2)
    else:
        lines, out = array.reshape(-1, column_count), result.reshape(-1, row_count)
        run_threaded(
            lambda chunk, out: xp.matmul(chunk, matrix.T, out=out), lines, out=out, core_axis=-1
        )
    return result


@lru_cache(maxsize=64)
def get_eigenvalues(axis: Axis, array_axis: int, xp: ModuleType) -> Array:
    """Return the eigenvalues of −∂² on `axis`, shaped to broadcast along `array_axis`."""
    return xp.asarray(append_axes(axis.compute_eigenvalues(), -1 - array_axis))


@lru_cache(maxsize=64)
def get_fourier_tables(axis: Axis, xp: ModuleType) -> fourier.AxisTables:
    """Return the lookup tables with which a GPU transforms `axis` by one real FFT."""
    order = np.arange(axis.mode_count)
    if axis.edge != "periodic":
        order = np.concatenate([order[::2], order[1::2][::-1]])
    cells = order - axis.padding
    is_interior = (cells >= 0) & (cells < axis.cell_count)
    signs = is_interior * (-1.0 if axis.edge == "zero" else 1.0) ** order
    samples = np.argsort(order)[axis.padding :][: axis.cell_count]
    bins, weights = _compute_fourier_weights(axis)
    modes = np.argsort(bins)

    def upload(indices: Array, factors: Array) -> fourier.Lookup:
        return fourier.Lookup(xp.asarray(indices), xp.asarray(factors))

    return fourier.AxisTables(
        cell_count=axis.cell_count,
        mode_count=axis.mode_count,
        cell_of_sample=upload(cells.clip(0, axis.cell_count - 1), signs),
        sample_of_cell=upload(samples, signs[samples]),
        bin_of_mode=upload(bins, weights),
        mode_of_bin=upload(modes, weights[modes]),
    )


def _compute_fourier_weights(axis: Axis) -> tuple[Array, Array]:
    """Return each mode's bin (b) and weight (w), such that ψ = Re(w e^(−2πi b p / mode_count)).

    p numbers the cells: in order if periodic, else the even ones and then the odd in reverse.
    """
    index = np.arange(axis.mode_count)
    half_waves, weights = axis.count_half_waves(index), axis.compute_amplitudes(index)
    if axis.edge == "zero":  # that cosine, with every other sign flipped, is this sine
        half_waves = axis.mode_count - half_waves
    weights = weights * np.exp(-0.5j * np.pi * half_waves / axis.mode_count)
    if axis.edge == "periodic":
        return half_waves // 2 % axis.mode_count, (1 + 1j) * weights
    return half_waves, weights


@lru_cache(maxsize=32)
def _get_hartley_tables(axis: Axis) -> tuple[Array, Array, Array]:
    """Return each mode's Fourier bin, each bin's mode, and each mode's weight."""
    bins, weights = _compute_fourier_weights(axis)
    return bins, np.argsort(bins), weights


@lru_cache(maxsize=128)
def _build_basis_matrix(axis: Axis, mode_count: int, xp: ModuleType) -> Array:
    """Return the first modes of `axis` without the padding, of shape (cell, mode_count)."""
    index = np.arange(mode_count)
    centres = (np.arange(axis.cell_count) + axis.padding + 0.5) / axis.mode_count
    angles = np.pi * np.outer(centres, axis.count_half_waves(index))
    sinusoids = np.sin(angles) if axis.edge == "zero" else np.cos(angles)
    if axis.edge == "periodic":
        sinusoids += np.sin(angles)
    return xp.asarray(sinusoids * axis.compute_amplitudes(index))


def _allocate_buffer(shape: tuple[int, ...], array_axis: int, length: int) -> Array:
    """Return an empty array of `shape`, but of `length` along `array_axis`, to transform in place.

    Rows whose length is a power of two map to the same cache sets, which halves the speed of a
    transform across them. So their stride is increased by one cache line.
    """
    sizes = list(shape)
    sizes[array_axis] = length
    *leading_shape, row_length = sizes
    row_padding = CACHE_LINE_ENTRIES if array_axis < -1 else 0
    return np.empty([*leading_shape, row_length + row_padding])[..., :row_length]


def _slice_axis(array: Array, array_axis: int, start: int, count: int) -> Array:
    return array[(..., slice(start, start + count), *[slice(None)] * (-1 - array_axis))]
