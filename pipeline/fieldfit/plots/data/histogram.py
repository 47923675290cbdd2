"""The distribution of the rows in a figure, from the fit's own counts, so no data is needed."""

from collections.abc import Sequence

import numpy as np

from fieldfit.distributions.discrete import DiscreteDistribution
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.fitting.result import FitResult
from fieldfit.plots.data.extent import Extent
from fieldfit.plots.data.recorded import get_counts_by_side

BINS_PER_CUBE_ROOT, MIN_BINS, MAX_BINS = 6, 8, 100
"""A histogram has BINS_PER_CUBE_ROOT · ∛rows bins: fine enough to show what the fit smoothed."""
MIN_EXPOSURE = 0.5
"""A bin that is observed for less than this share is left blank, as masked."""
STEP_OFFSETS = np.linspace(-0.45, 0.45, 10)
"""A rounded row is spread over these offsets, in steps, or bins would hold unequal step counts."""
BIN_BANDWIDTHS = 2.5
"""A bin this many bandwidths wide averages over about as much as the smoothed curve does."""
MIN_BANDWIDTH, SMALL_SAMPLE_BANDWIDTH = 0.012, 0.6
"""Rows are smoothed over x by max(MIN_BANDWIDTH, SMALL_SAMPLE_BANDWIDTH / √rows) of an axis, and
by twice that for one x, so that random gaps between rows do not show as empty regions."""


def compute_histogram(
    fit: FitResult, extent: Extent, values: np.ndarray | None, bandwidth: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bin edges and heights for the rows of a `fit` of p(y), or for other `values`.

    Rows on atoms count in the normalisation, but are in no bin. `bandwidth`, the smoothing of the
    curve as a share of the axis, widens the bins alike.
    """
    max_count = max(MIN_BINS, int(1 / (BIN_BANDWIDTHS * bandwidth))) if bandwidth else MAX_BINS
    if isinstance(fit.distribution, DiscreteDistribution):
        width = np.ceil((extent.high - extent.low) / MAX_BINS)
        edges = np.arange(extent.low, extent.high + width, width)
        masses = _bin_integers(fit, fit.distribution, edges, values)
    elif values is None:
        bin_count = min(_get_bin_count(fit.effective_row_count), len(fit.problem.counts), max_count)
        edges = extent.build_grid(bin_count + 1)
        masses = _bin_lattice_counts(fit, edges)
    else:
        values = values[np.isfinite(values)]
        edges = extent.build_grid(min(_get_bin_count(len(values)), max_count) + 1)
        masses = _bin_values(fit, edges, values)
    return edges, masses / np.diff(np.log10(edges) if extent.is_log else edges)


def compute_limit_histograms(fit: FitResult, extent: Extent, edges: np.ndarray) -> np.ndarray:
    """Return heights of shape (2, bin) for the rows below, and above, a limit in each bin."""
    by_side, transform = get_counts_by_side(fit), fit.distribution.continuous.frame.transforms[0]
    positions = transform.forward(edges, None)[0].clip(0, 1)
    masses = np.array([_rebin(by_side[side], positions) for side in (-1, 1)])
    widths = np.diff(np.log10(edges) if extent.is_log else edges)
    return np.asarray(masses / fit.problem.recorded_counts.sum() / widths)


def compute_row_density(fit: FitResult, extents: Sequence[Extent], size: int) -> np.ndarray:
    """Return the smoothed rows on a grid of `size` points along each x. A lone row peaks at 1."""
    from scipy.ndimage import gaussian_filter

    x_ndim, counts = fit.distribution.x_ndim, fit.problem.recorded_counts
    counts = counts.sum(axis=tuple(range(x_ndim, counts.ndim))) * (fit.row_count / counts.sum())
    transforms = fit.distribution.continuous.frame.transforms[:x_ndim]
    for axis, transform in enumerate(transforms):
        positions = transform.forward(extents[axis].build_grid(size + 1), None)[0]
        counts = np.apply_along_axis(_rebin, axis, counts, positions)
    sigma = size * max(MIN_BANDWIDTH, SMALL_SAMPLE_BANDWIDTH / np.sqrt(fit.row_count))
    sigma *= 2 if x_ndim == 1 else 1
    modes = ["wrap" if transform.is_periodic else "reflect" for transform in transforms]
    kernel_volume = (np.sqrt(2 * np.pi) * sigma) ** x_ndim
    return np.asarray(gaussian_filter(counts, sigma, mode=modes) * kernel_volume)


def _get_bin_count(row_count: float) -> int:
    return int(np.clip(BINS_PER_CUBE_ROOT * row_count ** (1 / 3), MIN_BINS, MAX_BINS))


def _rebin(cells: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the sum of lattice `cells` between consecutive `positions`, by exact overlap."""
    cumulative = np.append(0, cells.cumsum())
    return np.asarray(np.diff(np.interp(positions, np.linspace(0, 1, len(cumulative)), cumulative)))


def _bin_lattice_counts(fit: FitResult, edges: np.ndarray) -> np.ndarray:
    continuous, counts = fit.distribution.continuous, fit.problem.counts
    positions = continuous.frame.transforms[0].forward(edges, None)[0].clip(0, 1)
    continuous_share = 1 - fit.distribution.compute_atom_shares([]).sum()
    log_exposure = fit.problem.observation.log_exposure
    if log_exposure is not None and fit.settings.weight_column:  # exposure is 1 / local weight
        log_weights = np.where(counts > 0, -log_exposure, -np.inf)
        log_weights[np.isposinf(log_weights)] = -np.inf
        counts, log_exposure = counts * np.exp(log_weights - log_weights.max()), None
    total = fit.problem.recorded_counts.sum() if fit.settings.censored else counts.sum()
    masses: np.ndarray = _rebin(counts, positions) / total * continuous_share
    if log_exposure is not None:
        exposure = np.exp(log_exposure - log_exposure.max())
        cells_per_bin = np.maximum(np.diff(positions) * len(counts), np.finfo(float).tiny)
        bin_exposure = _rebin(exposure, positions) / cells_per_bin
        observed_mass = (continuous.values * exposure).mean()
        masses *= observed_mass / np.where(bin_exposure > MIN_EXPOSURE, bin_exposure, np.nan)
    return masses


def _bin_integers(
    fit: FitResult, distribution: DiscreteDistribution, edges: np.ndarray, values: np.ndarray | None
) -> np.ndarray:
    if values is not None:
        return np.asarray(np.histogram(values, edges)[0] / max(1, int(np.isfinite(values).sum())))
    grid, counts = {"y": OutputGridAxis(edges)}, fit.problem.counts
    return np.asarray(distribution.build_tabulator(grid)(counts / counts.mean()) * np.diff(edges))


def _bin_values(fit: FitResult, edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    transform = fit.distribution.continuous.frame.transforms[0]
    if transform.is_periodic:
        values = transform.low + (values - transform.low) % transform.unit
    continuous_values = values[~np.isin(values, fit.distribution.atom_values)]
    offsets = STEP_OFFSETS * transform.step if transform.step else [0]
    counts = [np.histogram(continuous_values + offset, edges)[0] for offset in offsets]
    return np.asarray(np.mean(counts, axis=0) / max(1, len(values)))
