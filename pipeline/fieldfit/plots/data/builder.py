"""Evaluation of a distribution for a figure, into the Dataset that `plots.density` describes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from fieldfit.distributions import queries
from fieldfit.distributions.base import Distribution
from fieldfit.distributions.lattice import MIN_DENSITY
from fieldfit.distributions.mixture import MixtureDistribution
from fieldfit.errors import InputError
from fieldfit.fitting.result import FitResult
from fieldfit.frames.frame import get_cell_centres
from fieldfit.observations.dates import to_dates
from fieldfit.plots.data.extent import (
    OUTLIER_SHARE,
    Extent,
    compute_extent,
    estimate_row_quantiles,
    get_pixel_grid,
)
from fieldfit.plots.data.heaping import build_cell_edges, choose_bandwidth, smooth_curves
from fieldfit.plots.data.histogram import (
    compute_histogram,
    compute_limit_histograms,
    compute_row_density,
)
from fieldfit.plots.data.log_scale import convert_to_log_scale
from fieldfit.plots.data.recorded import (
    evaluate_blurred_fit,
    evaluate_recorded_counts,
    sample_recorded_rows,
)
from fieldfit.plots.data.slices import find_tercile_cells, find_typical_cells, round_slice_x

QUANTILE_LEVELS = {1: [0.05, 0.25, 0.5, 0.75, 0.95], 2: [0.1, 0.5, 0.9]}
"""The quantiles that are shown, by the number of x."""
CONTOUR_MASSES = [0.2, 0.5, 0.8, 0.95, 0.99]
"""The probabilities that the contours of a joint density enclose."""
CONTOUR_SAMPLES_PER_POINT = 40
"""Times `resolution`, the samples that set contour heights: their masses are then within 0.01."""
MAX_SLICES, MAX_DOTS = 12, 5000
"""More curves could not be told apart, and more dots would hide the density."""
MAX_BAND_POINTS = 120
"""Along each side of an uncertainty map, since every point costs as much as there are draws."""
MIN_CONTINUOUS_COUNT = 1e-4
"""With fewer rows off the point masses, the continuous part is a placeholder, and is not drawn."""
COARSE_STEP_COUNT, FINE_STEP_COUNT = 20, 60
"""The rounding of a slice's x. It is fine on a map, where the slice must stay among the rows."""

type BandFunction = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, np.ndarray]]
"""Maps numeric x and y columns to the lower and upper end of the band of the pdf at each row."""
type Variables = dict[str, tuple[Sequence[str], np.ndarray | list[float]]]


def build_plot_data(
    fit: FitResult,
    distribution: Distribution | None = None,
    band: BandFunction | None = None,
    resolution: int = 240,
    *,
    slice_x: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    scale: str = "linear",
) -> xr.Dataset:
    """Evaluate everything that the figure of a distribution shows.

    Parameters
    ----------
    fit : FitResult
        Gives the column names, and the rows that set the visible ranges.
    distribution : Distribution, optional
        What to show; by default, that of `fit`.
    band : callable, optional
        Gives the credible band of each curve.
    resolution : int
        The number of points along an axis of a map. Curves have more.
    slice_x : numpy.ndarray of shape (x, slice), optional
        Show only the slices at these x.
    rows : numpy.ndarray of shape (column, row), optional
        Rows to show as dots, or as the histogram.
    scale : {"linear", "log"}
        "log" gives −ln p relative to the mode.
    """
    if scale not in ("linear", "log"):
        raise InputError(f"scale={scale!r} is not valid. Use 'linear' or 'log'.")
    builder = PlotDataBuilder(fit, distribution or fit.distribution, resolution, scale == "log")
    x_ndim, y_ndim = builder.distribution.x_ndim, builder.distribution.y_ndim
    variables: Variables = {}
    if slice_x is None and x_ndim and y_ndim == 1:
        variables |= builder.build_overview()
    if "density" not in variables or band:
        slice_x = builder.select_slice_x() if slice_x is None else slice_x
        variables |= builder.build_slices(slice_x, band)
    if x_ndim + y_ndim == 1:
        edges, heights = compute_histogram(fit, builder.extents[0], rows, builder.bandwidth)
        variables["histogram"] = ["bin"], heights
        variables["edge"] = ["edge"], builder.restore_dates(0, edges)
        if fit.settings.censored and rows is None:
            limits = compute_limit_histograms(fit, builder.extents[0], edges)
            variables["limit_histograms"] = ["side", "bin"], limits
    elif rows is not None:
        shown = np.random.default_rng(0).permutation(rows.shape[1])[:MAX_DOTS]
        variables |= builder.build_dots(rows[:, shown])
    if fit.settings.is_indirect and not builder.is_log_scale:
        variables = builder.build_recorded(has_dots=rows is not None) | variables
    variables["atom"] = ["atom"], builder.restore_dates(-1, builder.distribution.atom_values)
    if fit.problem.counts.sum() < MIN_CONTINUOUS_COUNT and len(variables["atom"][1]):
        for name in variables.keys() & {"slices", "density", "histogram", "lower", "upper"}:
            variables[name] = variables[name][0], np.zeros_like(variables[name][1])
    attributes = {"is_image": builder.pixel_grid is not None, "is_smoothed": builder.bandwidth > 0}
    plot_data = xr.Dataset(variables, builder.build_coordinates(), attributes)
    return convert_to_log_scale(plot_data, fit) if builder.is_log_scale else plot_data


@dataclass(frozen=True)
class PlotDataBuilder:
    """The grids of one figure, and the groups of variables on them."""

    fit: FitResult
    distribution: Distribution
    resolution: int
    is_log_scale: bool

    @cached_property
    def dims(self) -> list[str]:
        return ["x0", "x1"][: self.distribution.x_ndim] + ["y0", "y1"][: self.distribution.y_ndim]

    @cached_property
    def extents(self) -> list[Extent]:
        if self.pixel_grid:
            return [Extent(grid[0], grid[-1], is_log=False) for grid in self.pixel_grid]
        outlier_share = 0 if self.is_log_scale else OUTLIER_SHARE  # a log scale is for the tails
        return [compute_extent(self.fit, axis, outlier_share) for axis in range(len(self.dims))]

    @cached_property
    def pixel_grid(self) -> list[np.ndarray] | None:
        return get_pixel_grid(self.fit)

    @cached_property
    def bandwidth(self) -> float:
        """The smoothing of heaps, as a share of the y axis."""
        return choose_bandwidth(self.fit, self.extents[-1], len(self.grids[-1]))

    @cached_property
    def grids(self) -> list[np.ndarray]:
        if self.pixel_grid:
            return self.pixel_grid
        x_ndim, y_ndim = self.distribution.x_ndim, self.distribution.y_ndim
        x_size = self.resolution * 3 // (2 + x_ndim)
        if y_ndim == 1:
            y_size = 2 * self.resolution
        else:
            y_size = self.resolution // 2 if x_ndim else self.resolution  # panels are small
        sizes = [x_size] * x_ndim + [y_size] * y_ndim
        return [extent.build_grid(size) for extent, size in zip(self.extents, sizes, strict=True)]

    def restore_dates(self, axis: int, values: np.ndarray) -> np.ndarray:
        """Return `values` of the column `axis` in the column's own type."""
        return to_dates(values) if self.fit.settings.axes[axis] in self.fit.dates else values

    def build_coordinates(self) -> dict[str, tuple[str, np.ndarray, dict[str, str | bool]]]:
        """Return the grid of each column, with the attributes that label its axis."""
        coordinates = {}
        for axis, dim in enumerate(self.dims):
            attributes = {
                "long_name": self.fit.settings.axes[axis],
                "scale": "log" if self.extents[axis].is_log else "linear",
                "periodic": self.distribution.is_periodic[axis],
                "discrete": self.fit.is_discrete and dim.startswith("y"),
            }
            values = self.restore_dates(axis, self.grids[axis])
            coordinates[dim] = dim, values, attributes
        return coordinates

    def build_overview(self) -> Variables:
        """Return the summaries of one y at every x, and for one x the whole density."""
        x_dims, shape = self.dims[:-1], self._row_density.shape
        shares = queries.compute_atom_shares(self.distribution, self._x_mesh)
        summaries = self.restore_dates(-1, self._y_summaries)
        variables: Variables = {
            "support": (x_dims, self._row_density.clip(0, 1)),
            "shares": ([*x_dims, "atom"], shares.reshape(*shape, shares.shape[-1])),
        }
        if self.distribution.is_periodic[-1]:
            variables["mean"] = x_dims, summaries[..., 0]
        else:
            variables["quantiles"] = [*x_dims, "level"], summaries
            variables["level"] = ["level"], QUANTILE_LEVELS[len(x_dims)]
        if len(x_dims) == 1:
            variables["density"] = self.dims, self._evaluate_continuous(self.grids[0][None])
        return variables

    def build_slices(self, slice_x: np.ndarray, band: BandFunction | None) -> Variables:
        """Return the density at `slice_x` of shape (x, slice), with its contours or its `band`."""
        dims = ["slice", *self.dims[self.distribution.x_ndim :]]
        shares = self.distribution.compute_atom_shares(list(slice_x))
        variables: Variables = {
            "slices": (dims, self._evaluate_continuous(slice_x)),
            "slice_shares": (["slice", "atom"], shares),
        }
        for axis, values in enumerate(slice_x):
            variables[f"slice_x{axis}"] = ["slice"], self.restore_dates(axis, values)
        is_joint = self.distribution.y_ndim > 1
        if is_joint and not (self.is_log_scale or self.pixel_grid):
            variables["contours"] = ["slice", "mass"], self._compute_contour_heights(slice_x)
            variables["mass"] = ["mass"], CONTOUR_MASSES
        if band and (self.is_log_scale or not is_joint):
            evaluate_band = self._evaluate_joint_band if is_joint else self._evaluate_band
            lower, upper = evaluate_band(self._build_mesh(slice_x), band)
            variables |= {"lower": (dims, lower), "upper": (dims, upper)}
        return variables

    def build_dots(self, rows: np.ndarray) -> Variables:
        """Return `rows`, of shape (column, row), to be drawn as dots."""
        return {
            f"row_{dim}": (["row"], self.restore_dates(axis, rows[axis]))
            for axis, dim in enumerate(self.dims)
        }

    def build_recorded(self, has_dots: bool) -> Variables:
        """Return what the instrument recorded: a blurred curve or an image, or else dots."""
        if (len(self.dims) == 1 and self.fit.settings.error) or self.pixel_grid:
            mesh = self._build_mesh(np.empty((0, 1)))
            evaluate = evaluate_recorded_counts if self.pixel_grid else evaluate_blurred_fit
            return {"recorded": (self.dims, self._scale_density(evaluate(self.fit, mesh), mesh)[0])}
        if len(self.dims) != 2 or has_dots:
            return {}
        rows, sides = sample_recorded_rows(self.fit)
        return self.build_dots(rows) | {"row_side": (["row"], sides)}

    def select_slice_x(self) -> np.ndarray:
        """Return round values of x that are spread over the rows, of shape (x, slice)."""
        x_ndim, y_ndim = self.distribution.x_ndim, self.distribution.y_ndim
        if not x_ndim:
            return np.empty((0, 1))
        if x_ndim == 1:
            slice_x = estimate_row_quantiles(self.fit, 0, get_cell_centres(3 * y_ndim))[None]
            return round_slice_x(slice_x, self.extents, COARSE_STEP_COUNT)
        if y_ndim == 1:
            y_centres = self._y_summaries[..., self._y_summaries.shape[-1] // 2]
            cells, step_count = find_typical_cells(self._row_density, y_centres), FINE_STEP_COUNT
        else:
            cells, step_count = find_tercile_cells(self._row_density), COARSE_STEP_COUNT
        slice_x = np.array([grid[index] for grid, index in zip(self.grids, cells, strict=False)])
        return round_slice_x(slice_x, self.extents, step_count)

    @cached_property
    def _x_mesh(self) -> list[np.ndarray]:
        x_grids = self.grids[: self.distribution.x_ndim]
        return [column.ravel() for column in np.meshgrid(*x_grids, indexing="ij")]

    @cached_property
    def _row_density(self) -> np.ndarray:
        return compute_row_density(self.fit, self.extents, len(self.grids[0]))

    @cached_property
    def _y_summaries(self) -> np.ndarray:
        """The quantiles of the one y, or its circular mean, of shape (*x, summary)."""
        if self.distribution.is_periodic[-1]:
            summaries = queries.compute_mean(self.distribution, self._x_mesh)
        else:
            levels = np.array(QUANTILE_LEVELS[self.distribution.x_ndim])
            summaries = queries.compute_quantiles(self.distribution, self._x_mesh, levels)
        return summaries.reshape(*self._row_density.shape, -1)

    @cached_property
    def _is_near_spike(self) -> np.ndarray:
        """Whether the band at each y includes the spike of an atom, which curves leave out."""
        if not isinstance(self.distribution, MixtureDistribution):
            return np.zeros(len(self.grids[-1]), bool)
        distances = abs(self.grids[-1][:, None] - self.distribution.atom_values)
        return np.asarray((distances <= self.distribution.point_masses.width).any(axis=1))

    def _build_mesh(self, slice_x: np.ndarray) -> list[np.ndarray]:
        """Return each column at every y of every slice, of shape (slice, *y)."""
        y_grids = self.grids[self.distribution.x_ndim :]
        slice_index, *y = np.meshgrid(np.arange(slice_x.shape[1]), *y_grids, indexing="ij")
        return [*slice_x[:, slice_index], *y]

    def _scale_density(self, values: np.ndarray, mesh: Sequence[np.ndarray]) -> np.ndarray:
        """Make `values` at `mesh` per decade of a logarithmic y, so that area is probability."""
        values = values.reshape(mesh[0].shape)
        for axis in range(self.distribution.x_ndim, len(mesh)):
            if self.extents[axis].is_log and not self.is_log_scale:
                values = values * (np.log(10) * mesh[axis])
        return values

    def _evaluate_density(self, mesh: Sequence[np.ndarray]) -> np.ndarray:
        columns = [column.ravel() for column in mesh]
        shown = self.distribution if self.fit.is_discrete else self.distribution.continuous
        log_density = queries.compute_logpdf(shown, columns)
        return self._scale_density(np.exp(log_density), mesh)

    def _evaluate_continuous(self, slice_x: np.ndarray) -> np.ndarray:
        """Return the density without its atoms, which still take their share, as (slice, *y)."""
        share = 1 - self.distribution.compute_atom_shares(list(slice_x)).sum(axis=1)
        share = share.reshape(-1, *[1] * self.distribution.y_ndim)
        mesh = self._build_mesh(slice_x)
        if not self.bandwidth:
            return np.asarray(share * self._evaluate_density(mesh))
        return np.asarray(share * self._evaluate_smoothed(mesh))

    def _evaluate_smoothed(self, mesh: Sequence[np.ndarray]) -> np.ndarray:
        """Return the continuous part's density, smoothed over heaps that the grid could miss."""
        edges = build_cell_edges(self.extents[-1], len(self.grids[-1]))
        columns = np.broadcast_arrays(*(x[:, :1] for x in mesh[:-1]), edges[None])
        cdf = queries.compute_cdf(self.distribution.continuous, [c.ravel() for c in columns])
        masses = np.diff(cdf.reshape(columns[0].shape))
        cell_shares = np.ones(len(edges) - 1)
        cell_shares[[0, -1]] = 0.5
        masses = smooth_curves(masses, self.bandwidth) / smooth_curves(cell_shares, self.bandwidth)
        return self._scale_density(masses * cell_shares / np.diff(edges), mesh)

    def _evaluate_band(self, mesh: Sequence[np.ndarray], band: BandFunction) -> np.ndarray:
        """Return both ends of the band of one y. A smoothed curve keeps its relative width."""
        ends = np.array([self._scale_density(end, mesh) for end in band([c.ravel() for c in mesh])])
        ends[..., self._is_near_spike] = np.nan
        if not self.bandwidth:
            return ends
        is_known = np.isfinite(ends).all(axis=0)
        total = smooth_curves(self._evaluate_density(mesh) * is_known, self.bandwidth)
        ratios = smooth_curves(np.where(is_known, ends, 0), self.bandwidth) / total.clip(
            MIN_DENSITY
        )
        return np.asarray(ratios * self._evaluate_smoothed(mesh))

    def _evaluate_joint_band(self, mesh: Sequence[np.ndarray], band: BandFunction) -> np.ndarray:
        """Return both ends of the band of two y, which is constant over blocks of points."""
        rows, columns = mesh[0].shape[1:]
        stride = math.ceil(max(rows, columns) * math.sqrt(len(mesh[0])) / MAX_BAND_POINTS)
        coarse = [column[:, ::stride, ::stride] for column in mesh]
        ends = np.reshape(band([column.ravel() for column in coarse]), (2, *coarse[0].shape))
        return ends.repeat(stride, axis=2).repeat(stride, axis=3)[..., :rows, :columns]

    def _compute_contour_heights(self, slice_x: np.ndarray) -> np.ndarray:
        """Return the heights that enclose CONTOUR_MASSES, from the density at random samples."""
        count, rng = CONTOUR_SAMPLES_PER_POINT * self.resolution, np.random.default_rng(0)
        samples = queries.draw_samples(self.distribution, list(slice_x), count, rng)
        mesh = np.broadcast_arrays(*slice_x[..., None], *np.moveaxis(samples, -1, 0))
        levels = 1 - np.array(CONTOUR_MASSES)
        return np.asarray(np.quantile(self._evaluate_density(mesh), levels, axis=1).T)
