"""Exact integrals of a function that is linear between the cell centres of one lattice axis.

The *knots* are 0, the cell centres and 1. A *segment* runs from one knot to the next.
"""

from dataclasses import dataclass
from typing import Any, Self

from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, namespace


def get_knots(cell_count: int, xp: Any) -> Array:
    """Return the positions of the `cell_count` + 2 knots, as an array of the namespace `xp`."""
    return ((xp.arange(cell_count + 2) - 0.5) / cell_count).clip(0, 1)


@dataclass(frozen=True)
class KnotTable:
    """A function's value at each knot of its last axis, and its integral from 0 to there."""

    heights: Array
    integrals: Array

    @classmethod
    def from_cells(cls, axis: Axis, values: Array) -> Self:
        """Extend `values` at the cell centres of `axis`, their last axis, to the knots."""
        xp = namespace(values)
        first, last = values[..., :1], values[..., -1:]
        if axis.edge == "periodic":
            first = last = (first + last) / 2
        heights = xp.concatenate([first, values, last], axis=-1).astype(float, copy=False)
        trapezoids = xp.zeros(heights.shape)
        xp.add(heights[..., :-1], heights[..., 1:], out=trapezoids[..., 1:])
        trapezoids[..., 1:] *= xp.diff(get_knots(axis.cell_count, xp)) / 2
        return cls(heights, trapezoids.cumsum(axis=-1))


@dataclass(frozen=True)
class PartialSegments:
    """For each of some positions, the part of its segment that lies below it.

    The integral from 0 to a position is `integrals[index] + lower_weight * heights[index] +
    upper_weight * heights[index + 1]`, for any `KnotTable`.
    """

    index: Array
    lower_weight: Array
    upper_weight: Array

    @classmethod
    def from_positions(cls, cell_count: int, positions: Array) -> Self:
        """Locate `positions` in [0, 1] on an axis of `cell_count` cells."""
        xp = namespace(positions)
        knots = get_knots(cell_count, xp)
        index = (positions * cell_count + 0.5).astype(int)
        length = positions - knots.take(index)
        upper_weight = (0.5 / xp.diff(knots)).take(index) * length * length
        return cls(index, length - upper_weight, upper_weight)
