"""The monotonic map from one column, in the data's units, onto [0, 1]."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldfit.frames.cdf_transform import CdfTransform, MemberScalar, align_members, search_flat
from fieldfit.frames.extrapolation import Extrapolation
from fieldfit.frames.polynomial import Polynomial
from fieldfit.frames.tail_model import TailModel
from fieldfit_kernels.backend import TINY, Array, namespace


class LocationScale(NamedTuple):
    """The location and the log scale of a standardised column, at each of some points."""

    location: Array
    log_scale: Array

    def select_members(self, indices: Array) -> "LocationScale":
        """Return the values of the members `indices` of a batch."""
        return LocationScale(self.location[indices], self.log_scale[indices])


@dataclass(frozen=True)
class AxisTransform:
    """Maps one column onto [0, 1], for one fit or for a batch.

    The steps are: subtract `origin` and divide by `unit`; take asinh within `log_span`; subtract
    the local location and divide by the local scale; apply `cdf`; truncate to the bounds. For a
    batch, the arrays passed to a method have shape (member, ...) or (1, ...).

    Attributes
    ----------
    origin, unit
        The affine standardisation.
    low, high
        The bounds, in the data's units. All members of a batch share them.
    is_periodic
        Whether the column repeats with period `unit`.
    log_span
        The range of scaled values on which asinh applies. The map continues linearly outside it,
        so that a power-law tail keeps a finite mean. (0, 0) is equivalent to None.
    cdf
        The CDF of the base density. None is the identity.
    location_scale
        A table of location and log scale over the unit box of the earlier columns, of shape
        ([member,] *cell counts, 2).
    step
        The quantisation step with which the column was recorded, or 0.
    wide_steps
        Shape ([member,] 3, value): the sorted values whose interval is wider than `step`, the
        starts of their intervals, and the ends. A batch is padded with infinity.
    tails
        The fitted tails. They are no part of the map: `tail_cells` writes them into a density.
    extrapolation
        How y spreads where x is beyond the rows. `extended_frame` applies it.
    polynomial
        A function of the first columns that adds to the location in `location_scale`.
    """

    origin: MemberScalar
    unit: MemberScalar
    low: float = -np.inf
    high: float = np.inf
    is_periodic: bool = False
    log_span: tuple[MemberScalar, MemberScalar] | None = None
    cdf: CdfTransform | None = None
    location_scale: Array | None = None
    step: MemberScalar = 0.0
    wide_steps: Array | None = None
    tails: TailModel | None = None
    extrapolation: Extrapolation | None = None
    polynomial: Polynomial | None = None

    def get_recorded_interval(self, values: Array) -> tuple[Array, Array]:
        """Return the start and the end of the interval that is rounded to each of `values`."""
        xp, half_step = namespace(values), align_members(self.step, values) / 2
        start, end = values - half_step, values + half_step
        if self.wide_steps is not None:
            wide_values, starts, ends = xp.moveaxis(self.wide_steps, -2, 0)
            index = search_flat(wide_values, values, slice(-1))
            is_wide = wide_values.take(index) == values
            start = xp.where(is_wide, starts.take(index), start)
            end = xp.where(is_wide, ends.take(index), end)
        if self.is_periodic:
            return start, end
        return xp.maximum(start, self.low), xp.minimum(end, self.high)

    def forward(
        self, values: Array, location_scale: tuple[Array, Array] | None
    ) -> tuple[Array, Array]:
        """Return the positions of `values`, and the log of the map's derivative there.

        Values are not checked against the bounds. The log derivative broadcasts to their shape.
        """
        position, log_slope = self._forward_untruncated(values, location_scale)
        if not self._may_be_truncated:
            return position, log_slope
        start, span = self._compute_truncation(location_scale, values.ndim)
        return ((position - start) / span).clip(0, 1), log_slope - namespace(span).log(span)

    def inverse(self, position: Array, location_scale: tuple[Array, Array] | None) -> Array:
        """Return the values at `position`, clipped to the bounds."""
        xp = namespace(position)
        if self._may_be_truncated:
            start, span = self._compute_truncation(location_scale, position.ndim)
            position = start + span * position
        values = self.cdf.inverse(position) if self.cdf else position
        if location_scale:
            location, log_scale = location_scale
            values = location + values * xp.exp(log_scale)
        if self.log_span:
            start, end = (xp.arcsinh(align_members(end, values)) for end in self.log_span)
            inside = xp.minimum(xp.maximum(values, start), end)
            values = xp.sinh(inside) + (values - inside) * xp.cosh(inside)
        values = align_members(self.origin, values) + align_members(self.unit, values) * values
        return values.clip(self.low, self.high)

    def standardize(self, values: Array) -> tuple[Array, Array]:
        """Apply `origin`, `unit` and `log_span`. Also return the log of the derivative."""
        xp, unit = namespace(values), align_members(self.unit, values)
        scaled = (values - align_members(self.origin, values)) / unit
        log_slope = -xp.log(unit)
        if not self.log_span:
            return scaled, log_slope
        start, end = (align_members(end, values) for end in self.log_span)
        inside = xp.minimum(xp.maximum(scaled, start), end)
        inverse_slope = xp.sqrt(1 + inside**2)
        standardized = xp.arcsinh(inside) + (scaled - inside) / inverse_slope
        return standardized, log_slope - xp.log(inverse_slope)

    @property
    def _may_be_truncated(self) -> bool:
        has_bound = self.low > -np.inf or self.high < np.inf
        return self.cdf is not None and has_bound and not self.is_periodic

    def _compute_truncation(
        self, location_scale: tuple[Array, Array] | None, ndim: int
    ) -> tuple[Array, Array]:
        """Return the start and the length of the range of the CDF that lies within the bounds.

        It is all of [0, 1] for a member that has no tail on the side of a bound.
        """
        assert self.cdf is not None
        xp = namespace(self.cdf.knots)
        start, end = xp.zeros((1,) * ndim), xp.ones((1,) * ndim)
        crossing_mass = xp.zeros(())
        if self.low > -np.inf:
            start = self._forward_untruncated(xp.full(start.shape, self.low), location_scale)[0]
            crossing_mass = crossing_mass + self.cdf.below
        if self.high < np.inf:
            end = self._forward_untruncated(xp.full(end.shape, self.high), location_scale)[0]
            crossing_mass = crossing_mass + self.cdf.above
        span = xp.maximum(end - start, TINY)
        is_truncated = align_members(crossing_mass > 0, span)
        return xp.where(is_truncated, start, 0.0), xp.where(is_truncated, span, 1.0)

    def _forward_untruncated(
        self, values: Array, location_scale: tuple[Array, Array] | None
    ) -> tuple[Array, Array]:
        xp = namespace(values)
        values, log_slope = self.standardize(values)
        if location_scale:
            location, log_scale = location_scale
            values, log_slope = (values - location) * xp.exp(-log_scale), log_slope - log_scale
        if not self.cdf:
            return values, log_slope
        if not self.is_periodic:
            position, log_density = self.cdf.forward(values)
            return position, log_slope + log_density
        period_index = xp.floor(values)
        position, log_density = self.cdf.forward(values - period_index)
        return position + period_index, log_slope + log_density
