"""A partition of the integers into bins, so that a lattice can hold one cell for each bin.

A bin usually holds one integer. Wide ranges get wider bins, and an end bin holds all the integers
up to a bound or to infinity. Within a bin the probability is uniform, or geometric in an end bin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fieldfit.frames.cdf_transform import search_flat
from fieldfit_kernels.backend import Array, namespace

MIN_DECAY_RATE = 1e-100
"""Stands for a rate of 0, so that the geometric formulas cover a uniform bin too."""
ROUNDING_TOLERANCE = 1e-9
"""An offset this close above an integer counts as that integer."""


@dataclass(frozen=True)
class IntegerBins:
    """Consecutive ranges of integers. Each array has shape ([member,] bin)."""

    starts: Array
    """The least integer of each bin."""
    sizes: Array
    """The number of its integers, which is infinite for an unbounded last bin."""
    slopes: Array
    """ln P(k + 1) − ln P(k) within it."""

    @classmethod
    def stack(cls, members: Sequence[Self], xp: Any) -> Self:
        """Return `members`, which have equally many bins, as a batch in the namespace `xp`."""
        fields = zip(*((each.starts, each.sizes, each.slopes) for each in members), strict=True)
        return cls(*(xp.asarray(np.array(field)) for field in fields))

    def __len__(self) -> int:
        return int(self.starts.shape[-1])

    def locate(self, integers: Array) -> tuple[Array, Self]:
        """Return the index of the bin of each of `integers`, or of the nearest, and those bins."""
        flat_index = search_flat(self.starts, integers + 0.5, slice(1, None))
        return flat_index % len(self), self.take(flat_index)

    def take(self, index: Array) -> Self:
        """Return the bins at the flat `index`, as arrays in its shape."""
        return type(self)(*(array.take(index) for array in (self.starts, self.sizes, self.slopes)))

    def compute_log_share(self, integers: Array) -> Array:
        """Return ln P(k | bin) for `integers`, which broadcast with the bins."""
        xp, offset = namespace(self.starts), integers - self.starts
        is_inside = (offset >= 0) & (offset < self.sizes)
        offset = xp.where(is_inside, offset, 0)
        distance = xp.where(self.slopes > 0, self.sizes - 1 - offset, offset)
        log_share = xp.log(self._compute_near_share(1)) - abs(self.slopes) * distance
        return xp.where(is_inside, log_share, -np.inf)

    def compute_share_below(self, limits: Array) -> Array:
        """Return P(k < limit | bin) for integer `limits`. It is continuous between integers."""
        xp = namespace(self.starts)
        offset = xp.minimum(xp.maximum(limits - self.starts, 0), self.sizes)
        is_rising = self.slopes > 0
        count = xp.where(is_rising, xp.where(is_rising, self.sizes, 0) - offset, offset)
        share = self._compute_near_share(count)
        return xp.where(is_rising, 1 - share, share)

    def compute_quantile(self, levels: np.ndarray) -> np.ndarray:
        """Return the least k of each bin with P(K ≤ k | bin) ≥ `levels`."""
        is_rising, rate = self.slopes > 0, self._decay_rate
        near_share = np.where(is_rising, 1 - levels, levels)
        with np.errstate(divide="ignore", invalid="ignore"):
            count = -np.log1p(near_share * np.expm1(-rate * self.sizes)) / rate
            offset = np.where(is_rising, self.sizes - count, count)
        offset = np.ceil(offset - ROUNDING_TOLERANCE) - 1
        return np.asarray(self.starts + offset.clip(0, self.sizes - 1))

    def compute_means(self) -> np.ndarray:
        """Return E[k | bin]."""
        rate, sizes = self._decay_rate, self.sizes
        with np.errstate(over="ignore", invalid="ignore"):
            distance = 1 / np.expm1(rate) - np.nan_to_num(sizes / np.expm1(rate * sizes))
        offset = np.where(self.slopes > 0, sizes - 1 - distance, distance)
        return np.asarray(self.starts + np.where(self.slopes == 0, (sizes - 1) / 2, offset))

    def interpolate_values(self, indices: np.ndarray) -> np.ndarray:
        """Map fractional bin `indices` to values, for labels. An end bin counts as a narrow one."""
        centres = self.starts + (np.where(self.slopes == 0, self.sizes, 1) - 1) / 2
        centres = np.where(self.slopes > 0, self.starts + self.sizes - 1, centres)
        overhang = indices - indices.clip(0, len(self) - 1)
        return np.asarray(np.interp(indices, np.arange(len(self)), centres) + overhang)

    @property
    def _decay_rate(self) -> Array:
        return namespace(self.slopes).maximum(abs(self.slopes), MIN_DECAY_RATE)

    def _compute_near_share(self, count: Array) -> Array:
        """Return the share of the `count` integers at the more probable end of each bin."""
        xp, rate = namespace(self.starts), self._decay_rate
        return xp.expm1(-rate * count) / xp.expm1(-rate * self.sizes)
