"""The correlation time of each dataset, under `correlation_time="auto"`.

With an x, the dependence that matters is that of the noise, so it is measured on the residuals of
pilot fits. Those have default settings. The time then depends only on the rows, and fits of one
dataset with different priors have comparable evidence.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from fieldfit.config.settings import Settings, parse_settings
from fieldfit.errors import InputError
from fieldfit.fitting.result import FitResult
from fieldfit.observations import Rows, ValidatedBatch
from fieldfit.observations.correlation_times import (
    MIN_INDEPENDENT_ROWS,
    CorrelationTimes,
    estimate_correlation_times,
    is_curve_with_white_noise,
    is_listed_by_group,
)
from fieldfit.observations.serial_dependence import (
    find_dependent_members,
    find_drifting_members,
    find_sorted_x,
    remove_slopes,
)
from fieldfit.tables import Columns
from fieldfit_kernels.backend import namespace, to_host

MAX_SERIES_LENGTH = 2**16
"""The leading rows that are examined. A longer series is examined at this many even steps too."""
MIN_THINNED_TIME = 2
"""A thinned series counts only if its time exceeds this, since thinning multiplies the error."""
MIN_TIME_FOR_PILOT_FIT = 1.7
"""Below this time of y itself, the test's alarm is taken as false. One pilot fit would cost a GPU
as many launches as the search of the whole batch."""
MAX_PILOT_FITS = 4
ABSORBED_NOISE_FACTOR = 2
"""Where x advances with the rows, a fit absorbs the slowest noise, and its residuals show about
half of the true time."""
SETTLED_TIME_RATIO = 1.3
"""A pilot fit is final once it assumed this multiple of the time that its residuals show."""
MIN_RESIDUAL_DEVIATION = 0.15
"""Half that of uniform CDF values. Less means that the rows are finer than a fit can resolve."""
SIGNIFICANT_DIGITS = 2

type TableFitter = Callable[[Sequence[tuple[Columns, Settings]]], Sequence[FitResult | InputError]]


@dataclass
class _Series:
    """One y of one member, on the host, with the estimate so far."""

    member: int
    table: Columns
    """The x columns and then that y, in row order."""
    stride: int
    """The rows of the dataset for each row of `table`."""
    has_sorted_x: bool
    affects_only_bands: bool
    """Whether the rows may be independent but for their listing by group, or a slow drift."""
    times: CorrelationTimes = field(default_factory=CorrelationTimes)

    def scale_times(self) -> CorrelationTimes:
        """Return the times in rows of the dataset."""
        times = self.times._replace(fine=1.0) if self.affects_only_bands else self.times
        if self.stride == 1:
            return times
        return CorrelationTimes(*(t * self.stride if t > MIN_THINNED_TIME else 1 for t in times))


def apply_estimated_times(batch: ValidatedBatch, fit_tables: TableFitter) -> ValidatedBatch:
    """Return `batch` with its weights divided by the estimated times, if the settings ask for it.

    The rows of a table with counts are bins, whose order says nothing of the observations'.
    """
    settings = batch.settings
    if settings.correlation_time != "auto" or settings.counts:
        return batch
    all_series = _list_dependent_series(batch, stride=1)
    if not all_series:
        return batch
    if (stride := math.ceil(batch.row_counts.max() / MAX_SERIES_LENGTH)) > 1:
        all_series += _list_dependent_series(batch, stride)
    if settings.x:
        _estimate_from_pilot_fits(all_series, settings, fit_tables)
    else:
        for series in all_series:
            (y,) = series.table.values()
            series.times = estimate_correlation_times(y)
            series.affects_only_bands |= is_listed_by_group(y)
    times = np.ones((len(batch), len(CorrelationTimes._fields)))
    for series in all_series:
        times[series.member] = np.maximum(times[series.member], series.scale_times())
    fine, coarse = times.T
    fine = np.array([float(f"{time:.{SIGNIFICANT_DIGITS}g}") for time in fine.tolist()])
    return batch.with_correlation_times(fine, band_factors=np.maximum(coarse / fine, 1))


def _list_dependent_series(batch: ValidatedBatch, stride: int) -> list[_Series]:
    """Return the series of the members that fail the test, from every `stride`-th row."""
    rows, settings = _take_rows(batch, stride), batch.settings
    dependent = find_dependent_members(rows, len(settings.x))
    members = np.union1d(dependent, find_drifting_members(rows, len(settings.x)))
    if not len(members):
        return []
    rows = rows.select_members(members)
    has_sorted_x = find_sorted_x(rows, len(settings.x)).tolist()
    columns = dict(zip(settings.axes, map(to_host, rows.values), strict=True))
    sizes = to_host((rows.weights > 0).sum(axis=1)).tolist()
    return [
        _Series(
            member=member,
            table={name: columns[name][index, : sizes[index]] for name in (*settings.x, y)},
            stride=stride,
            has_sorted_x=has_sorted_x[index],
            affects_only_bands=member not in dependent,
        )
        for index, member in enumerate(members.tolist())
        for y in settings.y
    ]


def _take_rows(batch: ValidatedBatch, stride: int) -> Rows:
    """Return every `stride`-th row of each member, up to `MAX_SERIES_LENGTH` of them."""
    parts, offset = [], 0
    for rows in batch.iter_chunks():
        if rows.sides is not None:  # Limits often drift or repeat, whatever the true values do.
            rows = rows.filter_rows(rows.sides == 0)
        selection = slice(-offset % stride, stride * MAX_SERIES_LENGTH - offset, stride)
        parts.append([array[:, selection] for array in (*rows.values, rows.weights)])
        offset += rows.weights.shape[1]
        if offset >= stride * MAX_SERIES_LENGTH:
            break
    xp = namespace(parts[0][0])
    *values, weights = (xp.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True))
    return Rows(tuple(values), weights, weights)


def _estimate_from_pilot_fits(
    all_series: Sequence[_Series], settings: Settings, fit_tables: TableFitter
) -> None:
    """Set the times of `all_series` from the residuals of their fits.

    If x advances with the rows, a fit that follows the noise hides the dependence. So the fit is
    repeated with the time that it showed. Assumed times are powers of 2, which keeps batches few.
    """

    @cache
    def get_settings(y: str, time: int) -> Settings:
        periodic = {x: settings.get_limits(x) for x in settings.x if settings.is_periodic(x)}
        values = {"x": settings.x, "y": y, "periodic": periodic, "correlation_time": time}
        return parse_settings(values)

    def needs_fit(series: _Series) -> bool:
        *x_columns, y = (column[None] for column in series.table.values())
        detrended = remove_slopes(y, x_columns, np.ones(y.shape, bool))
        times = (estimate_correlation_times(values).coarse for (values,) in (y, detrended))
        if max(times) < MIN_TIME_FOR_PILOT_FIT:
            return False
        is_along_x = series.has_sorted_x and len(settings.x) == 1
        return not (is_along_x and is_curve_with_white_noise(*series.table.values()))

    pending = [(series, 1) for series in filter(needs_fit, all_series)]
    for _ in range(MAX_PILOT_FITS):
        jobs = [(each.table, get_settings([*each.table][-1], time)) for each, time in pending]
        unsettled = []
        for (series, assumed_time), fit in zip(pending, fit_tables(jobs), strict=True):
            if isinstance(fit, InputError):  # A column is constant in these rows.
                continue
            *x_columns, y = series.table.values()
            residuals = _compute_residuals(fit, x_columns, y)
            if series.has_sorted_x and assumed_time == 1 and _is_fitting_error(residuals):
                continue
            times = estimate_correlation_times(residuals, x_columns)
            series.times = times
            if series.has_sorted_x and times.fine > 1:
                max_time = len(y) / MIN_INDEPENDENT_ROWS
                fine, coarse = (ABSORBED_NOISE_FACTOR * time for time in times)
                series.times = CorrelationTimes(min(fine, max_time), coarse)
                if assumed_time < min(SETTLED_TIME_RATIO * times.fine, max_time):
                    unsettled.append((series, 2 ** math.ceil(math.log2(series.times.fine))))
        pending = unsettled


def _is_fitting_error(residuals: np.ndarray) -> bool:
    """Return whether any dependence in `residuals` along a sorted x is detail that a fit missed.

    Such detail is smooth. It lies under independent noise, or within a far too wide density.
    """
    if residuals.std() < MIN_RESIDUAL_DEVIATION:
        return True
    ones = np.ones((1, len(residuals)))
    return not len(find_dependent_members(Rows((residuals[None],), ones, ones), x_ndim=0))


def _compute_residuals(fit: FitResult, x_columns: list[np.ndarray], y: np.ndarray) -> np.ndarray:
    """Return P(Y < y | x) + ½ P(Y = y | x) at each row, which is about uniform at every x."""
    distribution = fit.distribution
    below = distribution.cdf([*x_columns, np.nextafter(y, -np.inf)])
    residuals: np.ndarray = (below + distribution.cdf([*x_columns, y])) / 2
    return residuals
