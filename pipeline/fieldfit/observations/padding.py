"""Operations on padded arrays of shape (member, row), on NumPy and CuPy.

Each member's entries come first, and padding fills the rest of its row. No result depends on the
other members, and all are deterministic on a GPU.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from fieldfit_kernels import binning
from fieldfit_kernels.backend import Array, is_on_host, namespace, to_host


@dataclass(frozen=True)
class Selection:
    """Some entries of each member, packed to the front. Padding repeats a member's last entry."""

    flat_indices: Array
    """(member, row): indices into the flattened source array."""
    is_entry: Array
    """(member, row): False on padding."""

    @classmethod
    def from_mask(cls, mask: Array) -> Self:
        """Select where `mask` is true. A member with no such entry is padded with its first."""
        xp, (member_count, width) = namespace(mask), mask.shape
        selected = xp.flatnonzero(mask)
        if not len(selected):
            return cls(xp.arange(member_count)[:, None] * width, xp.zeros((member_count, 1), bool))
        if member_count == 1:
            return cls(selected[None], xp.ones((1, len(selected)), bool))
        packed = cls.from_sizes(mask.sum(axis=1))
        first_indices = xp.arange(member_count)[:, None] * width
        indices = xp.where(packed.is_entry[:, :1], packed.take(selected), first_indices)
        return cls(indices, packed.is_entry)

    @classmethod
    def from_sizes(cls, sizes: Array) -> Self:
        """Select consecutive segments of a flat array, of `sizes` entries each."""
        xp = namespace(sizes)
        positions, ends = xp.arange(int(sizes.max())), xp.cumsum(sizes)[:, None]
        indices = xp.minimum(ends - sizes[:, None] + positions, xp.maximum(ends - 1, 0))
        return cls(indices, positions < sizes[:, None])

    def take(self, array: Array) -> Array:
        """Return the selected entries of `array`."""
        return array.reshape(-1).take(self.flat_indices)

    def take_weights(self, array: Array) -> Array:
        """Return the selected entries of `array`, with 0 on padding."""
        return namespace(array).where(self.is_entry, self.take(array), 0.0)


def take_rows(array: Array, indices: Array) -> Array:
    """Return `array[m, indices[m, k]]`, faster than `take_along_axis`. `indices` are in range."""
    member_count, width = array.shape
    if member_count > 1:
        indices = indices + namespace(array).arange(0, member_count * width, width)[:, None]
    return array.reshape(-1).take(indices)


def search_sorted(
    ascending: Array, queries: Array, side: Literal["left", "right"] = "left"
) -> Array:
    """Apply `searchsorted` to each member. `queries` has shape (member, query) and no NaN."""
    xp, (member_count, width) = namespace(ascending), ascending.shape
    if member_count == 1:
        return xp.searchsorted(ascending[0], queries, side=side)
    members = xp.arange(member_count)[:, None]

    def create_keys(values: Array) -> Array:
        """Complex numbers are ordered lexicographically, so one search serves all members."""
        keys = xp.empty(values.shape, complex)
        keys.real[...], keys.imag[...] = members, values
        return keys

    indices = xp.searchsorted(create_keys(ascending).reshape(-1), create_keys(queries), side=side)
    return indices - members * width


def sum_by_index(indices: Array, weights: Array, size: int) -> Array:
    """Apply a weighted `bincount` to each member, and return shape (member, `size`)."""
    xp, member_count = namespace(weights), len(weights)
    if is_on_host(weights):
        return binning.sum_by_index(indices, weights, size)
    # CuPy's bincount is not deterministic. A segmented scan is, and unlike fixed-point binning or
    # differences of a cumsum, it keeps the relative precision of sums of very small weights.
    order = xp.argsort(indices, axis=1)
    indices, sums = take_rows(indices, order), take_rows(weights, order)
    for shift in _list_scan_shifts(sums):
        is_same = indices[:, shift:] == indices[:, :-shift]
        sums[:, shift:] += xp.where(is_same, sums[:, :-shift], 0.0)
    bins = xp.broadcast_to(xp.arange(size), (member_count, size))
    last = xp.maximum(search_sorted(indices, bins, "right") - 1, 0)
    return xp.where(take_rows(indices, last) == bins, take_rows(sums, last), 0.0)


def compute_running_maximum(array: Array) -> Array:
    """Return the cumulative maximum of each member. CuPy has no `maximum.accumulate`."""
    if is_on_host(array):
        return np.maximum.accumulate(array, axis=1)
    result = array.copy()
    for shift in _list_scan_shifts(array):
        result[:, shift:] = namespace(array).maximum(result[:, shift:], result[:, :-shift])
    return result


def _list_scan_shifts(array: Array) -> list[int]:
    """Return the offsets of a Hillis-Steele scan along the rows of `array`."""
    return [2**power for power in range((array.shape[1] - 1).bit_length())]


def pad_rows(array: Array, before: int, after: int, value: float = 0) -> Array:
    """Add entries that hold `value` at the start and the end of each member."""
    member_count, width = array.shape
    padded = namespace(array).full((member_count, before + width + after), value, array.dtype)
    padded[:, before : before + width] = array
    return padded


def find_members(condition: Array) -> np.ndarray:
    """Return, on the host, the indices of the members for which `condition` is true."""
    return np.flatnonzero(to_host(condition))
