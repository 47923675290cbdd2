"""The GPU's side of `binning`. CuPy's `add.at` and `bincount` round differently on each run."""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

from fieldfit_kernels.backend import TINY, Array, namespace
from fieldfit_kernels.cuda.launch import plan_launch

MAX_WHOLE_UNITS = 2**62
"""A count, in units, stays below this so that it fits a signed 64-bit word."""
FRACTIONS_PER_UNIT = 2**31
"""The resolution of the second word of a count. `binning.cu` has the same value."""

type AxisLayouts = tuple[tuple[int, ...], ...]
"""For each axis, the fields of `AxisLayout` in `binning.cu`."""


class AxisCells(NamedTuple):
    """What the kernels need to know of an `Axis`."""

    cell_count: int
    is_periodic: bool


def scatter(
    axes: Sequence[AxisCells],
    coordinates: Sequence[Array],
    weights: Array,
    shape: Sequence[int],
    min_interval_width: float,
) -> Array:
    """Sum the weighted taps of the points, (member, point), into shape (member, *`shape`)."""
    xp, (member_count, point_count) = namespace(weights), weights.shape
    if not weights.size:
        return xp.zeros((member_count, *shape))
    weights = xp.ascontiguousarray(weights, float)
    interval_count = sum(isinstance(coordinate, tuple) for coordinate in coordinates)
    # Each tap and each final sum fits a word. Intermediate sums may wrap around.
    max_multiple = max(point_count, min_interval_width**-interval_count)
    units = xp.maximum(xp.abs(weights).max(axis=1) * (max_multiple / MAX_WHOLE_UNITS), TINY)
    words = xp.zeros((member_count, *shape, 2), "int64")
    plan_launch(weights.shape, 1).launch(
        "binning",
        "bin_points",
        *_pack_coordinates(axes, coordinates, shape, xp),
        *(weights, min_interval_width, units, math.prod(shape), words),
    )
    units = units.reshape(-1, *[1] * len(shape))
    return (words[..., 0] + words[..., 1] / FRACTIONS_PER_UNIT) * units


def gather(axes: Sequence[AxisCells], table: Array, positions: Sequence[Array]) -> Array:
    """Interpolate `table`, of shape (member, cell, column), to shape (member, point, column)."""
    xp, (member_count, cell_count, column_count) = namespace(table), table.shape
    result = xp.empty((*positions[0].shape, column_count))
    if result.size:
        plan_launch((member_count, result.size // member_count), 1).launch(
            "binning",
            "interpolate",
            *_pack_coordinates(axes, positions, [axis.cell_count for axis in axes], xp),
            *(table, cell_count, column_count, result),
        )
    return result


def _pack_coordinates(
    axes: Sequence[AxisCells], coordinates: Sequence[Array], shape: Sequence[int], xp: ModuleType
) -> tuple[int, Array, Array]:
    """Return the kernel arguments `ndim`, `layouts` and `coordinates`."""
    layouts, planes = [], list[Array]()
    for axis, coordinate, size in zip(axes, coordinates, shape, strict=True):
        is_interval = isinstance(coordinate, tuple)
        layouts.append((axis.cell_count, axis.is_periodic, is_interval, size, len(planes)))
        planes += coordinate if is_interval else [coordinate]
    stacked = xp.stack(planes) if len(planes) > 1 else planes[0]
    return len(axes), _upload_layouts(tuple(layouts), xp), xp.ascontiguousarray(stacked, float)


@lru_cache(maxsize=256)
def _upload_layouts(layouts: AxisLayouts, xp: ModuleType) -> Array:
    return xp.asarray(layouts, "int64")
