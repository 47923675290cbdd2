"""Importance weights that vary along y, as counts and an exposure.

One effective total would treat a well-sampled region of low weight as empty. With s(x, y) a smooth
estimate of E[w²]/E[w], a row instead counts w/s, and the exposure is 1/s. Any smooth s leaves the
density unbiased, and this one gives each region its own effective number of rows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.observations.atom_detection import remove_point_masses
from fieldfit.observations.batch import ValidatedBatch
from fieldfit.observations.quantiles import compute_marginal
from fieldfit.observations.rows import Rows
from fieldfit.observations.sketch import build_sketch
from fieldfit.observations.smooth_table import TableAxis, TableSmoother
from fieldfit_kernels.arrays.batch import append_axes, select_members
from fieldfit_kernels.backend import TINY, Array, namespace, to_host

MIN_LOG_VARIATION = 0.25
"""If the smooth part of ln w varies along y by less than this root mean square, one effective
total for each x loses about 6% of the rows at most, and no exposure is used."""
SIGNIFICANCE = 20
"""The χ² that this variation must add, so that the noise of a few weights does not pass for it."""
CLIPPING_MARGIN = 1.0
"""ln s stays this close to the range of the rows' ln w, wherever the table extrapolates."""
RATIO_PSEUDO_ROWS = 1.0
"""Where there are fewer rows than this, the residual weights are taken to be 1."""


@dataclass(frozen=True)
class WeightScale:
    """ln s for each member of a batch. It is constant beyond the rows."""

    axes: tuple[TableAxis, ...]
    table: Array
    """(member, *cell counts)."""
    is_used: np.ndarray
    """(member,), on the host: False where the weights do not vary along y."""

    def select_members(self, members: np.ndarray) -> "WeightScale":
        """Return the scale of the members with these indices."""
        index = namespace(self.table).asarray(members)
        axes = tuple(select_members(axis, index) for axis in self.axes)
        return WeightScale(axes, self.table[index], self.is_used[members])

    def compute_log_scale(self, values: Sequence[Array]) -> Array:
        """Return ln s at `values`, a column of shape (member, point) for each axis."""
        positions = [axis.forward(column) for axis, column in zip(self.axes, values, strict=True)]
        return TableSmoother.from_axes(self.axes).evaluate(self.table, positions)

    def divide_weights(self, rows: Rows) -> Rows:
        """Return `rows` with the weights w/s."""
        factors = namespace(rows.weights).exp(-self.compute_log_scale(rows.values))
        return rows.replace_weights(rows.weights * factors)


def localize_weights(
    batch: ValidatedBatch, point_masses: np.ndarray, multiplicities: np.ndarray, settings: Settings
) -> tuple[ValidatedBatch, WeightScale | None]:
    """Return `batch` with the weights w/s where they vary along y, and s if any member's do.

    Rows on `point_masses` do not affect s. `multiplicities` have already divided `batch`.
    """

    def iter_continuous_chunks() -> Iterator[Rows]:
        return (remove_point_masses(rows, point_masses) for rows in batch.iter_unscaled_chunks())

    # The other parametrizations put the prior on a power of P, and cannot span many decades.
    if not settings.weight_column or settings.parametrization != "softmax":
        return batch, None
    if settings.censored:  # s depends on the true y, which a censored row lacks
        return batch, None
    if not (scale := _fit_weight_scale(iter_continuous_chunks, batch.ranges, settings)):
        return batch, None
    xp = namespace(scale.table)
    is_used = xp.asarray(scale.is_used)[:, None]
    divisors = xp.asarray(multiplicities * batch.correlation_times)[:, None]

    def iter_chunks() -> Iterator[Rows]:
        for rows, unscaled in zip(batch.iter_chunks(), batch.iter_unscaled_chunks(), strict=True):
            local_weights = scale.divide_weights(unscaled).weights / divisors
            yield rows.replace_weights(xp.where(is_used, local_weights, rows.weights))

    chunks = iter_chunks if batch.is_streamed else list(iter_chunks()).__iter__
    return replace(batch, iter_chunks=chunks), scale


def _fit_weight_scale(
    iter_chunks: Callable[[], Iterable[Rows]], ranges: np.ndarray, settings: Settings
) -> WeightScale | None:
    """Return the scale of the unscaled weights in `iter_chunks`, or None if no member needs one.

    ln w is smoothed first, so that weights that span many decades stay exact, and then the ratio
    E[v²]/E[v] of the residual weights v.
    """
    sample = _sample_log_weights(iter_chunks(), ranges)
    xp, (*values, log_weights) = namespace(sample.counts), sample.values
    is_row, ndim = (sample.counts > 0).astype(float), len(values)
    row_counts = is_row.sum(axis=1)
    axes = tuple(
        TableAxis.from_marginal(
            compute_marginal(column, is_row),
            settings.get_limits(name) if settings.is_periodic(name) else None,
        )
        for name, column in zip(settings.axes, values, strict=True)
    )
    positions = [axis.forward(column) for axis, column in zip(axes, values, strict=True)]
    smoother, x_ndim = TableSmoother.from_axes(axes), len(settings.x)
    table = (log_weights * is_row).sum(axis=1) / row_counts
    residuals = log_weights - table[:, None]
    if x_ndim:  # What x alone explains must not be attributed to a y that follows x.
        x_smoother = TableSmoother(smoother.axes[:x_ndim])
        x_table = x_smoother.fit_table(positions[:x_ndim], residuals, is_row)
        residuals = residuals - x_smoother.evaluate(x_table, positions[:x_ndim])
        table = append_axes(table, x_ndim) + x_table
    joint_table = smoother.fit_table(positions, residuals, is_row)
    variation = _measure_y_variation(smoother, joint_table, positions, is_row, x_ndim)
    noise = (residuals - smoother.evaluate(joint_table, positions)) * is_row
    chance_variance = SIGNIFICANCE * (noise**2).sum(axis=1) / row_counts**2
    if not (is_used := to_host(variation**2 > MIN_LOG_VARIATION**2 + chance_variance)).any():
        return None
    table = append_axes(table, ndim - x_ndim) + joint_table
    low, high = (append_axes(end, ndim) for end in (log_weights.min(1), log_weights.max(1)))
    table = xp.minimum(xp.maximum(table, low - CLIPPING_MARGIN), high + CLIPPING_MARGIN)
    scale = WeightScale(axes, table, is_used)
    return replace(scale, table=table + _estimate_log_ratios(scale, iter_chunks()))


def _sample_log_weights(chunks: Iterable[Rows], ranges: np.ndarray) -> Rows:
    """Return a sketch of the unweighted rows, with the log weight of each as a last axis."""

    def append_log_weights(rows: Rows) -> Rows:
        xp, is_row = namespace(rows.weights), rows.weights > 0
        log_weights = xp.log(xp.where(is_row, rows.weights, 1) / xp.where(is_row, rows.counts, 1))
        counts = is_row.astype(float)
        return Rows((*rows.values, log_weights), counts, counts)

    unit_ranges = np.tile([0.0, 1.0], (len(ranges), 1, 1))
    all_ranges = np.concatenate([ranges, unit_ranges], axis=1)
    return build_sketch(map(append_log_weights, chunks), all_ranges).rows


def _measure_y_variation(
    smoother: TableSmoother, table: Array, positions: Sequence[Array], is_row: Array, x_ndim: int
) -> Array:
    """Return the root mean square of `table` at the rows, about their mean at each x."""
    xp, rows = namespace(table), smoother.bin_values(positions, is_row)
    y_axes, all_axes = tuple(range(1 + x_ndim, table.ndim)), tuple(range(1, table.ndim))
    totals = rows.sum(axis=y_axes, keepdims=True)
    means = (rows * table).sum(axis=y_axes, keepdims=True) / xp.where(totals > 0, totals, 1.0)
    return xp.sqrt((rows * (table - means) ** 2).sum(axis=all_axes) / is_row.sum(axis=1))


def _estimate_log_ratios(scale: WeightScale, chunks: Iterable[Rows]) -> Array:
    """Return a table of ln(Σv²/Σv) over about 2√n neighbouring rows, where v = w / `scale`."""
    xp, smoother = namespace(scale.table), TableSmoother.from_axes(scale.axes)
    sums, squares = xp.zeros((2, *scale.table.shape))
    row_counts = xp.zeros(len(sums))
    for rows in chunks:
        positions = [axis.forward(v) for axis, v in zip(scale.axes, rows.values, strict=True)]
        weights = scale.divide_weights(rows).weights
        sums += smoother.bin_values(positions, weights)
        squares += smoother.bin_values(positions, weights**2 / xp.maximum(rows.counts, TINY))
        row_counts += (weights > 0).sum(axis=1)
    group_counts = xp.maximum(xp.sqrt(row_counts) / 2, 1) ** (1 / len(scale.axes))
    levels = np.rint(np.log2(2 * to_host(group_counts))).clip(max=np.log2(sums.shape[1]) // 1)
    for level in np.unique(levels).astype(int).tolist():
        members = xp.asarray(np.flatnonzero(levels == level))
        for table in (sums, squares):
            table[members] = smoother.blur(table[members], level)
    return xp.log((squares + RATIO_PSEUDO_ROWS) / (sums + RATIO_PSEUDO_ROWS))
