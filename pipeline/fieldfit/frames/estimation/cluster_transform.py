"""The transform of a y axis that gives cells to every cluster of rows, however narrow or distant.

The rows are cut into windows of equal weight. The transform is about linear near each window, and
logarithmic in the distance between them.
"""

from dataclasses import dataclass, replace
from typing import Self

from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.cdf_transform import CdfTransform, align_members
from fieldfit.frames.estimation.knots import create_even_levels, create_knot_levels, sort_distinct
from fieldfit.observations import Marginal
from fieldfit.observations.padding import pad_rows, take_rows
from fieldfit_kernels.backend import Array, namespace

MIN_WINDOW_COUNT, MAX_WINDOW_COUNT, MIN_WINDOW_ROWS = 4, 48, 10
"""With fewer rows in a window, chance alone would make some windows narrow."""
CROWDING_RATIO = 40
"""A transform crowds a window if it gives it this many times less than its share of the axis."""
LINEAR_WIDTH_FACTOR = 12
"""The transform is about linear within this many of a window's widths."""
MIN_RELATIVE_WIDTH = 1e-12
"""Below this fraction of the box, too few digits are left to tell a window's rows apart."""
POINTS_PER_WINDOW = 200
"""The quadrature points around each window, from which the knots are placed."""
FULL_TAIL_LENGTH = 6
"""Beyond this integral of the base density, tails shrink in proportion, so as to stay short."""


@dataclass(frozen=True)
class Windows:
    """Intervals of equal weight, in the data's units. Padding repeats a member's last window."""

    centres: Array
    widths: Array
    """(member, window)."""
    counts: Array
    """(member,): the number of windows."""

    @classmethod
    def from_marginal(cls, marginal: Marginal, box: AxisTransform) -> Self:
        """Cut `marginal` into windows that are at least `box.step` wide."""
        xp = namespace(marginal.values)
        counts = marginal.masses.sum(axis=1) / MIN_WINDOW_ROWS
        counts = counts.clip(1, MAX_WINDOW_COUNT).astype(int)
        edges = marginal.compute_quantiles(create_even_levels(counts))
        index = xp.minimum(xp.arange(edges.shape[1] - 1), counts[:, None] - 1)
        starts, ends = take_rows(edges, index), take_rows(edges, index + 1)
        widths = xp.maximum(ends - starts, align_members(box.step, edges))
        return cls((starts + ends) / 2, widths, counts)

    def are_crowded_by(self, transform: AxisTransform) -> Array:
        """Return, for each member, whether `transform` crowds any of its windows."""
        starts, _ = transform.forward(self.centres - self.widths / 2, None)
        ends, _ = transform.forward(self.centres + self.widths / 2, None)
        return (ends - starts).min(axis=1) * self.counts * CROWDING_RATIO <= 1

    def are_resolvable(self, box: AxisTransform) -> Array:
        """Return, for each member, whether it has enough windows, most with enough digits."""
        is_window = namespace(self.widths).arange(self.widths.shape[1]) < self.counts[:, None]
        relative_widths = LINEAR_WIDTH_FACTOR * self.widths / align_members(box.unit, self.widths)
        resolved_counts = (is_window & (relative_widths >= MIN_RELATIVE_WIDTH)).sum(axis=1)
        return (self.counts >= MIN_WINDOW_COUNT) & (2 * resolved_counts > self.counts)


def fit_cluster_transform(box: AxisTransform, windows: Windows) -> AxisTransform:
    """Return `box` with a base density that has a peak at each of `windows`."""
    xp, unit = namespace(windows.centres), align_members(box.unit, windows.centres)
    peaks = Windows(
        centres=(windows.centres - align_members(box.origin, windows.centres)) / unit,
        widths=xp.maximum(LINEAR_WIDTH_FACTOR * windows.widths / unit, MIN_RELATIVE_WIDTH),
        counts=windows.counts,
    )
    points = _create_quadrature_points(peaks, box.is_periodic)
    density = _compute_density(peaks, points, box.is_periodic)
    length = (xp.diff(points) * (density[:, 1:] + density[:, :-1])).sum(axis=1) / 2
    levels = create_knot_levels(length)
    knots = CdfTransform(points, density).inverse(levels).clip(0, 1)
    knots = sort_distinct(xp.where((levels == 0) | (levels == 1), levels, knots))
    cdf = CdfTransform(knots, _compute_density(peaks, knots, box.is_periodic))
    if box.cdf:
        factor = xp.minimum(FULL_TAIL_LENGTH / length, 1.0)
        cdf = replace(cdf, below=box.cdf.below * factor, above=box.cdf.above * factor)
    return replace(box, cdf=cdf)


def _create_quadrature_points(peaks: Windows, is_periodic: bool) -> Array:
    """Return sorted points from 0 to 1, spaced evenly in asinh of the distance from each peak."""
    xp = namespace(peaks.centres)
    extent = xp.arcsinh(1 / peaks.widths.min(axis=1, keepdims=True))
    distances = xp.sinh(extent * xp.linspace(-1, 1, POINTS_PER_WINDOW))
    points = peaks.centres[..., None] + peaks.widths[..., None] * distances[:, None]
    points = (points % 1 if is_periodic else points.clip(0, 1)).reshape(len(points), -1)
    return pad_rows(pad_rows(xp.sort(points), 1, 0), 0, 1, 1.0)


def _compute_density(peaks: Windows, points: Array, is_periodic: bool) -> Array:
    """Return a smooth maximum (the 4-norm) over `peaks` of 1 / √(distance² + width²)."""
    xp = namespace(points)
    total = xp.zeros(points.shape)
    for index in range(peaks.centres.shape[1]):
        distances = points - peaks.centres[:, index, None]
        if is_periodic:
            distances -= xp.rint(distances)
        is_window = (index < peaks.counts)[:, None]
        total += is_window / (distances**2 + peaks.widths[:, index, None] ** 2) ** 2
    return total**0.25
