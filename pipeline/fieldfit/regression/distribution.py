"""The queries of a regression, in the units of the data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fieldfit.distributions.lattice import count_rows
from fieldfit.distributions.mixture import ATOM_STEP_RATIO
from fieldfit.regression.mixture import RowMixture
from fieldfit_kernels.backend import TINY

ROWS_PER_CHUNK = 4096
"""A row takes about 20 KB while it is evaluated."""


@dataclass(frozen=True, eq=False)
class Response:
    """Which values y takes, and how they were recorded. A category is an atom at its code."""

    atom_values: np.ndarray
    step: float
    """The rounding step of the other values, or 0."""
    spike_width: float
    """The width of an atom in the pdf, unless `is_discrete`."""
    is_discrete: bool
    """Whether y is the continuous part rounded to a whole number, and the pdf a probability."""
    limits: tuple[float, float]
    """Of the continuous part."""
    bounds: tuple[float, float]


class MixtureSource(Protocol):
    """A fitted model, or one draw from its posterior."""

    def predict(self, x: Sequence[np.ndarray]) -> RowMixture:
        """Return the distribution at each row of the coded `x`, or one if there is no x."""


@dataclass(frozen=True, eq=False, repr=False)
class RegressionDistribution:
    """A `RowDistribution` over columns that `columns.PredictorColumn` has coded."""

    source: MixtureSource
    response: Response
    x_ndim: int

    @property
    def y_ndim(self) -> int:
        return 1

    @property
    def is_periodic(self) -> tuple[bool, ...]:
        """No column is: a periodic x is wrapped by its encoding, and may be `MISSING`."""
        return (False,) * (self.x_ndim + 1)

    @property
    def recording_steps(self) -> tuple[float, ...]:
        response = self.response
        atom_step = ATOM_STEP_RATIO * response.spike_width * bool(len(response.atom_values))
        return *[0.0] * self.x_ndim, max(response.step, atom_step)

    @property
    def atom_values(self) -> np.ndarray:
        return np.empty(0) if self.response.is_discrete else self.response.atom_values

    def compute_class_shares(self, x: Sequence[np.ndarray]) -> np.ndarray:
        """Return the probability of each of `response.atom_values`, of shape (row, atom)."""
        return self.map_mixtures(x, lambda mixture, _: mixture.atom_shares)

    def compute_atom_shares(self, x: Sequence[np.ndarray]) -> np.ndarray:
        return self.compute_class_shares(x)[:, : len(self.atom_values)]

    def logpdf(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self._map_points(columns, self.compute_pdf)))

    def probability(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return self._map_points(columns, self._compute_probability)

    def cdf(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return self._map_points(columns, self._compute_cdf)

    def quantile(self, x: Sequence[np.ndarray], levels: np.ndarray) -> np.ndarray:
        return self.map_mixtures(x, lambda each, rows: self._compute_quantiles(each, levels[rows]))

    def mean(self, x: Sequence[np.ndarray]) -> np.ndarray:
        def compute_mean(mixture: RowMixture, _: slice) -> np.ndarray:
            atom_moment = mixture.atom_shares @ self.response.atom_values[:, None]
            return np.asarray(atom_moment + mixture.compute_moment(self._round_discrete))

        return self.map_mixtures(x, compute_mean)

    def sample(self, x: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
        return self.quantile(x, rng.random((count_rows(x), count)))[..., None]

    def map_mixtures(
        self, x: Sequence[np.ndarray], query: Callable[[RowMixture, slice], np.ndarray]
    ) -> np.ndarray:
        """Concatenate `query` over chunks of the rows of `x`."""
        return np.concatenate(
            [
                query(self.source.predict(distinct).select_rows(inverse), rows)
                for rows, distinct, inverse in iter_distinct_rows(x)
            ]
        )

    def compute_pdf(self, mixture: RowMixture, y: np.ndarray) -> np.ndarray:
        """Return the pdf of `mixture` at `y`, of shape (row, 1)."""
        response = self.response
        if response.is_discrete:
            return self._compute_probability(mixture, np.rint(y))
        (low, high), half_width = response.bounds, response.spike_width / 2
        starts = np.maximum(response.atom_values - half_width, low)
        ends = np.minimum(response.atom_values + half_width, high)
        spikes = mixture.atom_shares * ((y >= starts) & (y <= ends)) / (ends - starts)
        floor = TINY * ((y >= low) & (y <= high) & np.isfinite(y))
        return np.asarray(mixture.compute_density(y) + spikes.sum(axis=1, keepdims=True) + floor)

    def _map_points(
        self, columns: Sequence[np.ndarray], query: Callable[[RowMixture, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        *x, y = np.broadcast_arrays(*columns)
        values = y.reshape(-1, 1)
        flat_x = [column.ravel() for column in x]
        if not x:
            return query(self.source.predict([]).select_rows(np.zeros(y.size, int)), values)[:, 0]
        results = self.map_mixtures(flat_x, lambda mixture, rows: query(mixture, values[rows]))
        return results.reshape(y.shape)

    def _compute_probability(self, mixture: RowMixture, y: np.ndarray) -> np.ndarray:
        half_step = self.response.step / 2
        masses = mixture.compute_mass(y - half_step, y + half_step)
        if self.response.is_discrete:
            masses = masses * (y == np.rint(y))
        is_atom = y == self.response.atom_values
        return np.asarray(masses + (mixture.atom_shares * is_atom).sum(axis=1, keepdims=True))

    def _compute_cdf(self, mixture: RowMixture, y: np.ndarray) -> np.ndarray:
        atom_mass = (mixture.atom_shares * (y >= self.response.atom_values)).sum(1, keepdims=True)
        ends = np.floor(y) + 0.5 if self.response.is_discrete else y
        return np.asarray((mixture.compute_mass_below(ends) + atom_mass).clip(0, 1))

    def _compute_quantiles(self, mixture: RowMixture, levels: np.ndarray) -> np.ndarray:
        atoms, shares = self.response.atom_values, mixture.atom_shares
        if not mixture.members:
            indices = (shares.cumsum(axis=1)[:, None, :-1] < levels[..., None]).sum(axis=-1)
            return np.asarray(atoms[indices])
        # Remove each atom's jump from the levels above it, and note the levels inside the jump.
        masses_below = mixture.compute_mass_below(np.tile(atoms, (len(levels), 1)))
        result = np.full(levels.shape, np.nan)
        for index, value in enumerate(atoms):
            start, share = masses_below[:, index, None], shares[:, index, None]
            result[(levels >= start) & (levels <= start + share) & np.isnan(result)] = value
            levels = np.where(levels > start + share, levels - share, levels)
        levels = np.where(np.isnan(result), levels / (mixture.continuous_share + TINY), 0)
        values = self._round_discrete(mixture.compute_quantiles(levels.clip(0, 1)))
        return np.where(np.isnan(result), values, result)

    def _round_discrete(self, y: np.ndarray) -> np.ndarray:
        if not self.response.is_discrete:
            return y
        low, high = self.response.limits
        return np.asarray(np.rint(y).clip(low + 0.5, high - 0.5) + 0.0)  # the sum turns −0 into 0


def iter_distinct_rows(
    x: Sequence[np.ndarray],
) -> Iterator[tuple[slice, list[np.ndarray], np.ndarray]]:
    """Yield chunks of the rows of `x`, each with its distinct rows and an index into those."""
    if not len(x):
        yield slice(1), [], np.zeros(1, int)
        return
    for start in range(0, len(x[0]), ROWS_PER_CHUNK):
        rows = slice(start, start + ROWS_PER_CHUNK)
        matrix = np.column_stack([column[rows] for column in x])
        distinct, inverse = np.unique(matrix, axis=0, return_inverse=True)
        yield rows, list(distinct.T), inverse
