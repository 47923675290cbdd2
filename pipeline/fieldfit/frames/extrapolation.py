"""What p(y|x) does where x is beyond the range of the rows.

Nothing says whether a trend continues there or stops. So the density at the edge of the range is
stretched along y, more with distance, until it covers both. The stretch moves the two ends of the
density's core outwards, is linear between them, and keeps the bounds of y in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from fieldfit.frames.cdf_transform import align_members
from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace

RAMP_FRACTION = 0.5
"""The growth reaches half its rate at this fraction of the range of x past an edge."""
MAX_FRACTION_OF_GAP = 0.9
"""The core moves at most this fraction of the way to a bound, which leaves room for the tail."""
MIN_RELATIVE_GAP = 1e-9
"""A core that touches a bound is taken to be this fraction of its width away from it."""
MAX_MAGNITUDE = 1e150
"""Distances are clipped to this, so that an infinite x or y gives no NaN."""


class Extrapolation(NamedTuple):
    """One y near the two ends of each x. Arrays have shape ([member,] x axis, 2), in data units."""

    edge: Array
    """The minimum and the maximum of x."""
    trend: Array
    """The change of y per unit of distance past `edge`, if the trend continues."""
    growth: Array
    """How far both ends of the core move in addition, per unit of a long distance."""
    centre: Array
    spread: Array
    """The core at `edge`, for a frame that has no location and scale of its own."""


class Extension(NamedTuple):
    """What an `Extrapolation` gives at some x."""

    downward: Array
    upward: Array
    """How far the lower and the upper end of the core move. Both are 0 within the range of x."""
    centre: Array
    spread: Array


def compute_extension(model: Extrapolation, x: Sequence[Array]) -> Extension | None:
    """Add up the extensions past each edge. On a CPU, return None if no point is past any."""
    xp = namespace(model.edge)
    downward = upward = centre = spread = xp.zeros(())
    for axis, column in enumerate(x):
        for side, sign in enumerate((-1, 1)):
            part = Extrapolation(
                *(align_members(field[..., axis, side], column) for field in model)
            )
            distance = (sign * (column - part.edge)).clip(0, MAX_MAGNITUDE)
            if is_on_host(distance) and not distance.any():
                continue
            # A trend bends gradually, so the growth starts from 0.
            width = align_members(model.edge[..., axis, 1] - model.edge[..., axis, 0], column)
            growth = part.growth * (distance / (distance + RAMP_FRACTION * width + TINY))
            downward = downward + distance * (growth + xp.maximum(-part.trend, 0))
            upward = upward + distance * (growth + xp.maximum(part.trend, 0))
            # At a corner of two x, each edge counts by how much it extends the core.
            weight = distance * (2 * growth + abs(part.trend))
            centre, spread = centre + weight * part.centre, spread + weight * part.spread
    if not upward.ndim:
        return None
    total = downward + upward + TINY
    return Extension(downward, upward, centre / total, spread / total)


class _CoreEnd(NamedTuple):
    """One end of the core, before and after the stretch."""

    old: Array
    new: Array
    slope: Array
    curvature: Array
    """A distance d past `old` becomes slope · d / (1 + curvature · d) past `new`. That maps the
    bound to itself, and is linear without one."""

    def stretch(self, distance: Array) -> Array:
        return self.slope * distance / (1 + self.curvature * distance)

    def shrink(self, distance: Array) -> tuple[Array, Array]:
        """Invert `stretch`. Also return the inverse's slope."""
        remainder = (1 - self.curvature * distance / self.slope).clip(MIN_RELATIVE_GAP**2, None)
        return distance / (self.slope * remainder), 1 / (self.slope * remainder**2)


@dataclass(frozen=True)
class Stretch:
    """An increasing map from y at the edge of the range of x to y at points beyond it."""

    is_stretched: Array
    factor: Array
    """The slope within the core."""
    lower: _CoreEnd
    upper: _CoreEnd
    bounds: tuple[float, float]

    @classmethod
    def from_core(
        cls, start: Array, end: Array, extension: Extension, bounds: tuple[float, float]
    ) -> Self:
        """Return the map that moves the core from `start` to `end` outwards by `extension`."""
        xp, lengths = namespace(start), (extension.downward, extension.upward)
        is_stretched = (lengths[0] + lengths[1] > 0) & (end > start)
        width = xp.where(is_stretched, end - start, 1.0)
        gaps = [
            xp.maximum(g, MIN_RELATIVE_GAP * width) for g in (start - bounds[0], bounds[1] - end)
        ]
        moves = []
        for length, gap in zip(lengths, gaps, strict=True):
            ratio = length / gap + TINY
            moves.append(MAX_FRACTION_OF_GAP * length * (xp.tanh(ratio) / ratio))
        factor = 1 + (moves[0] + moves[1]) / width
        ends = []
        for sign, old, move, gap in zip((-1, 1), (start, end), moves, gaps, strict=True):
            # Near a bound the tail is stretched less than the core, or it would pile up there.
            slope = 1 + (factor - 1) / (1 + (factor - 1) * width / (2 * (gap - move)))
            ends.append(_CoreEnd(old, old + sign * move, slope, slope / (gap - move) - 1 / gap))
        lower, upper = ends
        return cls(is_stretched, factor, lower, upper, bounds)

    def forward(self, values: Array) -> Array:
        """Return the stretched `values`."""
        xp, lower, upper = namespace(values), self.lower, self.upper
        inside = self._clip(values)
        below, above = xp.maximum(lower.old - inside, 0), xp.maximum(inside - upper.old, 0)
        offset = xp.minimum(xp.maximum(inside, lower.old), upper.old) - lower.old
        stretched = lower.new + self.factor * offset + upper.stretch(above) - lower.stretch(below)
        stretched = stretched.clip(*self.bounds)
        return xp.where(self.is_stretched & (inside == values), stretched, values)

    def inverse(self, values: Array) -> tuple[Array, Array]:
        """Return the values that are stretched to `values`, and the log of that map's slope."""
        xp, lower, upper = namespace(values), self.lower, self.upper
        inside = self._clip(values)
        below, lower_slope = lower.shrink(xp.maximum(lower.new - inside, 0))
        above, upper_slope = upper.shrink(xp.maximum(inside - upper.new, 0))
        offset = xp.minimum(xp.maximum(inside, lower.new), upper.new) - lower.new
        original = lower.old + offset / self.factor + above - below
        slope = xp.where(below > 0, lower_slope, xp.where(above > 0, upper_slope, 1 / self.factor))
        is_moved = self.is_stretched & (inside == values)
        return xp.where(is_moved, original.clip(*self.bounds), values), is_moved * xp.log(slope)

    def _clip(self, values: Array) -> Array:
        low, high = self.bounds
        return values.clip(max(low, -MAX_MAGNITUDE), min(high, MAX_MAGNITUDE))
