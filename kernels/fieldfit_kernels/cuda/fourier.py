"""The transform of an array's last one or two axes, with any edges, through a single real FFT.

With the even cells first and the odd ones after them in reverse, every cosine is the real part of
one complex exponential. A sine is a cosine with every other sign flipped. So the transform is a
reordering, an FFT and a weighting: three launches, where CuPy's DCT takes five or more an axis.
"""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import NamedTuple

from fieldfit_kernels.backend import Array, get_scipy_module, namespace
from fieldfit_kernels.cuda.launch import plan_launch, to_periodic_rows

MAX_PLAN_BYTES, PLAN_BYTES_PER_ARRAY_BYTE = 2**30, 4
"""Cached FFT plans may hold the larger of this limit and a multiple of the transformed array."""


class Lookup(NamedTuple):
    """For each output entry, the index of its source and a factor, on the GPU."""

    indices: Array
    factors: Array


class AxisTables(NamedTuple):
    """An axis's lookups. A sample is an entry of the FFT's real side, and a bin of its spectrum."""

    cell_count: int
    mode_count: int
    cell_of_sample: Lookup
    sample_of_cell: Lookup
    bin_of_mode: Lookup
    mode_of_bin: Lookup


def to_cells(
    tables: Sequence[AxisTables], coefficients: Array, scale: Array | None = None
) -> Array:
    """Return Σ `scale` · `coefficients` · ψ at each cell. `tables` describes the last axes."""
    xp, ndim = namespace(coefficients), len(tables)
    outer, inner = _pad_to_two_axes(tables, xp)
    batch_size = coefficients.size // (outer.mode_count * inner.mode_count)
    spectrum = xp.empty((batch_size, outer.mode_count, inner.mode_count // 2 + 1), complex)
    plan_launch(spectrum.shape, 1).launch(
        "fourier",
        "to_bins",
        *(outer.mode_count, inner.mode_count, xp.ascontiguousarray(coefficients, float)),
        *(*outer.mode_of_bin, *inner.mode_of_bin, *_get_scale_rows(scale, coefficients), spectrum),
    )
    mode_shape, fft_axes = tuple(axis.mode_count for axis in tables), (1, 2)[-ndim:]
    fft = _prepare_fft(spectrum)
    samples = fft.irfftn(spectrum, mode_shape, fft_axes, norm="forward", overwrite_x=True)
    values = xp.empty(coefficients.shape[:-ndim] + tuple(axis.cell_count for axis in tables))
    _reorder_entries(samples, outer.sample_of_cell, inner.sample_of_cell, values)
    return values


def to_modes(
    tables: Sequence[AxisTables],
    values: Array,
    scale: Array | None = None,
    addend: Array | None = None,
) -> Array:
    """Return `scale` · Σ `values` · ψ + `addend` by mode. `tables` describes the last axes."""
    xp, ndim = namespace(values), len(tables)
    outer, inner = _pad_to_two_axes(tables, xp)
    result = xp.empty(values.shape[:-ndim] + tuple(axis.mode_count for axis in tables))
    values = values.reshape(-1, outer.cell_count, inner.cell_count)
    samples = xp.empty((len(values), outer.mode_count, inner.mode_count))
    _reorder_entries(values, outer.cell_of_sample, inner.cell_of_sample, samples)
    spectrum = _prepare_fft(samples).rfftn(samples, axes=(1, 2)[-ndim:])
    if addend is not None:
        addend, _ = to_periodic_rows(addend, result.shape, result.ndim)
    plan_launch(result.shape, 1).launch(
        "fourier",
        "to_modes",
        *(outer.mode_count, xp.ascontiguousarray(spectrum), *outer.bin_of_mode, *inner.bin_of_mode),
        *(*_get_scale_rows(scale, result), addend, result),
    )
    return result


def _reorder_entries(values: Array, outer: Lookup, inner: Lookup, out: Array) -> None:
    values = namespace(values).ascontiguousarray(values, float)
    plan_launch(out.shape, 1).launch(
        "fourier", "reorder", len(outer.indices), values, *values.shape[1:], *outer, *inner, out
    )


def _get_scale_rows(scale: Array | None, target: Array) -> tuple[Array, int]:
    """Return the kernel arguments (scale, period) that multiply `target` by `scale`."""
    return (None, 1) if scale is None else to_periodic_rows(scale, target.shape, 1)


def _prepare_fft(array: Array) -> ModuleType:
    """Return the FFT module, after evicting the oldest plans if they hold too much memory.

    CuPy's own limit cannot stay on, since it turns a plan that exceeds it into an error.
    """
    plans = namespace(array).fft.config.get_plan_cache()
    limit = max(MAX_PLAN_BYTES, PLAN_BYTES_PER_ARRAY_BYTE * array.nbytes)
    if plans.get_curr_memsize() > limit:
        previous_limit = plans.get_memsize()
        plans.set_memsize(limit)
        plans.set_memsize(previous_limit)
    return get_scipy_module(array, "fft")


def _pad_to_two_axes(tables: Sequence[AxisTables], xp: ModuleType) -> Sequence[AxisTables]:
    """The kernels take two axes, so a single axis gets an outer axis of one cell."""
    return tables if len(tables) == 2 else (_get_identity_tables(xp), *tables)


@cache
def _get_identity_tables(xp: ModuleType) -> AxisTables:
    index = xp.zeros(1, int)
    real, complex_ = Lookup(index, xp.ones(1)), Lookup(index, xp.ones(1, complex))
    return AxisTables(1, 1, real, real, complex_, complex_)
