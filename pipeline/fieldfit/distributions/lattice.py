"""A continuous distribution: values on a lattice, mapped to the data's units by a frame."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fieldfit.distributions.grid import OutputGrid
from fieldfit.distributions.stencil import Stencil, insert_draw_axes
from fieldfit.distributions.tabulate import LatticeTabulator, build_lattice_tabulator
from fieldfit.distributions.unit_box import UnitDensity
from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.batching import get_batch_key, stack_frames
from fieldfit.frames.extended_frame import invert_y, transform_points, transform_y
from fieldfit.frames.frame import Frame, get_cell_centres
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, namespace

MIN_DENSITY = 1e-300
"""The floor of the density on the unit box, so that a cell that underflowed has a finite log."""
MIN_RESOLVED_MASS = 1e-10
"""A difference of two values of the CDF has about six digits at this size."""
INTERVAL_NODE_COUNT = 32
"""Midpoint nodes across an interval of the first of two y, which may span as many cells."""
NODES_PER_CHUNK = 2**15
"""Rows times quadrature nodes in one pass of the mean, so that temporaries stay in the cache."""

type Interval = tuple[np.ndarray, np.ndarray]
"""The start and the end for each row."""


@dataclass(frozen=True, eq=False, repr=False)
class LatticeDistribution:
    """A `Distribution` without atoms. The protocol documents the methods."""

    frame: Frame
    values: Array
    """The density on the unit box (P) at the cell centres, of shape ([member,] [draw,] *cells)."""

    @property
    def x_ndim(self) -> int:
        return self.frame.x_ndim

    @property
    def y_ndim(self) -> int:
        return len(self.frame.transforms) - self.frame.x_ndim

    @property
    def is_periodic(self) -> tuple[bool, ...]:
        return tuple(transform.is_periodic for transform in self.frame.transforms)

    @property
    def recording_steps(self) -> tuple[float, ...]:
        return tuple(transform.step for transform in self.frame.transforms)

    @property
    def continuous(self) -> Self:
        return self

    @property
    def atom_values(self) -> np.ndarray:
        return np.empty(0)

    @property
    def parameters(self) -> tuple[Array, ...]:
        return (self.values,)

    @property
    def batch_key(self) -> Hashable:
        # A y without a CDF transform may be tabulated on its own cells, whatever its batch is.
        has_cdf = (transform.cdf is not None for transform in self.frame.transforms[self.x_ndim :])
        return get_batch_key(self.frame), self.values.shape, *has_cdf

    @property
    def sharing_key(self) -> Hashable:
        return id(self.frame), self.values.shape

    @classmethod
    def stack_members(cls, members: Sequence[Self], parameters: Sequence[Array]) -> Self:
        (values,) = parameters
        return cls(stack_frames([member.frame for member in members], namespace(values)), values)

    @property
    def batch_ndim(self) -> int:
        """The number of member and draw axes of `values`."""
        return int(self.values.ndim) - len(self.frame.transforms)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The axes of the lattice."""
        return self.build_axes(self.values.shape[self.batch_ndim :])

    def build_axes(self, shape: Sequence[int]) -> tuple[Axis, ...]:
        """Return the axes of an array of `shape` over the unit box of the first columns."""
        return tuple(
            Axis(cell_count, "periodic" if is_periodic else "reflect")
            for cell_count, is_periodic in zip(shape, self.is_periodic, strict=False)
        )

    def replace_parameters(self, *parameters: Array) -> Self:
        return type(self)(self.frame, *parameters)

    def compute_atom_shares(self, x: Sequence[Array]) -> Array:
        return np.zeros((*(x[0].shape if x else [1]), 0))

    def logpdf(self, columns: Sequence[Array]) -> Array:
        xp = namespace(self.values)
        positions, log_jacobian = transform_points(self.frame, columns)
        for axis in range(self.x_ndim, len(columns)):
            transform, y = self.frame.transforms[axis], columns[axis]
            if not transform.is_periodic:
                is_outside = (y < transform.low) | (y > transform.high) | xp.isinf(y)
                log_jacobian = xp.where(is_outside, -np.inf, log_jacobian)
        density = Stencil.from_positions(self.axes, positions).interpolate(self.values)
        log_density = xp.log(xp.maximum(density.astype(float, copy=False), MIN_DENSITY))
        log_density += insert_draw_axes(log_jacobian, self.batch_ndim)
        return log_density

    def probability(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        transforms, y = self.frame.transforms[self.x_ndim :], columns[self.x_ndim :]
        if not all(transform.step for transform in transforms):
            return np.zeros(len(y[0]))
        pairs = zip(transforms, y, strict=True)
        intervals = [transform.get_recorded_interval(values) for transform, values in pairs]
        return self.integrate(columns[: self.x_ndim], intervals)

    def integrate(self, x: Sequence[np.ndarray], intervals: Sequence[Interval]) -> np.ndarray:
        """Return, for each row, the probability that every y lies in its entry of `intervals`."""
        earlier, weights = self.transform_x(x), np.ones(1)
        if self.y_ndim > 1:
            start, end = self._transform_interval(x, earlier, intervals[0])
            nodes = start + (end - start) * get_cell_centres(INTERVAL_NODE_COUNT)
            earlier.append(nodes % 1 if self.is_periodic[-2] else nodes)
            weights = (end - start) / INTERVAL_NODE_COUNT
        start, end = self._transform_interval(x, earlier, intervals[-1])

        def integrate_to(position: np.ndarray) -> np.ndarray:
            periods = np.floor(position) if self.is_periodic[-1] else np.zeros(1)
            integral = self.unit_density.integrate_last_axis(earlier, position - periods)
            if not periods.any():
                return integral
            total = self.unit_density.integrate_last_axis(earlier, np.ones(1))
            return np.asarray(integral + periods * total)

        masses = (weights * (integrate_to(end) - integrate_to(start))).sum(axis=1)
        # Far in a tail the difference has no digits left, and the midpoint rule is accurate.
        with np.errstate(invalid="ignore"):
            volumes = np.nan_to_num(np.prod([(b - a).clip(0) for a, b in intervals], axis=0))
        midpoints = [np.nan_to_num(a / 2 + b / 2) for a, b in intervals]
        estimates = np.exp(self.logpdf([*x, *midpoints])) * volumes
        return np.asarray(np.where(masses > MIN_RESOLVED_MASS, masses, estimates))

    def cdf(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        x, transform = self.frame.forward(columns[:-1])[0], self.frame.transforms[-1]
        position = transform_y(self.frame, columns[:-1], x, columns[-1])[0]
        if transform.is_periodic:
            position = np.where(position == 1, 1, position % 1)
        return self.unit_density.cdf(x, position.clip(0, 1))

    def quantile(self, x: Sequence[np.ndarray], levels: np.ndarray) -> np.ndarray:
        positions = self.transform_x(x)
        y_positions = self.unit_density.quantile(positions, levels)
        (y,) = invert_y(self.frame, _to_columns(x), [*positions, y_positions])
        return np.asarray(y)

    def mean(self, x: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self.frame.transforms[self.x_ndim :], self.compute_moments(x), strict=True)
        return np.stack([from_moment(transform, moment) for transform, moment in pairs], axis=-1)

    def compute_moments(self, x: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the expectation of `to_moment` for each y, of shape (row,)."""
        nodes, all_positions = self.unit_density.quadrature_nodes, self.transform_x(x)
        chunk_size = max(1, NODES_PER_CHUNK // math.prod(axis.size for axis in nodes))
        chunks = []
        for start in range(0, count_rows(x), chunk_size):
            rows = slice(start, start + chunk_size)
            positions = [position[rows] for position in all_positions]
            masses = self.unit_density.compute_node_masses(positions)
            shape = -1, *[1] * len(nodes)
            x_values = [column[rows].reshape(shape) for column in x]
            y = invert_y(self.frame, x_values, [*(p.reshape(shape) for p in positions), *nodes])
            pairs = zip(self.frame.transforms[self.x_ndim :], y, strict=True)
            terms = (masses * to_moment(transform, values) for transform, values in pairs)
            chunks.append([term.reshape(len(masses), -1).sum(axis=1) for term in terms])
        return [np.concatenate(moments) for moments in zip(*chunks, strict=True)]

    def sample(self, x: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
        shape = count_rows(x), count
        if self.y_ndim == 1:
            return self.quantile(x, rng.random(shape))[..., None]
        positions = self.transform_x(x)
        y_positions = self.unit_density.sample(positions, shape, rng)
        y = invert_y(self.frame, _to_columns(x), positions + y_positions)
        return np.stack(y, axis=-1)

    def build_tabulator(self, grid: OutputGrid) -> LatticeTabulator:
        return build_lattice_tabulator(self.frame, self.axes, grid, namespace(self.values))

    @cached_property
    def unit_density(self) -> UnitDensity:
        """The density of a single distribution on the unit box."""
        return UnitDensity(self.axes, self.x_ndim, self.values)

    def _transform_interval(
        self, x: Sequence[np.ndarray], earlier: Sequence[np.ndarray], interval: Interval
    ) -> Interval:
        """Return `interval` on the axis after the `earlier` positions, as (row, node)."""
        transform = self.frame.transforms[len(earlier)]
        x = _to_columns(x)
        start, end = (transform_y(self.frame, x, earlier, end[:, None])[0] for end in interval)
        return (
            (start, end)
            if transform.is_periodic
            else (start.clip(0, 1), end.clip(start, 1).clip(0, 1))
        )

    def transform_x(self, x: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the positions of `x` on the unit box, each of shape (row, 1)."""
        return _to_columns(self.frame.forward(x)[0])


def _to_columns(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [array[:, None] for array in arrays]


def count_rows(x: Sequence[Array]) -> int:
    """Return the length of the columns `x`, or 1 if there are none."""
    return len(x[0]) if x else 1


def to_moment(transform: AxisTransform, y: np.ndarray) -> np.ndarray:
    """Return the quantity that a mean averages: `y`, or its unit complex number if periodic."""
    if not transform.is_periodic:
        return y
    return np.asarray(np.exp(2j * np.pi / transform.unit * (y - transform.low)))


def from_moment(transform: AxisTransform, moment: np.ndarray) -> np.ndarray:
    """Return the mean of y, given the expectation of `to_moment`."""
    if not transform.is_periodic:
        return moment
    return np.asarray(transform.low + transform.unit * (np.angle(moment) / (2 * np.pi) % 1))
