"""The share of the probability that each point mass takes, at each x.

Each row has a category: the index of its point mass, or their number for the continuous part.
Without an x the shares are the categories' frequencies. With one, the category is fitted as a y.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from weakref import WeakKeyDictionary

import numpy as np

from fieldfit.config.settings import Settings, parse_settings
from fieldfit.distributions.base import Distribution
from fieldfit.distributions.mixture import PointMasses
from fieldfit.errors import InputError
from fieldfit.fitting.dataset import DatasetCache, FramedBatch
from fieldfit.fitting.result import FitResult
from fieldfit.frames.frame import Frame, get_cell_centres
from fieldfit.observations import get_point_mass_indices
from fieldfit_kernels.backend import to_host

SHARE_TABLE_CELLS = {1: 256, 2: 64}
"""Cells along each x of the table of shares, by number of x axes."""
UNOBSERVED_WEIGHT = 0.5
"""The rows attributed to a declared atom that no row is on: the Jeffreys prior's."""
MIN_CONTINUOUS_SHARE = 1e-12
"""Left to the continuous part at every x, so that its log density stays finite."""

type BatchFitter = Callable[
    [Sequence[tuple[DatasetCache, Settings]]], Sequence[FitResult | InputError]
]


@dataclass(frozen=True)
class AtomShares:
    """The point masses of one dataset, whatever its frame."""

    values: np.ndarray
    spike_width: float
    bounds: tuple[float, float]
    """Those of y in the settings."""
    category_weights: np.ndarray
    """The total weight of the rows on each point mass, and then of all others."""
    category_fit: FitResult | None
    """The distribution of the category given x, if there is an x."""
    log_likelihood: float
    """That of the rows' categories."""

    def build_point_masses(self, frame: Frame) -> tuple[PointMasses, float]:
        """Return the point masses in `frame`, and the term that they add to the log evidence."""
        if self.category_fit:
            shares = tabulate_atom_shares(self.category_fit.distribution, frame)
        else:
            weights = np.where(self.category_weights > 0, self.category_weights, UNOBSERVED_WEIGHT)
            shares = weights[:-1] / weights.sum()
        point_masses = PointMasses(self.values, self.spike_width, shares, self.bounds)
        starts, ends = point_masses.get_spike_bounds(frame.transforms[-1])
        log_widths = self.category_weights[:-1] @ np.log(ends - starts)
        return point_masses, float(self.log_likelihood - log_widths)


_CACHE = WeakKeyDictionary[FramedBatch, dict[int, dict[int, AtomShares | InputError]]]()
"""By batch, seed and member, since a sweep over priors fits the same datasets many times."""


def get_atom_shares(
    batch: FramedBatch, settings: Settings, fit_batch: BatchFitter
) -> dict[int, AtomShares | InputError]:
    """Return the shares of each member of `batch` that has point masses, by its index."""
    by_seed = _CACHE.setdefault(batch, {})
    if settings.seed not in by_seed:
        by_seed[settings.seed] = _fit_atom_shares(batch, settings, fit_batch)
    return by_seed[settings.seed]


def _fit_atom_shares(
    batch: FramedBatch, settings: Settings, fit_batch: BatchFitter
) -> dict[int, AtomShares | InputError]:
    prepared = batch.prepared
    members = np.flatnonzero(prepared.point_mass_counts)
    if not len(members):
        return {}
    atom_counts = prepared.point_mass_counts[members]
    rows = prepared.validated.sketch.rows.select_members(members)
    *x_columns, y_column = map(to_host, rows.values)
    atom_indices = get_point_mass_indices(y_column, prepared.point_masses[members])
    categories = np.where(atom_indices < 0, atom_counts[:, None], atom_indices)
    x_names, weights = _name_x_columns(settings), to_host(rows.weights)
    columns = dict(zip(x_names, x_columns, strict=True))
    columns |= {"category": categories.astype(float), "weight": weights}
    tables = [
        {name: column[index, weights[index] > 0] for name, column in columns.items()}
        for index in range(len(members))
    ]

    fits: Sequence[FitResult | InputError | None] = [None] * len(members)
    if settings.x:
        get_settings = cache(partial(_build_category_settings, settings))
        datasets = [DatasetCache(partial(list, [table]), warns=False) for table in tables]
        fits = fit_batch(list(zip(datasets, map(get_settings, atom_counts.tolist()), strict=True)))

    spike_widths = prepared.compute_spike_widths(np.ptp(prepared.ranges[:, -1], axis=1))
    shares: dict[int, AtomShares | InputError] = {}
    bounds = settings.get_limits(settings.y[0])
    for member, table, fit in zip(members.tolist(), tables, fits, strict=True):
        if isinstance(fit, InputError):
            shares[member] = fit
            continue
        *fitted_columns, row_weights = table.values()
        totals = np.bincount(table["category"].astype(int), row_weights)
        if fit:
            log_likelihood = row_weights @ fit.distribution.logpdf(fitted_columns)
        else:
            log_likelihood = totals @ np.log(np.where(totals > 0, totals / totals.sum(), 1))
        values = prepared.point_masses[member, : prepared.point_mass_counts[member]]
        width = float(spike_widths[member])
        shares[member] = AtomShares(values, width, bounds, totals, fit, float(log_likelihood))
    return shares


def _name_x_columns(settings: Settings) -> list[str]:
    """Return names for the x columns that cannot clash with "category" and "weight"."""
    return [f"x{axis}" for axis in range(len(settings.x))]


def _build_category_settings(settings: Settings, atom_count: int) -> Settings:
    """Return settings that fit the category as a discrete y."""
    bounds: dict[str, tuple[float, float]] = {"category": (0, atom_count)}
    periodic: dict[str, tuple[float, float]] = {}
    for alias, name in zip(_name_x_columns(settings), settings.x, strict=True):
        (periodic if settings.is_periodic(name) else bounds)[alias] = settings.get_limits(name)
    return parse_settings(
        {
            "x": _name_x_columns(settings),
            "y": "category",
            "counts": "weight",
            "bounds": bounds,
            "periodic": periodic,
            "discrete": ["category"],
            "seed": settings.seed,
        }
    )


def tabulate_atom_shares(categories: Distribution, frame: Frame) -> np.ndarray:
    """Tabulate a fit of the category over the unit box of `frame`'s x, shape (*cells, atom)."""
    centres = get_cell_centres(SHARE_TABLE_CELLS[frame.x_ndim])
    x_values = [transform.inverse(centres, None) for transform in frame.transforms[: frame.x_ndim]]
    atom_indices = np.arange(categories.continuous.values.shape[-1] - 1.0)
    grids = np.meshgrid(*x_values, atom_indices, indexing="ij")
    shares = np.exp(categories.logpdf([grid.ravel() for grid in grids]))
    return np.asarray(shares.reshape(grids[0].shape) * (1 - MIN_CONTINUOUS_SHARE))
