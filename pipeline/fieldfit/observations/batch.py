"""The validated rows of datasets of similar size, and the statistics that fits of them share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.observations.discreteness import find_small_counts, find_whole_members
from fieldfit.observations.quantiles import Marginal, compute_marginal
from fieldfit.observations.regular_bins import RegularBins, detect_regular_bins
from fieldfit.observations.rows import Rows
from fieldfit.observations.serial_dependence import find_sorted_x
from fieldfit.observations.sketch import Sketch, build_sketch
from fieldfit_kernels.backend import Array, Device, get_device_namespace, to_host

SUMMARY_LEVELS = np.linspace(0, 1, 17)


@dataclass(frozen=True)
class ColumnSummary:
    """The statistics of one dataset from which an output grid is built."""

    quantiles: dict[str, np.ndarray]
    """Each column's values at `SUMMARY_LEVELS`, from its minimum to its maximum."""
    dates: frozenset[str]
    rows: float
    has_small_counts: bool = False
    """Whether the one y looks discrete."""
    regular_bins: Mapping[str, RegularBins] = field(default_factory=dict)
    """The bins of a histogram or an image."""


@dataclass(frozen=True)
class MaskChunk:
    """Rows whatever their weight, as arrays of shape (member, row).

    A cell's exposure is (binned `exposure`) / (binned `present`).
    """

    values: tuple[Array, ...]
    exposure: Array
    """0 where a row is masked, and otherwise its value in the `exposure` column, or 1."""
    present: Array
    """1 for a row, and 0 on padding."""


@dataclass(frozen=True, eq=False)
class ValidatedBatch:
    """Valid datasets, one for each member. Rows are on `device`, and statistics on the host.

    A batch of several members has exactly one chunk. A large dataset is a batch of one.
    """

    settings: Settings
    """Only the settings in `rows_key` apply."""
    device: Device
    indices: np.ndarray
    """(member,): each member's index among the sources."""
    dates: frozenset[str]
    """The axes that hold dates, which are the same for all members."""
    ranges: np.ndarray
    """(member, axis, 2): the minimum and the maximum."""
    row_counts: np.ndarray
    effective_row_counts: np.ndarray
    """(member,): the sum of the weights."""
    has_mask: bool
    """Whether there is an exposure or a missing count, which is the same for all members."""
    warnings: Sequence[Sequence[str]]
    """For each member, the messages of its `DataWarning`s."""
    is_streamed: bool
    """Whether the rows are too many to keep in memory, as their transformed copies are."""
    iter_chunks: Callable[[], Iterator[Rows]]
    """Yields the rows of positive weight, scaled to add up to `effective_row_counts`."""
    iter_unscaled_chunks: Callable[[], Iterator[Rows]]
    """Yields the same rows with their weights as given."""
    iter_mask_chunks: Callable[[], Iterator[MaskChunk]]
    """Yields every row, with the masked ones and those of weight 0, to compute exposure."""
    correlation_times: np.ndarray
    """(member,): the number by which the weights have been divided."""
    band_factors: np.ndarray
    """(member,): a further divisor for posterior draws; see `FitResult.band_factor`."""

    def __len__(self) -> int:
        return len(self.indices)

    def with_correlation_times(self, times: np.ndarray, band_factors: np.ndarray) -> Self:
        """Return this batch, whose times are 1, with its weights divided by `times`."""
        batch = self._divide_weights(times)
        return replace(batch, correlation_times=times, band_factors=band_factors)

    def discount_copies(self, multiplicities: np.ndarray) -> Self:
        """Return this batch with its weights divided by `multiplicities`.

        Successive copies are part of the dependence that `band_factors` measure.
        """
        band_factors = np.maximum(self.band_factors / multiplicities, 1)
        return replace(self._divide_weights(multiplicities), band_factors=band_factors)

    def _divide_weights(self, factors: np.ndarray) -> Self:
        divisors = get_device_namespace(self.device).asarray(factors[:, None])

        def iter_chunks() -> Iterator[Rows]:
            return (rows.replace_weights(rows.weights / divisors) for rows in self.iter_chunks())

        row_counts = self.effective_row_counts / factors
        return replace(self, effective_row_counts=row_counts, iter_chunks=iter_chunks)

    @cached_property
    def regular_bins(self) -> list[dict[str, RegularBins]]:
        """For each member, the bins of its axes if it is a histogram or an image."""
        if not self.settings.counts:
            return [{}] * len(self)
        chunks = ((chunk.values, chunk.present) for chunk in self.iter_mask_chunks())
        return detect_regular_bins(chunks, self.settings)

    @cached_property
    def has_sorted_x(self) -> np.ndarray:
        """(member,): whether some x advances with the rows, as a time does."""
        return find_sorted_x(next(self.iter_chunks()), len(self.settings.x))

    @cached_property
    def sketch(self) -> Sketch:
        """The distinct rows. It is sorted on first use, since a box frame may not need it."""
        return build_sketch(self.iter_chunks(), self.ranges)

    @cached_property
    def marginals(self) -> tuple[Marginal, ...]:
        """The weighted marginal of the sketch along each axis."""
        rows = self.sketch.rows
        if len(rows.columns) == 1:  # the sketch is sorted by that axis
            return (Marginal(rows.values[0], rows.weights),)
        return tuple(compute_marginal(values, rows.weights) for values in rows.values)

    @cached_property
    def quantiles(self) -> np.ndarray:
        """(member, axis, level): the values at `SUMMARY_LEVELS`."""
        quantiles = self.uniform_quantiles.copy()
        for axis, marginal in enumerate(self.marginals):
            quantiles[:, axis, 1:-1] = to_host(marginal.compute_quantiles(SUMMARY_LEVELS[1:-1]))
        return quantiles

    @cached_property
    def uniform_quantiles(self) -> np.ndarray:
        """(member, axis, level): `quantiles` of uniform rows over `ranges`, which need no sort."""
        low, high = self.ranges[..., :1], self.ranges[..., 1:]
        return np.concatenate([low + (high - low) * SUMMARY_LEVELS[:-1], high], axis=-1)

    @cached_property
    def has_whole_y(self) -> np.ndarray:
        """(member,): whether every value of y is a whole number."""
        x_ndim = len(self.settings.x)
        ends = self.ranges[:, x_ndim:]
        if self.dates & set(self.settings.y) or not (ends == ends.round()).all(axis=(1, 2)).any():
            return np.zeros(len(self), bool)
        return find_whole_members(self.iter_chunks(), x_ndim)

    @cached_property
    def has_small_counts(self) -> np.ndarray:
        """(member,): whether there is one y, and it looks like counts."""
        if len(self.settings.y) > 1 or not self.has_whole_y.any():
            return np.zeros(len(self), bool)
        is_count = self.has_whole_y & (self.ranges[:, -1, 0] >= 0)
        return np.asarray(is_count & find_small_counts(self.marginals[-1]))

    def get_summary(self, member: int) -> ColumnSummary:
        """Return the statistics of one member."""
        quantiles = dict(zip(self.settings.axes, self.quantiles[member], strict=True))
        row_count = float(self.effective_row_counts[member])
        has_small_counts, bins = bool(self.has_small_counts[member]), self.regular_bins[member]
        return ColumnSummary(quantiles, self.dates, row_count, has_small_counts, bins)
