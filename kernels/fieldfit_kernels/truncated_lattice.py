"""A lattice that keeps all of its cells but only its smoothest modes.

Under a smooth prior most modes have next to no variance. Without them a transform is a few small
matrix products, and the likelihood is still that of the full lattice.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import ModuleType

import numpy as np

from fieldfit_kernels.axis import Axis, apply_matrix
from fieldfit_kernels.backend import Array, namespace, to_host
from fieldfit_kernels.lattice import Lattice

BOX_MULTIPLE = 8
"""Boxes are multiples of this, which suits matrix products and keeps cached bases few."""
MAX_TRUNCATED_MODES = 256
"""An axis that needs more modes keeps them all, since the FFT is then as fast as a matrix."""


@dataclass(frozen=True)
class TruncatedLattice(Lattice):
    """Coefficients have shape (..., *box_shape): the leading modes along each axis."""

    box_shape: tuple[int, ...]

    @cached_property
    def mode_shape(self) -> tuple[int, ...]:
        return self.box_shape

    @cached_property
    def volume(self) -> float:
        return Lattice(self.x, self.y).volume

    def to_cells(self, coefficients: Array, scale: Array | None = None) -> Array:
        xp = namespace(coefficients)
        values = coefficients if scale is None else scale * coefficients
        for array_axis in reversed(self.array_axes):
            axis, mode_count = self.axes[array_axis], self.box_shape[array_axis]
            if mode_count == axis.mode_count:
                values = axis.to_cells(values, array_axis)
            else:
                values = apply_matrix(_build_basis(axis, mode_count, xp), values, array_axis)
        return xp.ascontiguousarray(values)

    def to_modes(
        self, values: Array, scale: Array | None = None, addend: Array | None = None
    ) -> Array:
        for array_axis, axis, count in zip(self.array_axes, self.axes, self.box_shape, strict=True):
            values = axis.to_modes(values, array_axis, count)
        values = values if scale is None else values * scale
        return values if addend is None else values + addend


def truncate_lattice(lattice: Lattice, box_shape: tuple[int, ...]) -> Lattice:
    """Return `lattice` with at least the first `box_shape` modes along each axis."""
    box_shape = tuple(
        count if count <= MAX_TRUNCATED_MODES else full_count
        for count, full_count in zip(box_shape, lattice.mode_shape, strict=True)
    )
    if box_shape == lattice.mode_shape:
        return lattice
    return TruncatedLattice(lattice.x, lattice.y, box_shape)


@lru_cache(maxsize=64)
def _build_basis(axis: Axis, mode_count: int, xp: ModuleType) -> Array:
    """Return the first `mode_count` modes of `axis` as columns over its cells."""
    return xp.ascontiguousarray(axis.to_cells(xp.eye(mode_count, axis.mode_count), -1).T)


def find_bounding_box(is_kept: Array) -> tuple[int, ...]:
    """Return the shape of the leading modes that hold every true entry of `is_kept`.

    `is_kept` has shape (batch, *mode_shape). Each size is rounded up to `BOX_MULTIPLE`.
    """
    xp, union = namespace(is_kept), is_kept.any(axis=0)
    projections = [
        xp.moveaxis(union, axis, 0).reshape(count, -1).any(axis=1)
        for axis, count in enumerate(union.shape)
    ]
    projections = np.split(to_host(xp.concatenate(projections)), np.cumsum(union.shape)[:-1])
    return tuple(
        min(
            len(is_used),
            BOX_MULTIPLE * (int(np.flatnonzero(is_used).max(initial=0)) // BOX_MULTIPLE + 1),
        )
        for is_used in projections
    )
