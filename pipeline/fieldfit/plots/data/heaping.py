"""Smoothing, for display only, of a fit that follows the heaps of rows at round numbers."""

import numpy as np

from fieldfit.distributions.queries import compute_cdf, compute_logpdf
from fieldfit.fitting.result import FitResult
from fieldfit.plots.data.extent import Extent, estimate_row_quantiles

MIN_HEAP_COUNT, MAX_HEAP_STEPS = 4, 3
"""A curve is a comb if it has this many peaks that are at most this many rounding steps wide."""
HEAP_PROMINENCE, RIPPLE_PROMINENCE = 0.1, 0.01
"""The share of its height by which a heap, and a peak that is left after smoothing, stands out."""
MIN_PEAK_HEIGHT = 0.02
"""It also needs this share of the curve's maximum, or it cannot be seen."""
MAX_SMOOTHED_PEAKS = 2
BANDWIDTHS = np.geomspace(0.004, 0.06, 12)
"""As shares of the axis. The least one that leaves at most MAX_SMOOTHED_PEAKS is used."""
MAX_STEP_COUNT = 4096
"""Steps that are finer than this share of the axis are narrower than a pixel."""


def choose_bandwidth(fit: FitResult, extent: Extent, size: int) -> float:
    """Return the Gaussian bandwidth, as a share of the y axis, that hides heaps; or 0 if none.

    The peaks of a histogram (`counts`) are its signal, and are never smoothed.
    """
    distribution = fit.distribution
    step = distribution.continuous.recording_steps[-1]
    if not step or distribution.y_ndim > 1 or fit.settings.counts or fit.is_discrete:
        return 0.0
    x = [estimate_row_quantiles(fit, axis, [0.5]) for axis in range(distribution.x_ndim)]
    y = extent.low + step / 2 * np.arange(
        min((extent.high - extent.low) / step, MAX_STEP_COUNT) * 2
    )
    curve = np.exp(compute_logpdf(distribution.continuous, np.broadcast_arrays(*x, y)))
    if _count_peaks(curve, HEAP_PROMINENCE, 2 * MAX_HEAP_STEPS) < MIN_HEAP_COUNT:
        return 0.0
    edges = build_cell_edges(extent, size)
    masses = np.diff(compute_cdf(distribution.continuous, np.broadcast_arrays(*x, edges)))
    for bandwidth in BANDWIDTHS:
        if _count_peaks(smooth_curves(masses, bandwidth), RIPPLE_PROMINENCE) <= MAX_SMOOTHED_PEAKS:
            break
    return float(bandwidth)


def build_cell_edges(extent: Extent, size: int) -> np.ndarray:
    """Return the edges of the cells around the `size` points of `extent.build_grid`."""
    midpoints = extent.build_grid(2 * size - 1)[1::2]
    return np.concatenate([[extent.low], midpoints, [extent.high]])


def smooth_curves(values: np.ndarray, bandwidth: float) -> np.ndarray:
    """Smooth `values` along their last axis, keeping their sum."""
    from scipy.ndimage import gaussian_filter1d

    return np.asarray(gaussian_filter1d(values, bandwidth * values.shape[-1], mode="reflect"))


def _count_peaks(curve: np.ndarray, prominence: float, max_width: float | None = None) -> int:
    from scipy.signal import find_peaks

    height = MIN_PEAK_HEIGHT * curve.max()
    peaks, _ = find_peaks(curve, height, prominence=prominence * curve, width=(0, max_width))
    return len(peaks)
