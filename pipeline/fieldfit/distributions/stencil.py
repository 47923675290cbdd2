"""Multilinear interpolation at fixed points, prepared once and applied to many arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, namespace


@dataclass(frozen=True)
class StencilAxis:
    """The two cells around each point along one axis."""

    stride: Array | int
    """The flat index of the upper cell minus that of the lower cell."""
    lower_weight: Array
    upper_weight: Array


@dataclass(frozen=True)
class Stencil:
    """The cells around some points of the unit box, and their interpolation weights."""

    shape: tuple[int, ...]
    """The number of cells along each axis."""
    index: Array | int
    """The flat index of the lowest corner for each point."""
    axes: tuple[StencilAxis, ...]

    @classmethod
    def from_positions(cls, axes: Sequence[Axis], positions: Sequence[Array]) -> Self:
        """Locate `positions`, which broadcast, between the cell centres of `axes`."""
        shape = tuple(axis.cell_count for axis in axes)
        index, stencil_axes = 0, []
        for number, (axis, position) in enumerate(zip(axes, positions, strict=True)):
            xp, cell_count = namespace(position), axis.cell_count
            stride: Array = math.prod(shape[number + 1 :])
            coordinate = position * cell_count - 0.5
            if axis.edge == "periodic" or cell_count == 1:
                floor = xp.floor(coordinate)
                lower = floor.astype(int) % cell_count
                index = index + lower * stride
                stride = xp.where(lower == cell_count - 1, (1 - cell_count) * stride, stride)
            else:
                coordinate = coordinate.clip(0, cell_count - 1)
                floor = xp.minimum(xp.floor(coordinate), cell_count - 2)
                index = index + floor.astype(int) * stride
            coordinate -= floor
            stencil_axes.append(StencilAxis(stride, 1 - coordinate, coordinate))
        return cls(shape, index, tuple(stencil_axes))

    def append_index(self, index: Array, size: int) -> Self:
        """Add a last axis of `size` entries, which is read at `index` without interpolation."""
        axes = (StencilAxis(a.stride * size, a.lower_weight, a.upper_weight) for a in self.axes)
        return type(self)((*self.shape, size), self.index * size + index, tuple(axes))

    def interpolate(self, values: Array, trailing_ndim: int = 0) -> Array:
        """Return `values` of shape (*batch, *shape, *trailing) as (*batch, *points, *trailing).

        With batch axes ([member,] [draw]), the points have shape ([member,] point). A stencil
        without axes has one point.
        """
        xp, lattice_end = namespace(values), values.ndim - trailing_ndim
        batch_shape = values.shape[: lattice_end - len(self.shape)]
        trailing_shape = values.shape[lattice_end:]
        if not self.shape:
            return values.reshape(*batch_shape, 1, *trailing_shape)
        flat = xp.ascontiguousarray(values).reshape(-1, *trailing_shape)

        def align(array: Array) -> Array:
            return insert_draw_axes(array, len(batch_shape))

        def blend_corners(index: Array, axes: Sequence[StencilAxis]) -> Array:
            if not axes:
                return flat.take(index, axis=0)
            axis, broadcast = axes[0], (..., *[None] * trailing_ndim)
            lower = blend_corners(index, axes[1:])
            upper = blend_corners(index + align(axis.stride), axes[1:])
            lower *= align(axis.lower_weight)[broadcast]
            upper *= align(axis.upper_weight)[broadcast]
            lower += upper
            return lower

        index = align(self.index)
        if batch_shape:
            index = index + xp.arange(0, len(flat), math.prod(self.shape)).reshape(*batch_shape, 1)
        return blend_corners(index, self.axes)


def insert_draw_axes(array: Array, batch_ndim: int, trailing_ndim: int = 1) -> Array:
    """Reshape `array` from ([member,] *trailing) to broadcast with ([member,] [draw,] *trailing).

    `batch_ndim` counts the member and draw axes of the target. A scalar is returned as it is.
    """
    member_ndim = getattr(array, "ndim", 0) - trailing_ndim
    if not 0 < member_ndim < batch_ndim:
        return array
    return array[(*[slice(None)] * member_ndim, *[None] * (batch_ndim - member_ndim))]
