"""Densities of a continuous y, one for each row, as one member of an ensemble predicts them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from fieldfit.frames.cdf_transform import invert_linear_mass
from fieldfit.regression.scale import compute_student_logpdf
from fieldfit.regression.shape import SEGMENT_COUNT
from fieldfit.regression.warp import Warp

MIN_TAIL = 1e-12
"""Quantiles stop at this value of u and of 1 − u, so that they are finite."""
UPPER_TAIL_START = 0.999
"""Above this value of the CDF, its differences lose digits."""


@dataclass(frozen=True, eq=False)
class Components:
    """y = g⁻¹(location + scale · z), where the Student-t CDF of z has a piecewise linear density.

    The arguments and the results of the methods have the shape (row, value).
    """

    warp: Warp
    degrees: float
    location: np.ndarray
    scale: np.ndarray
    """(row, 1), like `location`."""
    heights: np.ndarray
    """(row, knot): the density of u at `shape.KNOTS`."""

    def select_rows(self, rows: np.ndarray) -> "Components":
        """Return the densities of `rows`."""
        return replace(
            self, location=self.location[rows], scale=self.scale[rows], heights=self.heights[rows]
        )

    def pdf(self, y: np.ndarray) -> np.ndarray:
        """Return the density at `y`."""
        targets, slopes = self.warp.forward(y)
        z = (targets - self.location) / self.scale
        _, fraction, lower, upper = self._locate(special.stdtr(self.degrees, z), self.heights)
        base = np.exp(compute_student_logpdf(z, self.degrees)) * slopes / self.scale
        return np.asarray(base * (lower + fraction * (upper - lower)))

    def compute_tail(self, y: np.ndarray, is_upper: bool = False) -> np.ndarray:
        """Return the probability below `y`, or above it if `is_upper`."""
        z = (self.warp.forward(y)[0] - self.location) / self.scale
        return self.integrate_heights(special.stdtr(self.degrees, -z if is_upper else z), is_upper)

    def compute_mass(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the probability between `starts` and `ends`, accurately in either tail."""
        below = self.compute_tail(starts)
        masses = self.compute_tail(ends) - below
        if (is_upper := below > UPPER_TAIL_START).any():
            upper = self.compute_tail(starts, True) - self.compute_tail(ends, True)
            masses = np.where(is_upper, upper, masses)
        return np.asarray(masses.clip(0))

    def integrate_heights(self, u: np.ndarray, is_upper: bool = False) -> np.ndarray:
        """Return the integral of `heights` over the first `u` of [0, 1], or the last."""
        heights = self.heights[:, ::-1] if is_upper else self.heights
        integrals = self._upper_integrals if is_upper else self._integrals
        segments, fraction, lower, upper = self._locate(u, heights)
        partial = fraction * (lower + fraction * (upper - lower) / 2) / SEGMENT_COUNT
        return np.asarray(np.take_along_axis(integrals, segments, axis=1) + partial)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        """Return the y below which the probability is `levels`."""
        rows, segments = np.arange(len(levels))[:, None], np.zeros(levels.shape, int)
        for bit in reversed(range((SEGMENT_COUNT - 1).bit_length())):
            segments += 2**bit * (self._integrals[rows, segments + 2**bit] <= levels)
        lower, upper = self.heights[rows, segments], self.heights[rows, segments + 1]
        masses = (levels - self._integrals[rows, segments]).clip(0)
        length = invert_linear_mass(masses, lower, (upper - lower) * SEGMENT_COUNT)
        return self.transform_uniform(segments / SEGMENT_COUNT + length)

    def transform_uniform(self, u: np.ndarray) -> np.ndarray:
        """Return the y at `u`, which may also have the shape (1, value)."""
        z = special.stdtrit(self.degrees, u.clip(MIN_TAIL, 1 - MIN_TAIL))
        return self.warp.inverse(self.location + self.scale * z)

    @cached_property
    def _integrals(self) -> np.ndarray:
        return _integrate_segments(self.heights)

    @cached_property
    def _upper_integrals(self) -> np.ndarray:
        return _integrate_segments(self.heights[:, ::-1])

    @staticmethod
    def _locate(u: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the segment of each `u`, the fraction of it below `u`, and its two `heights`."""
        segments = np.minimum((u * SEGMENT_COUNT).astype(int), SEGMENT_COUNT - 1)
        lower, upper = (np.take_along_axis(heights, segments + end, axis=1) for end in (0, 1))
        return segments, u * SEGMENT_COUNT - segments, lower, upper


def _integrate_segments(heights: np.ndarray) -> np.ndarray:
    masses = (heights[:, 1:] + heights[:, :-1]) / (2 * SEGMENT_COUNT)
    return np.asarray(np.cumulative_sum(masses, axis=1, include_initial=True))
