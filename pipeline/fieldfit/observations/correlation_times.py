"""The correlation times of one dependent series, and signs that its dependence is only apparent.

These functions take host arrays in row order. Only the few datasets that fail the tests in
`serial_dependence` reach them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

DIFFERENCE_ORDER, WIDE_SPACING = 4, 3
"""Divided differences of this order remove a smooth curve, down to about 30 rows a period. They are
compared between neighbouring rows and rows this far apart."""
MAX_WHITE_Z_SCORE, MAX_WHITE_CONTRAST = 3.5, 0.02
"""Noise is white unless their mean contrast exceeds the second value by the first z-score."""
MIN_JUMP_TO_MEDIAN, MAX_JUMP_SHARE = 8, 0.75
"""Steps in rank above this multiple of their median are jumps. They hold under a fifth of the
squared steps of a chain, and nine tenths in a list of places by district."""
MAX_TIED_SHARE = 0.02
"""A value with more of the rows spans so many ranks that any step to it would look like a jump."""
WAVE_NUMBERS = np.array([1, 2, 3, 4, 6, 8, 11, 16])
"""The k of the series cos(πku) of the ranks u, from the coarsest scale to the finest."""
RESOLVED_WAVES_PER_ROOT = 1.2
"""A fit resolves about this many waves for each unit of the fourth root of its independent rows."""
MIN_CORRELATION_TIME = 1.3
"""Below this, a time is within the estimator's noise and changes no fit noticeably."""
MIN_INDEPENDENT_ROWS, MIN_INDEPENDENT_ROWS_FOR_BANDS = 20, 3
"""Times are limited to leave this many independent rows, since a series shows no longer ones."""


class CorrelationTimes(NamedTuple):
    """Integrated autocorrelation times, in rows for each independent observation."""

    fine: float = 1.0
    """At the finest scale that a fit resolves. It sets the smoothing."""
    coarse: float = 1.0
    """At the scale of the whole distribution. It sets the width of bands."""


@np.errstate(all="ignore")  # Equal values of x give no finite difference.
def is_curve_with_white_noise(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y`, on the host, is a smooth function of a sorted `x` plus independent noise.

    Unlike the residuals of a fit, this holds however fast the function varies between the rows.
    """
    reach = DIFFERENCE_ORDER // 2
    centres = np.arange(reach * WIDE_SPACING, len(x) - reach * WIDE_SPACING)
    magnitudes = []
    for spacing in (1, WIDE_SPACING):
        windows = centres + spacing * np.arange(-reach, reach + 1)[:, None]
        gaps = (x[windows][:, None] - x[windows]) / np.ptp(x[windows], axis=0)
        weights = 1 / (gaps + np.eye(len(windows))[..., None]).prod(axis=1)
        differences = np.vecdot(weights, y[windows] - y[centres], axis=0)
        magnitudes.append(abs(differences) / np.linalg.norm(weights, axis=0))
    near, far = magnitudes
    contrasts = (far - near) / (far + near)
    contrasts = contrasts[np.isfinite(contrasts)]
    excess = (contrasts - MAX_WHITE_CONTRAST).sum()
    is_mostly_distinct = 2 * len(contrasts) > len(centres)
    return is_mostly_distinct and bool(excess < MAX_WHITE_Z_SCORE * np.linalg.norm(contrasts))


def is_listed_by_group(values: np.ndarray) -> bool:
    """Return whether a series on the host moves mostly by rare jumps, rather than by diffusion."""
    ranks, shares = _compute_ranks(values)
    steps, is_untied = abs(np.diff(ranks)), shares < MAX_TIED_SHARE
    steps = np.minimum(steps, 1 - steps)  # An angle that wraps makes no jump.
    steps = steps[(steps > 0) & is_untied[1:] & is_untied[:-1]]
    if len(steps) < MIN_INDEPENDENT_ROWS:
        return False
    jumps = steps[steps > MIN_JUMP_TO_MEDIAN * np.median(steps)]
    return bool(jumps @ jumps > MAX_JUMP_SHARE * (steps @ steps))


def estimate_correlation_times(
    residuals: np.ndarray, x_columns: Sequence[np.ndarray] = ()
) -> CorrelationTimes:
    """Estimate the times of one series on the host.

    Parameters
    ----------
    residuals
        In row order: y, or if there is an x, the CDF of y given x. Only their ranks matter.
    x_columns
        Where x changes slowly too, even a coarse fluctuation of y looks like fine detail along x.
    """
    row_count = len(residuals)
    waves = np.cos(np.pi * WAVE_NUMBERS[:, None] * _compute_ranks(residuals)[0])
    times = _integrate_autocorrelations(waves)
    # Neighbouring waves are averaged, since a symmetry can hide a dependence from either one.
    pair_times = (times[:-1] + times[1:]) / 2
    resolved_waves = RESOLVED_WAVES_PER_ROOT * (row_count / pair_times) ** 0.25
    scale = np.append(WAVE_NUMBERS[1:-1] >= resolved_waves[:-1], True).argmax()
    fine = pair_times[scale]
    for x in x_columns:
        products = waves[:1] * np.cos(np.pi * WAVE_NUMBERS[scale] * _compute_ranks(x)[0])
        fine = max(fine, *_integrate_autocorrelations(products))
    coarse = min(max(fine, *times[:2]), row_count / MIN_INDEPENDENT_ROWS_FOR_BANDS)
    fine = min(fine, row_count / MIN_INDEPENDENT_ROWS)
    return CorrelationTimes(*(t if t > MIN_CORRELATION_TIME else 1.0 for t in (fine, coarse)))


def _compute_ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ranks between 0 and 1, which equal values share, and the fraction that share each."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse] / len(values), counts[inverse] / len(values)


def _integrate_autocorrelations(series: np.ndarray) -> np.ndarray:
    """Return the integrated autocorrelation time of each row of `series`, and at least 1.

    This is Geyer's (1992) initial monotone sequence estimator.
    """
    length = series.shape[1]
    padded_length = 1 << (2 * length - 1).bit_length()
    spectra = np.fft.rfft(series - series.mean(axis=1, keepdims=True), padded_length)
    covariances = np.fft.irfft(spectra.real**2 + spectra.imag**2)[:, : length // 2 * 2]
    pairs = covariances.reshape(len(series), -1, 2).sum(axis=2) / (covariances[:, :1] + 1e-9)
    times = 2 * np.minimum.accumulate(pairs, axis=1).clip(0).sum(axis=1) - 1
    return np.asarray(np.maximum(times, 1))
