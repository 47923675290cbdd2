"""The lattice on the unit box. Arrays end in its axes, x first and then y."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from fieldfit_kernels.arrays.batch import multiply_add
from fieldfit_kernels.arrays.threads import run_threaded
from fieldfit_kernels.axis import Axis, get_fourier_tables
from fieldfit_kernels.backend import Array, is_on_host, namespace
from fieldfit_kernels.cuda import fourier


@dataclass(frozen=True)
class Lattice:
    """The product of some axes, with the transform between its modes and its cells.

    Parameters
    ----------
    x
        The axes that the density is conditioned on.
    y
        The axes that the density is normalized over.
    """

    x: tuple[Axis, ...]
    y: tuple[Axis, ...]

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return self.x + self.y

    @cached_property
    def ndim(self) -> int:
        return len(self.axes)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The number of cells along each axis, without padding."""
        return tuple(axis.cell_count for axis in self.axes)

    @cached_property
    def mode_shape(self) -> tuple[int, ...]:
        """The number of modes along each axis."""
        return tuple(axis.mode_count for axis in self.axes)

    @cached_property
    def size(self) -> int:
        """The number of cells, without padding."""
        return math.prod(self.shape)

    @cached_property
    def y_size(self) -> int:
        """The number of cells at one x."""
        return math.prod(axis.cell_count for axis in self.y)

    @cached_property
    def volume(self) -> float:
        """The volume with padding, where the unit box has 1."""
        return math.prod(self.mode_shape) / self.size

    @cached_property
    def array_axes(self) -> tuple[int, ...]:
        """The negative index of each axis in an array."""
        return tuple(range(-self.ndim, 0))

    @cached_property
    def y_array_axes(self) -> tuple[int, ...]:
        return self.array_axes[len(self.x) :]

    def to_cells(self, coefficients: Array, scale: Array | None = None) -> Array:
        """Return Σ `scale` · `coefficients` · ψ, from (..., *mode_shape) to (..., *shape)."""
        if self._uses_fused_fft(coefficients):
            return fourier.to_cells(self._get_fourier_tables(coefficients), coefficients, scale)
        xp = namespace(coefficients)
        if scale is not None:
            coefficients = run_threaded(xp.multiply, scale, coefficients)
        for array_axis, axis in zip(self.array_axes, self.axes, strict=True):
            coefficients = axis.to_cells(coefficients, array_axis)
        return xp.ascontiguousarray(coefficients)

    def to_modes(
        self, values: Array, scale: Array | None = None, addend: Array | None = None
    ) -> Array:
        """Return `scale` · Σ `values` · ψ + `addend`, from (..., *shape) to (..., *mode_shape).

        Without `addend`, this is the adjoint of `to_cells`. It is not the inverse.
        """
        if self._uses_fused_fft(values):
            return fourier.to_modes(self._get_fourier_tables(values), values, scale, addend)
        for array_axis in self.array_axes:
            values = self.axes[array_axis].to_modes(values, array_axis)
        if scale is not None and addend is not None:
            return multiply_add(scale, values, addend, out=values)
        if scale is not None:
            values *= scale
        if addend is not None:
            values += addend
        return values

    def with_shape(self, shape: tuple[int, ...]) -> "Lattice":
        """Return the same box and edges with the cell counts in `shape`."""
        axes = tuple(
            replace(axis, cell_count=cell_count)
            for cell_count, axis in zip(shape, self.axes, strict=True)
        )
        return Lattice(axes[: len(self.x)], axes[len(self.x) :])

    @cached_property
    def with_padding(self) -> "Lattice":
        """The lattice whose cells include the padding. Its modes are larger by √volume."""
        x, y = (
            tuple(Axis(axis.mode_count) if axis.edge == "free" else axis for axis in axes)
            for axes in (self.x, self.y)
        )
        return Lattice(x, y)

    def pad(self, values: Array, mode: str = "constant") -> Array:
        """Add the padding to `values`, (batch, *shape), in a `mode` of `numpy.pad`."""
        widths = [(0, 0)] + [(axis.padding, axis.padding) for axis in self.axes]
        return namespace(values).pad(values, widths, mode) if self.volume > 1 else values

    def crop_padding(self, values: Array) -> Array:
        """Drop the padding from a batch of `values`. An axis of length 1 is left as it is."""
        slices = (
            slice(axis.padding, axis.padding + axis.cell_count) if length > 1 else slice(None)
            for axis, length in zip(self.axes, values.shape[1:], strict=True)
        )
        return values[(..., *slices)]

    def _get_fourier_tables(self, array: Array) -> list[fourier.AxisTables]:
        return [get_fourier_tables(axis, namespace(array)) for axis in self.axes]

    def _uses_fused_fft(self, array: Array) -> bool:
        if is_on_host(array) or self.ndim > 2:
            return False
        return not all(axis.prefers_matrix(array, axis.mode_count) for axis in self.axes)


def resize_coefficients(coefficients: Array, lattice: Lattice) -> Array:
    """Truncate or zero-pad the last axes of `coefficients` to `lattice.mode_shape`."""
    source_shape = coefficients.shape[-lattice.ndim :]
    common_modes = (
        ...,
        *(slice(min(pair)) for pair in zip(source_shape, lattice.mode_shape, strict=True)),
    )
    result = namespace(coefficients).zeros(coefficients.shape[: -lattice.ndim] + lattice.mode_shape)
    result[common_modes] = coefficients[common_modes]
    return result
