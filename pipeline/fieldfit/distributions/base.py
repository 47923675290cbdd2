"""The protocol that every kind of distribution implements."""

from collections.abc import Hashable, Sequence
from typing import Protocol, Self

import numpy as np

from fieldfit.distributions.grid import OutputGrid
from fieldfit.distributions.lattice import LatticeDistribution
from fieldfit_kernels.backend import Array


class Tabulator(Protocol):
    """A map from a distribution's `parameters` to its density on one output grid."""

    def __call__(self, *parameters: Array) -> Array:
        """Return the density at each x centre, averaged over each y cell.

        The leading member and draw axes of `parameters` are kept.
        """


class RowDistribution(Protocol):
    """p(y|x), in the units of the data.

    `columns` holds an array for each x and then each y, and `x` an array for each x. They have no
    missing values, and are processed in one pass: `distributions.queries` lifts both limits.
    Without any x, a result with a row axis has one row.
    """

    @property
    def x_ndim(self) -> int:
        """The number of x columns."""

    @property
    def y_ndim(self) -> int:
        """The number of y columns."""

    @property
    def is_periodic(self) -> tuple[bool, ...]:
        """Whether each column is periodic."""

    @property
    def recording_steps(self) -> tuple[float, ...]:
        """For each column, the width of the interval that a recorded value stands for."""

    @property
    def atom_values(self) -> np.ndarray:
        """The values of y that have a positive probability, in ascending order."""

    def compute_atom_shares(self, x: Sequence[Array]) -> Array:
        """Return the probability of each of `atom_values`, of shape (row, atom)."""

    def logpdf(self, columns: Sequence[Array]) -> Array:
        """Return ln p, of shape ([member,] [draw,] row), for `columns` of shape ([member,] row)."""

    def probability(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Return the probability of each row's recorded y: its integer, atom or rounding step."""

    def cdf(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Return P(Y ≤ y | x) for one y. The `columns` broadcast."""

    def quantile(self, x: Sequence[np.ndarray], levels: np.ndarray) -> np.ndarray:
        """Return the quantiles of one y at `levels` of shape (row, level)."""

    def mean(self, x: Sequence[np.ndarray]) -> np.ndarray:
        """Return the mean, of shape (row, y). It is the circular mean for a periodic y."""

    def sample(self, x: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` random values of y for each row, of shape (row, count, y)."""


class Distribution(RowDistribution, Protocol):
    """A `RowDistribution` that a lattice defines.

    `logpdf` and `build_tabulator` also serve batches, on NumPy and CuPy. Then `parameters` have
    leading axes (member, draw), of which either may be absent. Each member has its own frame and
    its own rows, and the draws of a member share them. The other queries serve one distribution.
    """

    @property
    def continuous(self) -> LatticeDistribution:
        """The lattice part: the distribution off the atoms, or that of a discrete y's bin index."""

    @property
    def parameters(self) -> tuple[Array, ...]:
        """The arrays that vary between posterior draws. The distribution is linear in each."""

    @property
    def batch_key(self) -> Hashable:
        """Equal for single distributions that can be the members of one batch."""

    @property
    def sharing_key(self) -> Hashable:
        """Equal only for single distributions that differ in nothing but `parameters`."""

    @classmethod
    def stack_members(cls, members: Sequence[Self], parameters: Sequence[Array]) -> Self:
        """Return a batch of `members` with the stacked `parameters`, on the device of those."""

    def replace_parameters(self, *parameters: Array) -> Self:
        """Return a copy with other `parameters`."""

    def build_tabulator(self, grid: OutputGrid) -> Tabulator:
        """Precompute the part of tabulation on `grid` that does not depend on `parameters`."""
