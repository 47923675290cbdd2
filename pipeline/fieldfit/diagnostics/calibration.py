"""`Calibration`: whether held-out rows fall where a distribution says that they should."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
from scipy.special import betaincinv, chdtrc

from fieldfit.diagnostics.pit import compute_pit_histogram
from fieldfit.distributions.base import Distribution, RowDistribution
from fieldfit.errors import InputError
from fieldfit.fitting.exposure import apply_exposure, get_log_exposure
from fieldfit.fitting.result import FitResult
from fieldfit.formatting import format_count, format_facts, format_facts_html
from fieldfit.observations import Rows
from fieldfit.regression.result import AnyResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BIN_COUNT = 20
MERGED_BIN_COUNTS = (20, 10, 5, 4, 2)
"""The divisors of BIN_COUNT that the test may merge the histogram to."""
MIN_ROWS_PER_BIN = 10
"""The expected effective rows that a bin needs for the χ² approximation."""
SIGNIFICANCE_LEVEL = 0.01
"""The highest rate at which a correct fit is reported as poor."""
MIN_PATTERN_CORRELATION = 0.6
"""The histogram must correlate this well with a fault's pattern for the verdict to name it."""


@dataclass(frozen=True, repr=False)
class Calibration:
    """A histogram of the CDF values of held-out rows. It is flat if the density is correct.

    With two y, a row's value is the mass of the region where the density is higher than at the row.

    Attributes
    ----------
    shares : numpy.ndarray of shape (20,)
        The share of the rows in each twentieth of [0, 1].
    rows : int
        The number of held-out rows.
    effective_rows : float
        The number of independent rows whose noise equals that of these rows and the fit together.
    is_joint : bool
        Whether there are two y, or a categorical y, whose region is its more probable categories.

    Examples
    --------
    >>> import fieldfit as ff
    >>> rng = np.random.default_rng(0)
    >>> check = ff.fit(rng.normal(size=2000)).calibration(rng.normal(size=1000))
    >>> check.verdict, round(check.coverage(0.9), 1)
    ('no sign of a poor fit', 0.9)
    """

    shares: np.ndarray
    rows: int
    effective_rows: float
    is_joint: bool

    @property
    def p_value(self) -> float:
        """The probability that a correct fit gives a histogram this uneven, by a χ² test."""
        shares = self._merge_bins()
        statistic = self.effective_rows * len(shares) * ((shares - 1 / len(shares)) ** 2).sum()
        return float(chdtrc(len(shares) - 1, statistic))

    @property
    def verdict(self) -> str:
        """What the histogram says about the density, in a few words."""
        if self.p_value >= SIGNIFICANCE_LEVEL:
            return "no sign of a poor fit"
        position = np.linspace(-1, 1, BIN_COUNT)
        distance = position if self.is_joint else abs(position)
        # Each key names the fault for a positive correlation, and then for a negative one.
        patterns: dict[tuple[str, str], np.ndarray] = {
            ("is too narrow", "is too wide"): distance,
            ("has too little in its tails", "has too much in its tails"): distance == 1,
        }
        if not self.is_joint:
            patterns["lies too low", "lies too high"] = position
        correlations = {key: np.corrcoef(self.shares, p)[0, 1] for key, p in patterns.items()}
        faults, correlation = max(correlations.items(), key=lambda item: abs(item[1]))
        if abs(correlation) <= MIN_PATTERN_CORRELATION:
            return "poor fit: the density has the wrong shape"
        return f"poor fit: the density {faults[0] if correlation > 0 else faults[1]}"

    def coverage(self, level: float = 0.9) -> float:
        """Return the share of the rows inside the central interval, or for two y the region.

        Parameters
        ----------
        level : float
            The probability of the interval, from 0 to 1.

        Returns
        -------
        float
            Close to `level` if the density is correct.

        Examples
        --------
        >>> round(Calibration(np.full(20, 0.05), 1000, 500.0, False).coverage(0.8), 2)
        0.8
        """
        if not 0 <= level <= 1:
            raise InputError(f"level={level!r} is not valid. Give a probability between 0 and 1.")
        ends = [0, level] if self.is_joint else [(1 - level) / 2, (1 + level) / 2]
        edges, cumulative = np.linspace(0, 1, BIN_COUNT + 1), np.append(0, self.shares.cumsum())
        lower, upper = np.interp(ends, edges, cumulative)
        return float(upper - lower)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Plot the histogram, over the range in which a correct fit keeps 99% of its bars.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> figure = Calibration(np.full(20, 0.05), 1000, 500.0, False).plot()
        >>> figure.axes[0].get_title("left")
        'No sign of a poor fit'
        """
        import xarray as xr

        from fieldfit.plots.calibration import plot_calibration

        shares = self._merge_bins()
        expected = self.effective_rows / len(shares)
        levels = [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]
        attributes = {
            "long_name": "mass of the denser region" if self.is_joint else "CDF value",
            "verdict": self.verdict,
            "band": len(shares) * betaincinv(expected, self.effective_rows - expected, levels),
        }
        heights = xr.DataArray(len(shares) * shares, dims="bin", attrs=attributes)
        return plot_calibration(heights, ax)

    def __repr__(self) -> str:
        return format_facts(*self._summarize())

    def _repr_html_(self) -> str:
        return format_facts_html(*self._summarize())

    def _summarize(self) -> tuple[str, dict[str, str]]:
        kind = "region" if self.is_joint else "interval"
        facts = {f"in the {p:.0%} {kind}": f"{self.coverage(p):.1%}" for p in (0.5, 0.9)}
        title = f"Calibration on {format_count(self.rows, 'row')}: {self.verdict}"
        return title, facts | {"p-value": f"{self.p_value:.2g}"}

    def _merge_bins(self) -> np.ndarray:
        """Return `shares`, merged until each bin expects MIN_ROWS_PER_BIN effective rows."""
        valid_counts = (n for n in MERGED_BIN_COUNTS if self.effective_rows >= MIN_ROWS_PER_BIN * n)
        bin_count = next(valid_counts, MERGED_BIN_COUNTS[-1])
        return np.asarray(self.shares.reshape(bin_count, -1).sum(axis=1))


def check_calibration(distribution: RowDistribution, fit: AnyResult, rows: Rows) -> Calibration:
    """Check `distribution`, which is that of `fit` or its predictive, on held-out `rows`."""
    log_exposure = None
    if isinstance(fit, FitResult):
        distribution = apply_exposure(cast("Distribution", distribution), fit)
        log_exposure = get_log_exposure(fit)
    is_categorical = fit.settings.y[0] in fit.settings.categorical
    shares, effective_count = compute_pit_histogram(
        distribution, rows, BIN_COUNT, is_categorical, log_exposure
    )
    time, factor = (fit.correlation_time, fit.band_factor) if isinstance(fit, FitResult) else (1, 1)
    variance = factor * (time / effective_count + 1 / fit.effective_row_count)
    return Calibration(
        shares, len(rows), float(1 / variance), distribution.y_ndim > 1 or is_categorical
    )
