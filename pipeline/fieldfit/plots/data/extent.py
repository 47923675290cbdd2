"""The range of each column that a figure shows, and its scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldfit.fitting.result import FitResult
from fieldfit.frames.frame import get_cell_centres
from fieldfit.observations import SUMMARY_LEVELS

OUTLIER_SHARE = 0.001
"""This share of the rows at each end may be left out, so that outliers do not set the range."""
LOG_MIN_RATIO, LOG_MIN_ASYMMETRY = 10, 4
"""A positive column is logarithmic if its 99% and 1% quantiles have this ratio, and the first is
this many times as far from the median as the second."""
MARGIN, SMALL_SAMPLE_MARGIN = 0.04, 1.2
"""Each end extends by the range times MARGIN + SMALL_SAMPLE_MARGIN / √rows, to show the tails."""
BOUND_SNAP_DISTANCE = 0.25
"""An end moves to a bound that is within this share of the range."""
MAX_PIXEL_COUNT = 1024
"""Along each side of an image: more than a figure can show."""
FENCE_FACTOR = 3
"""Summary quantiles are clipped to this many times their inner range, to exclude outliers."""


@dataclass(frozen=True)
class Extent:
    """The visible range of one column."""

    low: float
    high: float
    is_log: bool

    def build_grid(self, count: int) -> np.ndarray:
        """Return `count` values from `low` to `high`, evenly spaced on the axis's scale."""
        if self.is_log:
            return np.geomspace(self.low, self.high, count)
        return np.linspace(self.low, self.high, count)


def get_pixel_grid(fit: FitResult) -> list[np.ndarray] | None:
    """Return the pixel centres along each y if `fit` is that of an image, and otherwise None."""
    settings, steps = fit.settings, fit.distribution.recording_steps
    if not settings.counts or settings.x or len(settings.y) < 2 or fit.is_discrete:
        return None
    grids = []
    for axis, (name, step) in enumerate(zip(settings.y, steps, strict=True)):
        (low, high), count = fit.quantiles[axis][[0, -1]], fit.field.shape[axis]
        if settings.has_fixed_cells(name):
            low, high = settings.get_limits(name)
        elif step:
            low, high, count = low - step / 2, high + step / 2, round((high - low) / step) + 1
        else:
            return None
        grids.append(low + (high - low) * get_cell_centres(int(np.clip(count, 2, MAX_PIXEL_COUNT))))
    return grids


def compute_extent(fit: FitResult, axis: int, outlier_share: float = OUTLIER_SHARE) -> Extent:
    """Return an extent of the column `axis` that holds the bulk of the rows and all atoms."""
    name = fit.settings.axes[axis]
    transform, bounds = (
        fit.distribution.continuous.frame.transforms[axis],
        fit.settings.get_limits(name),
    )
    if transform.is_periodic:
        return Extent(*bounds, is_log=False)
    levels = [outlier_share, 0.01, 0.5, 0.99, 1 - outlier_share]
    minimum, low, median, high, maximum = estimate_row_quantiles(fit, axis, levels)
    if (
        name in fit.settings.y
        and len(fit.distribution.atom_values)
        and 0 <= minimum < transform.step
    ):
        minimum, low = (
            transform.step / 2,
            max(low, transform.step / 2),
        )  # the step next to an atom at 0
    if name in fit.settings.y and fit.is_discrete:
        return Extent(
            max(np.round(minimum), fit.quantiles[axis][0]) - 0.5,
            min(np.ceil(maximum) + 1, np.floor(bounds[1])) + 0.5,
            is_log=False,
        )
    is_skewed = high > LOG_MIN_RATIO * low and high - median > LOG_MIN_ASYMMETRY * (median - low)
    is_log = bool(minimum > 0 and is_skewed and name not in fit.dates)
    if name in fit.settings.y:
        atoms = fit.distribution.atom_values
        is_log &= bool((atoms >= 0).all())
        atoms = atoms[atoms > 0] if is_log else atoms  # one at 0 is drawn at the end of the axis
        minimum, maximum = atoms.min(initial=minimum), atoms.max(initial=maximum)
    ends = np.log([minimum, maximum]) if is_log else np.array([minimum, maximum])
    span = np.ptp(ends) or transform.unit
    margin = span * (MARGIN + SMALL_SAMPLE_MARGIN / np.sqrt(max(fit.effective_row_count, 4)))
    ends += [-margin, margin]
    ends = np.exp(ends) if is_log else ends
    if name in fit.settings.x and np.ptp(fit.quantiles[axis]):
        ends = ends.clip(*fit.quantiles[axis][[0, -1]])
    if not is_log:
        ends = np.where(abs(bounds - ends) < BOUND_SNAP_DISTANCE * span, bounds, ends)
    start, end = ends.clip(*bounds)
    if is_log and name in fit.settings.y:  # a rounded value is spread evenly over its step
        start = max(start, transform.low, min(minimum, transform.step / 2))
    return Extent(start, end, is_log)


def estimate_row_quantiles(
    fit: FitResult, axis: int, levels: np.ndarray | Sequence[float]
) -> np.ndarray:
    """Return quantiles of the column `axis` over the rows, from their counts on the lattice."""
    transform, summary = fit.distribution.continuous.frame.transforms[axis], fit.quantiles[axis]
    if transform.location_scale is not None:  # a cell's value depends on the earlier axes
        fence = FENCE_FACTOR * (summary[-2] - summary[1]) or np.inf
        clipped = summary.clip(summary[1] - fence, summary[-2] + fence)
        return np.asarray(np.interp(levels, SUMMARY_LEVELS, clipped))
    counts = fit.problem.recorded_counts
    marginal = np.moveaxis(counts, axis, 0).reshape(counts.shape[axis], -1).sum(axis=1)
    cumulative = np.append(0, marginal.cumsum()) / marginal.sum()
    positions = np.asarray(np.interp(levels, cumulative, np.linspace(0, 1, len(cumulative))))
    return fit.to_data_units(axis, transform.inverse(positions, None)).clip(summary[0], summary[-1])
