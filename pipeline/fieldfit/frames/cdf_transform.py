"""The cumulative distribution function of a base density, which maps the real line onto [0, 1]."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace
from fieldfit_kernels.binning import search_sorted

type MemberScalar = float | Array
"""A float for one fit, or an array of shape (member,) for a batch."""


def align_members(scalar: MemberScalar, values: Array) -> MemberScalar:
    """Reshape `scalar` so that it broadcasts against `values`, of shape (member, ...)."""
    if not getattr(scalar, "ndim", 0):
        return scalar
    return scalar.reshape(-1, *[1] * (values.ndim - 1))  # type: ignore[union-attr]


def search_flat(ascending: Array, values: Array, columns: slice) -> Array:
    """Search `columns` of `ascending` for `values`, and return indices for `ascending.take`."""
    index = search_sorted(ascending[..., columns], values)
    if ascending.size > ascending.shape[-1]:
        starts = namespace(index).arange(0, ascending.size, ascending.shape[-1])
        index += align_members(starts, values)
    return index


class _KnotTable(NamedTuple):
    """The normalised base density at each knot. Each array has the shape of `knots`."""

    levels: Array
    densities: Array
    slopes: Array
    """The derivative of the density between this knot and the next."""


class _TailPoints(NamedTuple):
    """The points that may lie in a tail. Each array has shape (point,)."""

    index: Array
    """Selects them from the flattened array of all points."""
    sign: Array
    """−1 in the lower tail, +1 in the upper one, and 0 in neither."""
    mass: Array
    power: Array
    length: Array
    """The distance from the end knot at which the density has fallen by 2^(power + 1)."""


@dataclass(frozen=True)
class CdfTransform:
    """The CDF of a density that is linear between knots and has a power-law tail on each side.

    The record holds one fit or a batch. For a batch, the argument of `forward` and `inverse` has
    shape (member, ...) or (1, ...).

    Attributes
    ----------
    knots
        Increasing, of shape ([member,] knot). A batch is padded by repeating the last knot.
    shape
        The density at `knots`, up to a constant factor. It is padded in the same way.
    below, above
        The mass of each tail. With a mass of 0, values beyond the end knot are clipped to it.
    power
        The density in a tail falls as distance^−(power + 1). A float, or one for each tail, of
        shape ([member,] 2).
    """

    knots: Array
    shape: Array
    below: MemberScalar = 0.0
    above: MemberScalar = 0.0
    power: float | Array = 3.0

    def forward(self, values: Array) -> tuple[Array, Array]:
        """Return the CDF and the log density at `values`."""
        xp, table = namespace(self.knots), self._table
        inside = _clip_to_ends(values, self.knots)
        segment = search_flat(self.knots, inside, slice(1, -1))
        offset = inside - self.knots.take(segment)
        start_density = table.densities.take(segment)
        density = start_density + offset * table.slopes.take(segment)
        density = xp.maximum(density, align_members(table.densities.min(axis=-1), values))
        level = (table.levels.take(segment) + offset * (start_density + density) / 2).reshape(-1)
        log_density = xp.log(density).reshape(-1)

        excess = (values - inside).reshape(-1)
        index, sign, mass, power, length = self._find_tail_points(excess)
        log_ratio = xp.log1p(xp.where(sign != 0, abs(excess[index]), 0.0) / length)
        tail_level = (sign > 0) - sign * mass * xp.exp(-power * log_ratio)
        level[index] = xp.where(sign != 0, tail_level, level[index])
        log_density[index] -= (power + 1) * log_ratio
        return level.clip(0, 1).reshape(inside.shape), log_density.reshape(inside.shape)

    def inverse(self, level: Array) -> Array:
        """Return the values at which the CDF equals `level`."""
        xp, table = namespace(self.knots), self._table
        inside = _clip_to_ends(level, table.levels)
        segment = search_flat(table.levels, inside, slice(1, -1))
        offset = invert_linear_mass(
            inside - table.levels.take(segment),
            table.densities.take(segment),
            table.slopes.take(segment),
        )
        values = (self.knots.take(segment) + offset).reshape(-1)

        index, sign, mass, power, length = self._find_tail_points((level - inside).reshape(-1))
        outer_mass = abs((sign > 0) - xp.broadcast_to(level, inside.shape).reshape(-1)[index])
        with np.errstate(divide="ignore"):
            ratio = xp.where(sign != 0, outer_mass / (mass + TINY), 1.0) ** (-1 / power)
        values[index] += sign * length * (ratio - 1)
        return values.reshape(inside.shape)

    @cached_property
    def _table(self) -> _KnotTable:
        xp = namespace(self.knots)
        widths = xp.diff(self.knots)
        masses = widths * (self.shape[..., 1:] + self.shape[..., :-1]) / 2
        zero = xp.zeros((*masses.shape[:-1], 1))
        cumulative = xp.concatenate([zero, masses.cumsum(axis=-1)], axis=-1)
        factor = align_members(1 - self.below - self.above, masses) / cumulative[..., -1:]
        slopes = factor * xp.diff(self.shape) / xp.where(widths > 0, widths, 1.0)
        return _KnotTable(
            levels=align_members(self.below, masses) + factor * cumulative,
            densities=factor * self.shape,
            slopes=xp.concatenate([slopes, zero], axis=-1),
        )

    @cached_property
    def _tails(self) -> tuple[Array, Array, Array]:
        """The mass, the power and the length of the two tails, each of shape ([member,] 2)."""
        densities = self._table.densities
        masses, powers = namespace(densities).empty((2, *densities.shape[:-1], 2))
        masses[..., 0], masses[..., 1], powers[...] = self.below, self.above, self.power
        end_densities = densities[..., :: densities.shape[-1] - 1]
        return masses, powers, powers * masses / end_densities + TINY

    def _find_tail_points(self, excess: Array) -> _TailPoints:
        """Find the tail of each point, from its flattened signed `excess` over the end knots.

        A CPU keeps only the points with an excess. A GPU would have to wait to count them.
        """
        xp, (masses, powers, lengths) = namespace(excess), self._tails
        numbers = np.flatnonzero(excess != 0) if is_on_host(excess) else xp.arange(len(excess))
        index = numbers if is_on_host(excess) else slice(None)
        points_per_member = max(1, len(excess) // masses[..., 0].size)
        tail = 2 * (numbers // points_per_member) + (excess[index] > 0)
        mass = masses.take(tail)
        sign = xp.where(mass > 0, xp.sign(excess[index]), 0.0)
        return _TailPoints(index, sign, mass, powers.take(tail), lengths.take(tail))


def _clip_to_ends(values: Array, increasing: Array) -> Array:
    xp = namespace(increasing)
    first, last = (align_members(increasing[..., end], values) for end in (0, -1))
    return xp.minimum(xp.maximum(values, first), last)


def invert_linear_mass(mass: Array, height: Array, slope: Array) -> Array:
    """Return the distance t at which the integral of `height` + `slope` · t reaches `mass`."""
    xp = namespace(mass)
    root = xp.sqrt(xp.maximum(height**2 + 2 * slope * mass, 0))
    return 2 * mass / (height + root + TINY)
