"""A mixture of atoms (point masses) and a continuous distribution, for one y."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldfit.distributions.base import Distribution, Tabulator
from fieldfit.distributions.grid import OutputGrid
from fieldfit.distributions.lattice import LatticeDistribution, count_rows, from_moment, to_moment
from fieldfit.distributions.stencil import Stencil, insert_draw_axes
from fieldfit.distributions.tabulate import transform_x_centres
from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.cdf_transform import align_members
from fieldfit.frames.frame import Frame
from fieldfit_kernels.backend import Array, namespace

OUTSIDE_MASS = 1e-12
"""In `logpdf` alone, a tail of this mass falls as distance⁻⁴ beyond a bound that was not declared,
so that one unexpected row cannot make a score infinite."""
ATOM_STEP_RATIO = 1e-3
"""The recording step of unrounded values next to atoms, relative to `PointMasses.width`. It
brackets the jump of the CDF despite rounding errors, and holds almost no continuous mass."""


@dataclass(frozen=True)
class PointMasses:
    """The atoms of one y, and their probabilities as a function of x."""

    values: Array
    """The location of each atom, ascending, of shape ([member,] atom)."""
    width: Array
    """The width of the rectangular spike that represents an atom in the pdf: a float, or of
    shape (member, 1)."""
    shares: Array
    """The probabilities over the unit box of x, of shape ([member,] [draw,] *cells, atom)."""
    bounds: tuple[float, float] = (-np.inf, np.inf)
    """The declared bounds of y. Those of the frame are narrower where an atom is an end of y."""

    def get_spike_bounds(self, transform: AxisTransform) -> tuple[Array, Array]:
        """Return the start and end of each spike. One at or beyond a bound extends inwards only."""
        xp, half_width = namespace(self.values), self.width / 2
        return (
            xp.maximum(self.values - half_width, xp.minimum(self.values, transform.low)),
            xp.minimum(self.values + half_width, xp.maximum(self.values, transform.high)),
        )

    def evaluate_spikes(self, transform: AxisTransform, y: Array) -> Array:
        """Return the density of each normalised spike at `y`, of shape ([member,] row, atom)."""
        if transform.is_periodic:
            y = transform.low + (y - transform.low) % align_members(transform.unit, y)
        starts, ends = (bounds[..., None, :] for bounds in self.get_spike_bounds(transform))
        return ((y[..., None] >= starts) & (y[..., None] <= ends)) / (ends - starts)


@dataclass(frozen=True, eq=False, repr=False)
class MixtureDistribution:
    """A `Distribution` with atoms. The protocol documents the methods.

    An atom is a jump in `cdf` and a narrow spike in `logpdf`. `continuous` has the remaining mass.
    """

    continuous: LatticeDistribution
    point_masses: PointMasses

    @property
    def x_ndim(self) -> int:
        return self.continuous.x_ndim

    @property
    def y_ndim(self) -> int:
        return 1

    @property
    def is_periodic(self) -> tuple[bool, ...]:
        return self.continuous.is_periodic

    @property
    def recording_steps(self) -> tuple[float, ...]:
        *x_steps, y_step = self.continuous.recording_steps
        return *x_steps, max(y_step, ATOM_STEP_RATIO * self.point_masses.width)

    @property
    def atom_values(self) -> Array:
        return self.point_masses.values

    @property
    def parameters(self) -> tuple[Array, ...]:
        return *self.continuous.parameters, self.point_masses.shares

    @property
    def batch_key(self) -> Hashable:
        return self.continuous.batch_key, self.point_masses.shares.shape, self.point_masses.bounds

    @property
    def sharing_key(self) -> Hashable:
        atoms = self.point_masses
        return self.continuous.sharing_key, atoms.values.tobytes(), atoms.width, self.batch_key

    @classmethod
    def stack_members(cls, members: Sequence[Self], parameters: Sequence[Array]) -> Self:
        *continuous_parameters, shares = parameters
        xp, parts = namespace(shares), [member.continuous for member in members]
        values = xp.asarray(np.array([member.point_masses.values for member in members]))
        widths = xp.asarray(np.array([[member.point_masses.width] for member in members]))
        continuous = LatticeDistribution.stack_members(parts, continuous_parameters)
        return cls(continuous, PointMasses(values, widths, shares, members[0].point_masses.bounds))

    def replace_parameters(self, *parameters: Array) -> Self:
        return type(self)(
            self.continuous.replace_parameters(*parameters[:-1]),
            replace(self.point_masses, shares=parameters[-1]),
        )

    def compute_atom_shares(self, x: Sequence[Array]) -> Array:
        positions = self.continuous.frame.forward(x)[0]
        return self._locate_shares(positions).interpolate(self.point_masses.shares, 1)

    def logpdf(self, columns: Sequence[Array]) -> Array:
        xp, shares = namespace(columns[-1]), self.compute_atom_shares(columns[:-1])
        spikes = self.point_masses.evaluate_spikes(self._y_transform, columns[-1])
        spike_density = (insert_draw_axes(spikes, self.continuous.batch_ndim, 2) * shares).sum(-1)
        log_continuous = self.continuous.logpdf(columns) + xp.log1p(-shares.sum(-1))
        log_floor = insert_draw_axes(
            self._compute_log_floor(columns[-1]), self.continuous.batch_ndim
        )
        log_continuous = xp.maximum(log_continuous, log_floor)
        # Several times quicker than logaddexp. Off the spikes, exp may underflow and is not used.
        with np.errstate(divide="ignore"):
            log_total = xp.log(xp.exp(log_continuous) + spike_density)
        return xp.where(spike_density > 0, log_total, log_continuous)

    def probability(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        shares = self.compute_atom_shares(columns[:-1])
        is_atom = columns[-1][:, None] == self.atom_values
        step_mass = self.continuous.probability(columns) * (1 - shares.sum(axis=1))
        return np.asarray(np.where(is_atom.any(axis=1), (shares * is_atom).sum(axis=1), step_mass))

    def cdf(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        shares = self.compute_atom_shares(columns[:-1])
        atom_mass = (shares * (columns[-1][..., None] >= self.atom_values)).sum(axis=-1)
        return np.asarray(self.continuous.cdf(columns) * (1 - shares.sum(axis=-1)) + atom_mass)

    def quantile(self, x: Sequence[np.ndarray], levels: np.ndarray) -> np.ndarray:
        shares = self.compute_atom_shares(x)
        continuous_share = 1 - shares.sum(axis=1, keepdims=True)
        at_atoms = [*(column[:, None] for column in x), self.atom_values[None]]
        masses_below = continuous_share * self.continuous.cdf(at_atoms)
        # Remove each atom's jump from the levels above it, and note the levels inside the jump.
        atom, is_least, is_greatest = np.full(levels.shape, np.nan), levels <= 0, levels >= 1
        for index, value in enumerate(self.atom_values):
            start, share = masses_below[:, index, None], shares[:, index, None]
            atom[(levels > start) & (levels <= start + share) & np.isnan(atom)] = value
            levels = np.where(levels > start + share, levels - share, levels)
        values = self.continuous.quantile(x, (levels / continuous_share).clip(0, 1))
        values = np.where(is_least, np.minimum(values, self.atom_values[0]), values)
        values = np.where(is_greatest, np.maximum(values, self.atom_values[-1]), values)
        return np.where(np.isnan(atom), values, atom)

    def mean(self, x: Sequence[np.ndarray]) -> np.ndarray:
        shares, (moment,) = self.compute_atom_shares(x), self.continuous.compute_moments(x)
        atom_moment = shares @ to_moment(self._y_transform, self.atom_values)
        moment = moment * (1 - shares.sum(axis=1)) + atom_moment
        return from_moment(self._y_transform, moment)[:, None]

    def sample(self, x: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
        return self.quantile(x, rng.random((count_rows(x), count)))[..., None]

    def build_tabulator(self, grid: OutputGrid) -> Tabulator:
        """Return a tabulator that adds each atom to the y cell that contains it."""
        xp, y_axis = namespace(self.atom_values), list(grid.values())[-1]
        tabulate_continuous = self.continuous.build_tabulator(grid)
        stencil = self._locate_shares(transform_x_centres(self.continuous.frame, grid, xp))
        edges, atoms = xp.asarray(y_axis.edges), self.atom_values[..., None]
        is_in_cell = (atoms >= edges[:-1]) & ((atoms < edges[1:]) | (edges[1:] == edges[-1]))
        atom_tables = (is_in_cell & (atoms <= edges[-1])) / xp.diff(edges)

        def tabulate(*parameters: Array) -> Array:
            table = tabulate_continuous(*parameters[:-1])
            shares = stencil.interpolate(parameters[-1], 1)
            rows = table.reshape(*shares.shape[:-1], -1) * (1 - shares.sum(-1, keepdims=True))
            rows += shares @ insert_draw_axes(atom_tables, shares.ndim - 2, 2)
            return rows.reshape(table.shape)

        return tabulate

    @property
    def _y_transform(self) -> AxisTransform:
        return self.continuous.frame.transforms[-1]

    def _compute_log_floor(self, y: Array) -> Array:
        """Return a negligible, finite log density beyond a bound that only an atom implies."""
        xp, transform, (low, high) = namespace(y), self._y_transform, self.point_masses.bounds
        if (low, high) == (transform.low, transform.high):
            return -np.inf
        unit = align_members(transform.unit, y)
        with np.errstate(invalid="ignore"):  # y may be infinite
            distance = abs(y - y.clip(transform.low, transform.high)) / unit
        log_density = xp.log(3 * OUTSIDE_MASS / unit) - 4 * xp.log1p(distance)
        return xp.where((distance > 0) & (y >= low) & (y <= high), log_density, -np.inf)

    def _locate_shares(self, x_positions: Sequence[Array]) -> Stencil:
        shape = self.point_masses.shares.shape[self.continuous.batch_ndim : -1]
        return Stencil.from_positions(self.continuous.build_axes(shape), x_positions)


def build_distribution(
    frame: Frame, values: np.ndarray, point_masses: PointMasses | None
) -> Distribution:
    """Return the distribution of lattice `values` in `frame`, mixed with any `point_masses`."""
    continuous = LatticeDistribution(frame, values)
    return MixtureDistribution(continuous, point_masses) if point_masses else continuous
